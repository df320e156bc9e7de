//! Hands each input, message and timer to the part of the protocol that it concerns.

use bytes::Bytes;

use super::family::Kinship;
use super::message::{Message, Notice, Report};
use super::names::{LONGEST_PAUSE, Naming};
use super::peers::Peer;
use super::timers::Timer;
use super::{ChildEvent, Effect, Input, Protocol, Ticket, wire};
use crate::job::{Address, Failure, IdSet, JobId, Level, Namespace, Proc, Refusal, Reply, Request};

impl Protocol {
    pub(super) fn handle_input(&mut self, input: Input) {
        let cx = &mut self.cx;
        match input {
            Input::Tick => {}
            Input::Received(bytes) => self.receive(&bytes),
            Input::Request(ticket, request) => self.handle_request(ticket, request),
            Input::Launched => {
                if let Some(spawner) = self.spawner.filter(|_| cx.me == cx.job.leader()) {
                    cx.emit(Effect::Watch(spawner.job));
                    cx.send(
                        cx.job.name.home,
                        Message::Kinship(Kinship::Born(cx.own_description(), spawner)),
                    );
                }
            }
            Input::Forked { rank, pid } => self.ranks.forked(rank, pid),
            Input::Connected(rank) => self.ranks.connected(cx, rank),
            Input::Finalized(rank) => self.ranks.finalized(rank),
            Input::Dropped(rank, during) => self.ranks.dropped(cx, rank, during),
            Input::Exited(rank, ending) => {
                if self.name_users.contains(rank) {
                    cx.send(
                        cx.job.name.home,
                        Message::Naming(Naming::Expire(Proc { job: cx.job.name, rank })),
                    );
                }
                self.ranks.exited(cx, rank, ending);
                self.modex.rank_ended(cx, rank);
                self.report_if_done();
            }
            Input::Abort { rank, status } => self.ranks.abort(cx, rank, status),
            Input::Waiting => self.waits.keep_looking(cx),
            Input::Inspected(waits) => {
                self.waits.inspected(cx, &self.collectives, &mut self.ranks, waits)
            }
            Input::Committed(rank, read) => self.modex.committed(cx, &mut self.ranks, rank, read),
            Input::Raised { event, beyond_job } => {
                let others =
                    self.peers.connected(cx).filter(|_| beyond_job).map(|peer| peer.map.leader());
                let notice = Notice::Event(event);
                cx.send_to_all(
                    others.collect(),
                    Message::Notice { notice: notice.clone(), relay: true },
                );
                cx.tell_others(&notice);
            }
            Input::NodeLost(node) => {
                self.supervisor.iter_mut().for_each(|own| own.node_lost(cx, node))
            }
            Input::Child(name, event) => {
                if let ChildEvent::Ended(_) = event {
                    self.peers.forget_soon(cx, name);
                }
                self.children.handle(cx, name, event, self.peers.has_connected_to(name));
                self.report_if_done();
            }
            Input::JobEnded(id, failure) => self.job_ended(id, failure),
            Input::JobsListed(leaders) => self.names.jobs_listed(cx, leaders),
            Input::JobsNotListed(cause) => self.names.jobs_not_listed(cx, &cause),
            Input::Probed(node, version) => self.probed(node, version),
            Input::MemberLost => self.ranks.member_lost(cx),
        }
    }

    fn receive(&mut self, bytes: &Bytes) {
        if let Some((sender, version)) = wire::other_version(bytes)
            && sender.job == self.cx.me.job
        {
            return self.probed(sender, Some(version));
        }
        let cx = &mut self.cx;
        match wire::decode(bytes) {
            Ok((from, series, Message::Collective(..) | Message::Fetch(_)))
                if series != cx.series && from.job == cx.me.job =>
            {
                let host = |node| cx.job.host(cx.job.nodes.position(node).unwrap_or(u32::MAX));
                let (theirs, ours) = (host(from.node), host(cx.me.node));
                let note = format!(
                    "{theirs} loaded OpenPMIx {series} but {ours} loaded OpenPMIx {}",
                    cx.series
                );
                let note = format!("{note}; give all nodes the same with -o pmix.library");
                cx.emit(Effect::Fail { status: 1, note });
            }
            Ok((from, _, message)) => self.handle_message(from, message),
            Err(error) => cx.log(Level::Error, format!("refused a message: {error:#}")),
        }
    }

    fn probed(&mut self, node: Address, version: Option<u8>) {
        let cx = &mut self.cx;
        let cause = match version {
            Some(wire::VERSION) => return,
            Some(theirs) if node.job == cx.me.job => {
                let host = |node| cx.job.host(cx.job.nodes.position(node).unwrap_or(u32::MAX));
                let note = format!(
                    "{} and {} run different versions of flux-pmix (message formats {theirs} and {}); install one version on all nodes",
                    host(node.node),
                    host(cx.me.node),
                    wire::VERSION
                );
                return cx.emit(Effect::Fail { status: 1, note });
            }
            Some(_) => "it runs another version of flux-pmix",
            None => "it is not running, or does not use PMIx",
        };
        for job in self.peers.asked_of(cx, node) {
            self.cx.log(Level::Error, format!("cannot reach job {job}: {cause}"));
            self.learn(job, None);
        }
    }

    fn handle_request(&mut self, ticket: Ticket, request: Request) {
        if let Some(request) = self.peers.admit(&mut self.cx, ticket, request)
            && let Err(refusal) = self.begin(ticket, request)
        {
            self.cx.answer(ticket, Err(refusal));
        }
    }

    fn begin(&mut self, ticket: Ticket, request: Request) -> Result<(), Refusal> {
        let cx = &mut self.cx;
        match request {
            Request::Collective { what, data, timeout } => {
                what.members.jobs().try_for_each(|job| cx.check_series(job))?;
                self.waits.keep_looking(cx);
                self.peers.entering(cx, ticket, &what);
                self.collectives.enter(cx, ticket, what, data, timeout)?;
            }
            Request::Fetch { target, key, timeout } => {
                cx.check_series(target.job)?;
                self.modex.fetch(cx, ticket, target, key, timeout)?;
            }
            Request::Introduce(job) | Request::IntroduceWithin(job, _) => {
                cx.answer(ticket, cx.map_of(job).map(|_| Reply::Done))
            }
            Request::Names(request) => {
                self.name_users.insert(request.rank());
                cx.send(cx.job.name.home, Message::Naming(Naming::Request(ticket, request)));
            }
            Request::Spawn(spawn) => self.children.spawn(cx, ticket, spawn),
            Request::Resolve(Some(job)) => {
                cx.answer(ticket, cx.map_of(job).map(|map| Reply::Resolved(vec![map.clone()])))
            }
            Request::Resolve(None) => {
                let connected = self.peers.connected(cx).map(|peer| peer.map.clone());
                let maps = [cx.job.clone()].into_iter().chain(connected).collect();
                cx.answer(ticket, Ok(Reply::Resolved(maps)));
            }
            Request::Survey(table) => {
                let connected = self.peers.connected(cx).map(|peer| peer.map.name);
                let mut jobs: Vec<_> = self.children.names().chain(connected).collect();
                jobs.sort();
                jobs.dedup();
                jobs.insert(0, cx.job.name);
                self.censuses.begin(cx, ticket, jobs, table)?;
            }
        }
        Ok(())
    }

    pub(super) fn handle_message(&mut self, from: Address, message: Message) {
        let cx = &mut self.cx;
        match message {
            Message::Collective(key, step) => self.collectives.handle(cx, from, key, step),
            Message::Fetch(fetch) => self.modex.serve(cx, &self.ranks, from, fetch),
            Message::Fetched(ticket, result) => self.modex.fetched(cx, ticket, result),
            Message::Report(report) => {
                if let Some(supervisor) = self.supervisor.as_mut().filter(|_| from.job == cx.me.job)
                {
                    supervisor.handle(cx, from.node, report);
                }
            }
            Message::Notice { notice, relay } => {
                if relay && from.job == cx.me.job {
                    cx.relay(&notice, from);
                } else if relay {
                    cx.tell_others(&notice);
                }
                self.handle_notice(notice);
            }
            Message::Doubt(key, gone) => self.waits.doubt(cx, &mut self.collectives, key, gone),
            Message::RanksOver => self.peers.tell_subscribers(cx),
            Message::AllDone => match self.names.last_offer.filter(|_| self.names.has_unread()) {
                // Another job may be between two looks for a name that it needs to finish connecting.
                Some(offered) => {
                    cx.after((offered + 2 * LONGEST_PAUSE).saturating_sub(cx.now), Timer::Finish)
                }
                None => cx.announce(Notice::Finished),
            },
            Message::Describe(job) => self.peers.subscribe(cx, from, job),
            Message::Locate(job) => self.register.locate(cx, from, job),
            Message::Described(job, peer) => self.learn(job, peer),
            Message::Kinship(kinship) => self.handle_kinship(from, kinship),
            Message::Naming(naming) => self.handle_naming(from, naming),
            Message::Count(ticket) => {
                cx.send(from, Message::Counted(ticket, self.ranks.table(cx, &self.apps)))
            }
            Message::Counted(ticket, rows) => self.censuses.counted(cx, ticket, from.node, rows),
        }
    }

    fn handle_kinship(&mut self, from: Address, kinship: Kinship) {
        let cx = &mut self.cx;
        match kinship {
            Kinship::Reserve { ticket, port } => {
                self.register.reserve(cx, &mut self.names, from, ticket, port)
            }
            Kinship::Born(peer, spawner) => self.register.born(cx, peer, spawner),
            Kinship::Ended(name) => self.register.ended(cx, &mut self.names, name),
            Kinship::Started(name, size) => self.children.started(cx, name, size),
            Kinship::Reserved(ticket, name) => {
                self.children.reserved(cx, ticket, name);
                self.report_if_done();
            }
        }
    }

    fn handle_naming(&mut self, from: Address, naming: Naming) {
        let cx = &mut self.cx;
        match naming {
            Naming::Request(ticket, request) => self.names.request(cx, from, ticket, request),
            Naming::Answer(ticket, found) => cx.answer(ticket, found.map(Reply::Found)),
            Naming::Expire(proc) => self.names.expire(proc),
            Naming::Seek { search, lookup, node, publisher } => {
                let found = self.names.seek(&lookup, node, publisher);
                cx.send(from, Message::Naming(Naming::Sought { search, found }));
            }
            Naming::Unread(names) => self.names.take_back(cx, names),
            Naming::Sought { search, found } => self.names.sought(cx, from, search, found),
        }
    }

    fn handle_notice(&mut self, notice: Notice) {
        let cx = &mut self.cx;
        match notice {
            Notice::Event(event) => cx.emit(Effect::Deliver(event)),
            Notice::RollCall(gone) if self.ranks.any_connected() || !self.children.is_empty() => {
                cx.tell_leader(Report::Stuck(gone));
            }
            Notice::RollCall(_) => {}
            Notice::Dead(ranks) => self.ranks_died(&ranks),
            Notice::Finished => cx.emit(Effect::Release),
        }
    }

    pub(super) fn handle_timer(&mut self, timer: Timer) {
        let cx = &mut self.cx;
        match timer {
            Timer::Collective(key, ticket) => self.collectives.time_out(cx, key, ticket),
            Timer::Fetch(ticket) => self.modex.fetched(cx, ticket, Err(Refusal::Timeout)),
            Timer::Reread(rank) => self.modex.read(cx, &self.ranks, rank),
            Timer::ReportFates => self.ranks.report(cx),
            Timer::MemberLost => self.ranks.give_up_on_lost_member(cx),
            Timer::Admission(ticket) => self.peers.time_out(cx, ticket),
            Timer::PeerSilent(job) => self.peers.warn_of_silence(cx, job),
            // Its end as a child is still to come, and sets this timer again.
            Timer::ForgetPeer(job) if self.children.contains(job) => {}
            Timer::ForgetPeer(job) => self.peers.forget(cx, job),
            Timer::Inspect => cx.emit(Effect::Inspect),
            Timer::Supervisor(alarm) => {
                self.supervisor.iter_mut().for_each(|own| own.ring(cx, alarm))
            }
            Timer::Finish => cx.announce(Notice::Finished),
            Timer::PeerGone(job) => {
                self.peers.gone(cx, job);
                self.reshape();
            }
            Timer::PeerFailed(job) if self.ranks.any_connected() => self.peers.give_up_on(cx, job),
            Timer::PeerFailed(_) => {}
            Timer::Spawn(name) => self.children.time_out(cx, name),
            Timer::Name(search, timer) => self.names.ring(cx, search, timer),
            Timer::Census(ticket) => self.censuses.time_out(cx, ticket),
        }
    }

    pub(super) fn sweep_timers(&mut self) {
        self.cx.timers.sweep(|timer| match *timer {
            Timer::Collective(key, ticket) => self.collectives.awaits(key, ticket),
            Timer::Fetch(ticket) => self.modex.awaits(ticket),
            Timer::Admission(ticket) => self.peers.awaits(ticket),
            Timer::PeerSilent(job) => self.peers.is_asking_about(job),
            Timer::Spawn(name) => self.children.contains(name),
            Timer::Name(search, _) => self.names.awaits(search),
            Timer::Census(ticket) => self.censuses.awaits(ticket),
            // These come within seconds, or are set only a few times.
            _ => true,
        });
    }

    fn report_if_done(&mut self) {
        if self.ranks.all_ended() && self.children.is_empty() {
            self.cx.tell_leader(Report::Done);
        }
    }

    fn ranks_died(&mut self, ranks: &IdSet) {
        let cx = &mut self.cx;
        let news = ranks.intersection(&cx.job.all_ranks()).without(&cx.dead);
        news.iter().for_each(|rank| cx.emit(Effect::Died(Proc { job: cx.job.name, rank })));
        cx.dead.insert_all(&news);
        self.peers.tell_subscribers(cx);
        self.reshape();
    }

    fn learn(&mut self, job: Namespace, peer: Option<Peer>) {
        let waiting = self.peers.learn(&mut self.cx, job, peer);
        self.reshape();
        waiting.into_iter().for_each(|(ticket, request)| self.handle_request(ticket, request));
    }

    /// Adapts what is under way to the ranks and jobs that are now known to be gone.
    fn reshape(&mut self) {
        self.collectives.reshape(&mut self.cx);
        self.modex.abandon_the_dead(&mut self.cx);
    }

    fn job_ended(&mut self, id: JobId, failure: Option<Failure>) {
        if self.spawner.is_some_and(|spawner| spawner.job == id) {
            let note = "the job that spawned this one has ended".to_owned();
            return self.cx.emit(Effect::Fail { status: 1, note });
        }
        self.names.stranger_ended(&mut self.cx, id);
        self.peers.unsubscribe(id);
        for (job, peer) in self.peers.after_end_of(&self.cx, id, failure) {
            self.learn(job, peer);
        }
    }
}

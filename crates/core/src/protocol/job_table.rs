//! A node's table of jobs, which routes each input to the jobs that it concerns or to the allocation.
//!
//! Jobs on one node talk to each other as any two jobs do, except that their messages and states are
//! passed in memory. They share one libpmix, which makes a single upcall for a collective even if its
//! local members belong to several jobs. Such a request goes to each of those jobs, and is answered once.

use std::collections::{BTreeMap, VecDeque};
use std::iter;
use std::sync::Arc;

use bytes::Bytes;
use lru::LruCache;

use super::allocation::AllocationPart;
use super::early_messages::EarlyMessages;
use super::engine::wire::{self, Envelope};
use super::engine::{Change, Context, Effect, EventId, JobState, Notice};
use super::job::{Delivery, JobPart};
use super::late_children::LateChildren;
use crate::exchange::Collective;
use crate::input::{Input, Ticket, Time};
use crate::inspection::{Command, Findings, LocalRank};
use crate::job::{Activation, Address, Failure, JobSpec, Level, Namespace, NodeSpec};
use crate::notation::IdSet;
use crate::requests::{Answer, Client, Notification, Refusal, Request};

/// How many event ids are kept to drop duplicates. An event comes once for each of the node's jobs, and
/// the copies arrive close together.
const EVENTS_REMEMBERED: usize = 1024;

/// A namespace's index, which tells apart the jobs of one node.
type Index = u16;

pub struct Protocol {
    jobs: BTreeMap<Index, JobPart>,
    allocation: AllocationPart,
    /// The indexes of the jobs whose local ranks have been started, including jobs that have since ended.
    launched: IdSet,
    /// The messages for jobs that are not in `launched` yet.
    early: EarlyMessages,
    late_children: Option<LateChildren>,
    unanswered: BTreeMap<Ticket, Unanswered>,
    events_raised: u64,
    events_delivered: Option<Box<LruCache<EventId, ()>>>,
    work: VecDeque<Work>,
    effects: VecDeque<Effect>,
}

enum Work {
    Job(Index, Delivery),
    Message(Bytes),
}

/// A request that some jobs have yet to answer.
struct Unanswered {
    jobs: Vec<Index>,
    /// Whether the client has already been given the answer of one of the jobs.
    is_settled: bool,
}

impl Protocol {
    pub fn new(node: &NodeSpec) -> Self {
        let cx = Context::new(node.job.clone(), node.overlay, node.job.map.leading_endpoint());
        let mut protocol = Self {
            jobs: BTreeMap::new(),
            allocation: AllocationPart::new(cx, node),
            launched: IdSet::default(),
            early: EarlyMessages::default(),
            late_children: None,
            unanswered: BTreeMap::new(),
            events_raised: 0,
            events_delivered: None,
            work: VecDeque::new(),
            effects: VecDeque::new(),
        };
        protocol.add_job(node.job.clone());
        protocol
    }

    fn add_job(&mut self, spec: Arc<JobSpec>) {
        let Context { overlay, allocation_leader, series, ref library, .. } = self.allocation.cx;
        let mut cx = Context::new(spec, overlay, allocation_leader);
        (cx.series, cx.library) = (series, library.clone());
        self.jobs.insert(cx.job.name.index, JobPart::new(cx));
    }

    pub fn handle(&mut self, now: Time, input: Input) {
        (self.allocation.cx.now, self.allocation.cx.activation) = (now, self.activation());
        self.distribute(input);
        loop {
            self.collect_from_allocation();
            self.signal_late_children(now);
            let is_due = |deadline: Option<Time>| deadline.is_some_and(|time| time <= now);
            match self.work.pop_front() {
                Some(Work::Job(index, delivery)) => self.deliver(index, delivery),
                Some(Work::Message(bytes)) => self.receive(&bytes),
                None if is_due(self.allocation.deadline()) => self.allocation.on_timers(),
                None => {
                    self.give_each(self.jobs_where(|job| is_due(job.deadline())), || Input::Tick);
                    if self.work.is_empty() {
                        return;
                    }
                }
            }
        }
    }

    fn signal_late_children(&mut self, now: Time) {
        while !self.jobs.get(&self.host_job()).is_some_and(JobPart::has_running_ranks)
            && let Some((child, signal)) =
                self.late_children.as_mut().and_then(|late| late.pop(now))
        {
            self.give(child.index, Delivery::Input(Input::Signal { signal, terminates: true }));
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.jobs.values().filter_map(JobPart::deadline).chain(self.allocation.deadline()).min()
    }

    /// Whether the host's job uses PMIx, as far as this node knows.
    pub fn activation(&self) -> Activation {
        self.jobs.get(&self.host_job()).map_or(&self.allocation.cx, |job| &job.cx).activation
    }

    /// Whether the protocol times the `exit-timeout` of the host's job. If not, that is left to the host.
    /// Meaningful only at that job's leader.
    pub fn runs_exit_timer(&self) -> bool {
        self.jobs.get(&self.host_job()).is_some_and(JobPart::runs_exit_timer)
    }

    /// Whether the node has no request under way and no spawned job.
    pub fn is_idle(&self) -> bool {
        self.jobs.len() == 1
            && self.jobs.values().all(JobPart::is_idle)
            && self.allocation.is_idle()
            && self.early.is_empty()
            && self.unanswered.is_empty()
    }

    /// The job that the host has started, which also serves the clients that belong to none.
    fn host_job(&self) -> Index {
        self.allocation.cx.job.name.index
    }

    fn job(&self, name: Namespace) -> Option<&JobPart> {
        self.jobs.get(&name.index).filter(|job| job.cx.job.name == name)
    }

    fn jobs_where(&self, matches: impl Fn(&JobPart) -> bool) -> Vec<Index> {
        self.jobs.iter().filter(|(_, job)| matches(job)).map(|(&index, _)| index).collect()
    }

    fn give(&mut self, index: Index, delivery: Delivery) {
        self.work.push_back(Work::Job(index, delivery));
    }

    fn give_each(&mut self, jobs: Vec<Index>, input: impl Fn() -> Input) {
        jobs.into_iter().for_each(|index| self.give(index, Delivery::Input(input())));
    }

    fn give_all(&mut self, input: impl Fn() -> Input) {
        self.give_each(self.jobs_where(|_| true), input);
    }

    fn give_to_job(&mut self, name: Namespace, input: Input) {
        if self.job(name).is_some() {
            self.give(name.index, Delivery::Input(input));
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn distribute(&mut self, input: Input) {
        match input {
            Input::Forked(proc, _)
            | Input::Connected(proc)
            | Input::Arguments(proc, _)
            | Input::SecondProcess(proc)
            | Input::Finalized(proc)
            | Input::Dropped(proc, _)
            | Input::Exited(proc, _)
            | Input::Committed(proc, _) => self.give_to_job(proc.job, input),
            Input::Waiting(job)
            | Input::Waits(job, _)
            | Input::CannotServe(job, _)
            | Input::Broken(job, _) => self.give_to_job(job, input),
            Input::Launched(name) => {
                if self.job(name).is_some() {
                    self.give(name.index, Delivery::Input(input));
                    self.late_children.iter_mut().for_each(|late| late.add(name));
                    self.release_early_messages(name.index);
                }
            }
            // `handle` looks at the deadlines after every input.
            Input::Tick => {}
            Input::Received(bytes) => self.receive(&bytes),
            Input::Serving(series, path) => {
                self.give_all(|| Input::Serving(series, path.clone()));
                (self.allocation.cx.series, self.allocation.cx.library) = (series, Some(path));
            }
            Input::Request(.., Request::Command { .. }) => self.allocation.on_input(input),
            Input::Request(ticket, client, request) => self.admit(ticket, client, request),
            Input::Raised { event, beyond_job } => {
                self.events_raised += 1;
                let id = wire::digest(&(self.allocation.cx.me, self.events_raised)) as EventId;
                self.is_new_event(id);
                self.give(event.source.job.index, Delivery::Raised { id, event, beyond_job });
            }
            Input::Completed(what) if self.is_wholly_local(&what) => {
                let jobs = self.jobs_where(|job| job.has_local_survivors_in(&what));
                self.share_states(&jobs, what.members.jobs());
                self.give_each(jobs, || Input::Completed(what.clone()));
            }
            // A collective with ranks on other nodes has come as a request, and its connection was
            // counted then.
            Input::Completed(_) => {}
            Input::Child(name, event) => {
                if let Some(&parent) = self.jobs_where(|job| job.has_child(name)).first() {
                    self.give(parent, Delivery::Input(Input::Child(name, event)));
                }
            }
            Input::JobEnded(id, failure) => {
                self.give_all(|| Input::JobEnded(id, failure.clone()));
                self.allocation.on_input(Input::JobEnded(id, failure));
            }
            Input::NodeLost(broker) => {
                self.give(self.host_job(), Delivery::Input(Input::NodeLost(broker)));
                self.allocation.on_input(input);
            }
            Input::Probed(node, version) => self.on_probed(node, version),
            Input::Signal { signal, terminates } => {
                if terminates {
                    self.late_children =
                        Some(LateChildren::after_signal(self.allocation.cx.now, signal));
                }
                self.give_all(|| Input::Signal { signal, terminates })
            }
            Input::Notified(_)
            | Input::Signed(..)
            | Input::JobsListed(_)
            | Input::Examined(..)
            | Input::TimeLeft(_)
            | Input::Watch
            | Input::ReleaseHeld => self.allocation.on_input(input),
        }
    }

    fn is_wholly_local(&self, what: &Collective) -> bool {
        what.members.jobs().all(|name| {
            self.job(name).is_some_and(|JobPart { cx, .. }| {
                let members = what.members.ranks_of(name, cx.job.size());
                members.without(&cx.spec.local_ranks()).is_empty()
            })
        })
    }

    /// Fails the job if one of its nodes runs another version of flux-pmix. This node does so itself, as
    /// the leader may be the node that cannot read its messages.
    fn on_probed(&mut self, node: Address, version: Option<u8>) {
        let cx = &mut self.allocation.cx;
        match version {
            Some(wire::VERSION) => {}
            Some(theirs) if node.job == cx.me.job.id => {
                let (there, here) = (cx.job.host_at(node.broker()), cx.spec.host());
                cx.emit(Effect::Fail(Failure::new(format!(
                    "{there} and {here} run different versions of flux-pmix (message formats {theirs} \
                     and {}); install one version on all nodes",
                    wire::VERSION
                ))));
            }
            _ => self.give_all(|| Input::Probed(node, version)),
        }
    }

    fn receive(&mut self, bytes: &Bytes) {
        if let Some((sender, version)) = wire::other_version(bytes)
            && sender.job == self.allocation.cx.me.job.id
        {
            return self.on_probed(sender, Some(version));
        }
        let read = Envelope::open(bytes).and_then(|envelope| {
            if envelope.feature.is_of_allocation() {
                return self.allocation.on_message(&envelope);
            }
            // Index 0 addresses a home. If the host's job was itself spawned, this node has no job 0, so
            // the host's job takes the message and can say that it is no home.
            let index = if envelope.header.to == 0 { self.host_job() } else { envelope.header.to };
            match self.launched.contains(index.into()) {
                true => self.give(index, Delivery::Message(envelope)),
                false => self.keep_early_message(index, envelope),
            }
            Ok(())
        });
        if let Err(error) = read {
            self.effects
                .push_back(Effect::Log(Level::Error, format!("refused a message: {error:#}")));
        }
    }

    /// A job reads no message before its local ranks have been started.
    fn keep_early_message(&mut self, index: Index, envelope: Envelope) {
        if let Some(dropped) = self.early.keep(envelope, index, |job| self.jobs.contains_key(&job))
        {
            let text = format!(
                "dropped the many messages for spawned job {dropped}, which has not started here"
            );
            self.effects.push_back(Effect::Log(Level::Warning, text));
        }
    }

    fn release_early_messages(&mut self, index: Index) {
        self.launched.insert(index.into());
        let Some(envelopes) = self.early.take(index) else {
            let host = self.allocation.cx.spec.host();
            let note =
                format!("it started so late on {host} that its first messages had been dropped");
            return self.give(index, Delivery::Failure(Failure::new(note)));
        };
        envelopes.into_iter().for_each(|envelope| self.give(index, Delivery::Message(envelope)));
    }

    fn admit(&mut self, ticket: Ticket, client: Client, request: Request) {
        let mut jobs = match (&request, client) {
            (_, Client::Rank(proc)) if self.job(proc.job).is_none() => {
                return self.effects.push_back(Effect::Answer(ticket, Err(Refusal::Unreachable)));
            }
            (_, Client::Rank(proc)) => vec![proc.job.index],
            (Request::Collective { what, .. }, _) if self.jobs.len() > 1 => {
                self.jobs_where(|job| job.has_local_survivors_in(what))
            }
            _ => Vec::new(),
        };
        if jobs.is_empty() {
            jobs.push(self.host_job());
        }
        self.share_states(&jobs, request.jobs().into_iter());
        self.give_each(jobs.clone(), || Input::Request(ticket, client, request.clone()));
        self.unanswered.insert(ticket, Unanswered { jobs, is_settled: false });
    }

    /// Tells each of `jobs` the state of those jobs in `names` that also run on this node.
    fn share_states(&mut self, jobs: &[Index], names: impl Iterator<Item = Namespace>) {
        for name in names {
            for &index in jobs.iter().filter(|&&index| index != name.index) {
                if let Some(state) = self.job(name).map(|job| job.cx.own_state()) {
                    self.give(index, Delivery::LocalJob(state));
                }
            }
        }
    }

    fn deliver(&mut self, index: Index, delivery: Delivery) {
        let Some(job) = self.jobs.get_mut(&index) else {
            if let Delivery::Message(envelope) = delivery {
                self.allocation.on_message_for_ended_job(&envelope);
            }
            return;
        };
        let effects = job.handle(self.allocation.cx.now, delivery);
        let (name, notices) = (job.cx.job.name, std::mem::take(&mut job.cx.notices));
        for effect in effects {
            match effect {
                Effect::Answer(ticket, answer) => self.on_answer(index, ticket, answer),
                effect => self.on_effect(effect),
            }
        }
        notices.into_iter().for_each(|notice| self.on_notice(name, notice));
    }

    fn collect_from_allocation(&mut self) {
        loop {
            while let Some(Change::Failed(failure)) = self.allocation.cx.next_change() {
                self.effects.push_back(Effect::Fail(failure));
            }
            self.allocation.cx.take_effects().into_iter().for_each(|effect| self.on_effect(effect));
            let Some(notice) = self.allocation.cx.notices.pop_front() else { return };
            self.on_notice(self.allocation.cx.job.name, notice);
        }
    }

    fn on_effect(&mut self, mut effect: Effect) {
        if let Effect::Send { to, message } = &mut effect {
            let here = self.allocation.cx.me.address();
            if to.extract_if(.., |node| *node == here).count() > 0 {
                self.work.push_back(Work::Message(message.clone()));
            }
            if to.is_empty() {
                return;
            }
        }
        self.effects.push_back(effect);
    }

    /// Passes on the first success among the jobs' answers, or else the last error. One job's error may
    /// only mean that its own local members have died, while another job's still get a result.
    fn on_answer(&mut self, index: Index, ticket: Ticket, answer: Answer) {
        let Some(request) = self.unanswered.get_mut(&ticket) else { return };
        request.jobs.retain(|&other| other != index);
        if !request.is_settled && (answer.is_ok() || request.jobs.is_empty()) {
            request.is_settled = true;
            self.effects.push_back(Effect::Answer(ticket, answer));
        }
        if request.jobs.is_empty() {
            self.unanswered.remove(&ticket);
        }
    }

    fn on_notice(&mut self, from: Namespace, notice: Notice) {
        match notice {
            Notice::OwnState => {
                let knowing = self.jobs_where(|job| job.cx.remote_job(from).is_some());
                self.share_states(&knowing, iter::once(from));
            }
            Notice::Event(id, event) if self.is_new_event(id) => {
                self.effects.push_back(Effect::Notify(Notification::Raised(event)))
            }
            Notice::Event(..) => {}
            Notice::Stalled | Notice::Held(_) | Notice::AllEnded | Notice::NodeLeft(_) => {
                self.allocation.on_notice(notice)
            }
            Notice::Left => self.remove_job(from),
            Notice::Start(child, map, signature) => {
                let index = map.name.index;
                if !self.launched.contains(index.into()) && !self.jobs.contains_key(&index) {
                    let spec = Arc::new(self.allocation.cx.spec.for_child(*child, map));
                    self.add_job(spec.clone());
                    self.effects.push_back(Effect::AddJob(spec, signature));
                }
            }
            Notice::Execute(number, command) => self.execute(number, command),
            Notice::End(failure) => self.give(from.index, Delivery::Failure(failure)),
        }
    }

    fn execute(&mut self, number: u64, command: Command) {
        let (mut findings, mut ranks) = (Findings::default(), Vec::<LocalRank>::new());
        for job in self.jobs.values_mut() {
            match command {
                Command::Release => self.effects.extend(job.release_held(&mut findings)),
                Command::Ps { .. }
                | Command::Stacks(_)
                | Command::Progress { .. }
                | Command::Why { .. } => {
                    ranks.extend(job.describe(self.allocation.cx.now, &mut findings))
                }
                Command::RollCall | Command::ServerUri { .. } => {}
            }
        }
        let findings = Box::new(findings);
        match command {
            Command::RollCall | Command::Release => {
                self.allocation.on_input(Input::Examined(number, findings))
            }
            _ => self.effects.push_back(Effect::Examine { number, command, ranks, findings }),
        }
    }

    fn is_new_event(&mut self, id: EventId) -> bool {
        if self.jobs.len() == 1 && self.launched.len() <= 1 {
            return true;
        }
        let delivered =
            self.events_delivered.get_or_insert_with(|| Box::new(LruCache::unbounded()));
        if delivered.len() >= EVENTS_REMEMBERED {
            delivered.pop_lru();
        }
        delivered.put(id, ()).is_none()
    }

    fn remove_job(&mut self, name: Namespace) {
        let Some(job) = self.jobs.remove(&name.index) else { return };
        let state = JobState { over: true, ..job.cx.own_state() };
        for index in self.jobs_where(|_| true) {
            self.give(index, Delivery::LocalJob(state.clone()));
        }
        for ticket in self.unanswered.keys().copied().collect::<Vec<_>>() {
            self.on_answer(name.index, ticket, Err(Refusal::Unreachable));
        }
        self.release_early_messages(name.index);
        self.effects.push_back(Effect::RemoveJob(name));
    }
}

//! What a node knows of other jobs, and how it learns that they have ended.
//!
//! A node asks its leader, which asks the other job's home and then that job's leader. Asking
//! subscribes to every change. The leader also has its host watch for an end that comes unannounced.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::context::Context;
use super::message::{Message, Report};
use super::timers::Timer;
use super::{Effect, Ticket, Time};
use crate::job::{
    Address, Collective, Failure, IdSet, JobId, JobMap, Kind, Level, Namespace, Proc, Refusal,
    Request,
};

/// How long the last messages of a job that has ended get to arrive.
const LAST_MESSAGES: Duration = Duration::from_millis(500);

/// How long ranks get to notice that a job that they are connected to has failed. Open MPI cannot
/// notice while it waits for a message, so then the job is ended.
const CONNECTED_GRACE: Duration = Duration::from_secs(3);

/// How long a job that is gone is remembered. Asking about it again gives the same refusal.
const MEMORY: Duration = Duration::from_secs(5);

/// A job as it describes itself to others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub map: Arc<JobMap>,
    pub series: u8,
    /// The ranks that a fault-tolerant job goes on without.
    pub dead: IdSet,
    /// All of its ranks are gone.
    pub over: bool,
    pub failure: Option<Failure>,
}

#[derive(Default)]
pub struct Peers {
    /// Jobs that have been asked about, with the requests that wait for the answer.
    asked: BTreeMap<Namespace, Vec<Held>>,
    /// At the leader, who wants to hear of each job, its own included.
    subscribers: BTreeMap<Namespace, BTreeSet<Address>>,
    /// Jobs that local ranks have connected to, and how many of those connections are still open.
    links: BTreeMap<Namespace, u32>,
    connecting: BTreeMap<Ticket, Vec<Namespace>>,
}

struct Held {
    ticket: Ticket,
    request: Request,
    since: Time,
}

impl Peers {
    /// Gives the request back if all the jobs that it names are known, and else keeps it.
    pub fn admit(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        mut request: Request,
    ) -> Option<Request> {
        let unknown = |&job: &Namespace| job != cx.job.name && !cx.peers.contains_key(&job);
        let Some(job) = request.jobs().into_iter().find(unknown) else { return Some(request) };
        if !self.asked.contains_key(&job) {
            cx.tell_leader(Message::Describe(job));
            cx.after(cx.options.stall_warning, Timer::PeerSilent(job));
        }
        if let Some(&mut timeout) = request.timeout_mut() {
            cx.after(timeout, Timer::Admission(ticket));
        }
        self.asked.entry(job).or_default().push(Held { ticket, request, since: cx.now });
        None
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        for (job, held) in &mut self.asked {
            if held.extract_if(.., |held| held.ticket == ticket).count() > 0 {
                cx.log(Level::Warning, format!("a request timed out as job {job} does not answer"));
                cx.answer(ticket, Err(Refusal::Timeout));
            }
        }
    }

    pub fn warn_of_silence(&self, cx: &mut Context, job: Namespace) {
        if self.asked.get(&job).is_some_and(|held| !held.is_empty()) {
            let seconds = cx.options.stall_warning.as_secs_f64();
            let text =
                format!("a rank has waited {seconds} s for job {job}, which does not answer");
            cx.log(Level::Warning, format!("{text}; the job goes on (see pmix.stall-warning)"));
        }
    }

    pub fn awaits(&self, ticket: Ticket) -> bool {
        self.asked.values().flatten().any(|held| held.ticket == ticket)
    }

    pub fn is_asking_about(&self, job: Namespace) -> bool {
        self.asked.contains_key(&job)
    }

    /// At the leader: the jobs about which `home` has been asked, and has not answered.
    pub fn asked_of(&self, cx: &Context, home: Address) -> Vec<Namespace> {
        let unanswered = |job: &Namespace| {
            job.home == home && home != cx.job.name.home && !cx.peers.contains_key(job)
        };
        self.subscribers.keys().copied().filter(unanswered).collect()
    }

    /// At the leader.
    pub fn subscribe(&mut self, cx: &mut Context, from: Address, job: Namespace) {
        // Such a name spells a node of this job that is not a home.
        if job.home.job == cx.me.job && job.home != cx.job.name.home {
            return cx.send(from, Message::Described(job, None));
        }
        let first = !self.subscribers.contains_key(&job);
        self.subscribers.entry(job).or_default().insert(from);
        if from.job != cx.me.job {
            cx.emit(Effect::Watch(from.job));
        }
        if job == cx.job.name {
            cx.send(from, Message::Described(job, Some(cx.own_description())));
        } else if let Some(known) = cx.peers.get(&job) {
            cx.send(from, Message::Described(job, known.clone()));
        } else if first {
            if job.home != cx.job.name.home {
                cx.emit(Effect::Watch(job.home.job));
                cx.emit(Effect::Probe(job.home));
            }
            cx.send(
                job.home,
                if job.index == 0 { Message::Describe(job) } else { Message::Locate(job) },
            );
        }
    }

    /// At the leader, when a job has ended that may have asked about others.
    pub fn unsubscribe(&mut self, ended: JobId) {
        for subscribers in self.subscribers.values_mut() {
            subscribers.retain(|subscriber| subscriber.job != ended);
        }
    }

    /// The last messages of a job that has ended have had their time.
    pub fn gone(&self, cx: &mut Context, job: Namespace) {
        cx.unreachable.insert(job);
        self.forget_soon(cx, job);
    }

    pub fn forget_soon(&self, cx: &mut Context, job: Namespace) {
        cx.after(MEMORY, Timer::ForgetPeer(job));
    }

    pub fn forget(&mut self, cx: &mut Context, job: Namespace) {
        if cx.unreachable.remove(&job) || cx.peers.get(&job) == Some(&None) {
            cx.peers.remove(&job);
            self.subscribers.remove(&job);
            self.links.remove(&job);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.asked.values().all(Vec::is_empty) && self.connecting.is_empty()
    }

    /// At the leader, when this job's description has changed.
    pub fn tell_subscribers(&self, cx: &mut Context) {
        self.pass_on(cx, cx.job.name, Some(cx.own_description()));
    }

    fn pass_on(&self, cx: &mut Context, job: Namespace, peer: Option<Peer>) {
        let others = self.subscribers.get(&job).into_iter().flatten().copied();
        cx.send_to_all(
            others.filter(|&node| node != cx.me).collect(),
            Message::Described(job, peer),
        );
    }

    /// Takes in news of a job, `None` if there is no such. Returns the requests that waited for it.
    pub fn learn(
        &mut self,
        cx: &mut Context,
        job: Namespace,
        peer: Option<Peer>,
    ) -> Vec<(Ticket, Request)> {
        let before = cx.peers.get(&job).cloned();
        let old = before.clone().flatten();
        // Once it is over, only a failure is news.
        let stale = old.as_ref().is_some_and(|old| {
            peer.as_ref()
                .is_none_or(|new| old.over && (old.failure.is_some() || new.failure.is_none()))
        });
        let unasked = before.is_none()
            && !self.asked.contains_key(&job)
            && !self.subscribers.contains_key(&job);
        if job == cx.job.name || stale || unasked || before == Some(peer.clone()) {
            return Vec::new();
        }
        cx.peers.insert(job, peer.clone());
        self.pass_on(cx, job, peer.clone());
        if before.is_none() {
            cx.emit(Effect::Register(job, peer.as_ref().map_or(0, |peer| peer.map.size())));
        }
        if let Some(peer) = peer {
            if old.is_none() && job.index != 0 && cx.me == cx.job.leader() {
                cx.emit(Effect::Watch(peer.map.id));
                cx.send(peer.map.leader(), Message::Describe(job));
            }
            self.mourn(cx, &peer, old.map(|old| old.dead).unwrap_or_default());
        } else {
            self.forget_soon(cx, job);
        }
        let release = |Held { ticket, mut request, since }| {
            if let Some(timeout) = request.timeout_mut() {
                *timeout = timeout.saturating_sub(cx.now - since);
            }
            (ticket, request)
        };
        self.asked.remove(&job).unwrap_or_default().into_iter().map(release).collect()
    }

    fn mourn(&self, cx: &mut Context, peer: &Peer, known_dead: IdSet) {
        let job = peer.map.name;
        if peer.over {
            cx.after(LAST_MESSAGES, Timer::PeerGone(job));
        }
        if self.links.contains_key(&job) {
            let dead =
                if peer.failure.is_some() { peer.map.all_ranks() } else { peer.dead.clone() };
            dead.without(&known_dead)
                .iter()
                .for_each(|rank| cx.emit(Effect::Died(Proc { job, rank })));
        }
        // A spawned job's failure is logged by the node that started it.
        let tell = cx.me == cx.job.leader() && job.home != cx.job.name.home;
        if let Some(failure) = peer.failure.as_ref().filter(|_| tell) {
            cx.log(
                Level::Warning,
                format!("job {job}, which this job has met, failed: {}", failure.note),
            );
        }
        if peer.failure.is_some() && !cx.job.fault_tolerant {
            cx.after(CONNECTED_GRACE, Timer::PeerFailed(job));
        }
    }

    /// At the leader: the new descriptions that follow from the end of a job that it had watched.
    pub fn after_end_of(
        &self,
        cx: &Context,
        id: JobId,
        failure: Option<Failure>,
    ) -> Vec<(Namespace, Option<Peer>)> {
        let mut news = Vec::new();
        for &job in self.subscribers.keys() {
            match cx.peers.get(&job) {
                None if job.home.job == id => news.push((job, None)),
                Some(Some(peer)) if peer.map.id == id => {
                    news.push((
                        job,
                        Some(Peer { over: true, failure: failure.clone(), ..peer.clone() }),
                    ));
                }
                _ => {}
            }
        }
        news
    }

    /// Local ranks enter a collective. Open MPI disconnects with a fence.
    pub fn entering(&mut self, cx: &Context, ticket: Ticket, what: &Collective) {
        for job in what.members.jobs().filter(|&job| job != cx.job.name) {
            match (&what.kind, self.links.get_mut(&job)) {
                (Kind::Connect, _) => self.connecting.entry(ticket).or_default().push(job),
                (Kind::Fence | Kind::Disconnect, Some(open)) => *open = open.saturating_sub(1),
                _ => {}
            }
        }
    }

    /// A connect that has failed leaves no connection, and its ranks have had their error.
    pub fn answered(&mut self, ticket: Ticket, succeeded: bool) {
        for job in self.connecting.remove(&ticket).into_iter().flatten().filter(|_| succeeded) {
            *self.links.entry(job).or_default() += 1;
        }
    }

    pub fn has_connected_to(&self, job: Namespace) -> bool {
        self.links.contains_key(&job)
    }

    /// The jobs that local ranks have connected to, and that still run.
    pub fn connected<'a>(&'a self, cx: &'a Context) -> impl Iterator<Item = &'a Peer> {
        self.links.keys().filter_map(|job| cx.peers.get(job)?.as_ref()).filter(|peer| !peer.over)
    }

    /// The grace after a job's failure is over, and some local rank has not finalized.
    pub fn give_up_on(&self, cx: &mut Context, job: Namespace) {
        let failure = cx.peers.get(&job).and_then(|peer| peer.as_ref()?.failure.clone());
        if let Some(Failure { status, note }) = failure.filter(|_| self.links.get(&job) > Some(&0))
        {
            let note = format!("job {job}, to which this job is connected, failed: {note}");
            cx.tell_leader(Report::Failed { failure: Failure { status, note }, at_once: true });
        }
    }
}

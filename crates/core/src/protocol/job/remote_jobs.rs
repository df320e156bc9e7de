//! What a job knows of the others that its ranks name in `PMIx_Connect` (`MPI_Comm_connect`,
//! `MPI_Comm_spawn`), `PMIx_Get` and other calls, and which of them it is connected to.
//!
//! A request that names an unknown job is held. Its node sends `Subscribe` to its leader, which sends
//! `Subscribe` or `Locate` to the job's home. `State` comes back the same way, then and at each change.
//! The leader also has its host watch each such job, in case the job ends without saying so.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::children::Children;
use crate::exchange::{Collective, Kind};
use crate::input::{Ticket, Time};
use crate::job::{Address, Endpoint, Failure, JobId, JobMap, Level, Namespace, Proc};
use crate::notation::IdSet;
use crate::protocol::engine::{Change, Context, Deadlines, Effect, JobState};
use crate::protocol::job::health::{Health, LocalRanks};
use crate::protocol::messages::{AllocationMessage, RemoteJobsMessage};
use crate::requests::{Client, Notification, Refusal, Request};

/// How long the last messages of a job that has ended get to arrive.
const LAST_MESSAGES_GRACE: Duration = Duration::from_millis(500);

/// How long ranks get to notice that a job that they are connected to has failed. Open MPI cannot
/// notice while it waits for a message, so then this job is ended.
const CONNECTED_GRACE: Duration = Duration::from_secs(3);

/// How long a job that is gone is remembered. Asking about it again gives the same refusal.
const FORGET_DELAY: Duration = Duration::from_secs(5);

/// The death of up to this many ranks of a failed job is announced with one event for each rank. For
/// more, there is one event for the whole job.
const MAX_DEATH_EVENTS: u32 = 64;

#[derive(Default)]
pub struct RemoteJobs {
    /// The jobs that have been asked about, with the requests that wait for the answer.
    held: BTreeMap<Namespace, Vec<(Ticket, Client, Request)>>,
    resumed: VecDeque<(Ticket, Client, Request)>,
    /// At the leader: the nodes that want to hear of each job, its own included.
    subscribers: BTreeMap<Namespace, BTreeSet<Endpoint>>,
    /// The jobs that local ranks have connected to, and how many of those connections are open.
    connections: BTreeMap<Namespace, u32>,
    /// The connects under way, each with the other jobs that take part.
    connecting: BTreeMap<Ticket, Vec<Namespace>>,
    timers: Deadlines<(Namespace, Timer)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    StallWarning,
    LastMessages,
    ConnectedGrace,
    Forget,
}

impl RemoteJobs {
    /// Returns the request if all jobs that it names are known. Otherwise holds it, and asks about one.
    pub fn hold_until_known(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        client: Client,
        request: Request,
    ) -> Option<Request> {
        let unknown = |&job: &Namespace| job != cx.job.name && !cx.remote_jobs.contains_key(&job);
        let Some(job) = request.jobs().into_iter().find(unknown) else { return Some(request) };
        if !self.held.contains_key(&job) {
            cx.tell_leader(RemoteJobsMessage::Subscribe { job });
        }
        self.timers
            .set_unless_sooner((job, Timer::StallWarning), cx.after(cx.spec.options.stall_warning));
        self.held.entry(job).or_default().push((ticket, client, request));
        None
    }

    pub fn next_resumed_request(&mut self) -> Option<(Ticket, Client, Request)> {
        self.resumed.pop_front()
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        for (&job, held) in &mut self.held {
            if held.extract_if(.., |(own, ..)| *own == ticket).count() > 0 {
                cx.log(Level::Warning, format!("a request timed out as job {job} does not answer"));
                cx.answer(ticket, Err(Refusal::Timeout));
            }
            if held.is_empty() {
                self.timers.cancel((job, Timer::StallWarning));
            }
        }
    }

    pub fn on_message(&mut self, cx: &mut Context, from: Endpoint, message: RemoteJobsMessage) {
        match message {
            RemoteJobsMessage::Subscribe { job } => self.on_subscribe(cx, from, job),
            RemoteJobsMessage::State { job, state } => self.learn(cx, job, state),
            RemoteJobsMessage::Gone { job } => {
                let state =
                    cx.remote_job(job).map(|state| JobState { over: true, ..state.clone() });
                state.into_iter().for_each(|state| self.record_state(cx, job, Some(state)));
            }
            RemoteJobsMessage::Unsubscribe {} => {
                let all = self.subscribers.values_mut();
                all.for_each(|subscribers| {
                    subscribers.retain(|subscriber| subscriber.job != from.job)
                });
            }
            RemoteJobsMessage::Family { .. } => {}
        }
    }

    /// At the leader: `from` wants the state of `job`, now and whenever that changes.
    fn on_subscribe(&mut self, cx: &mut Context, from: Endpoint, job: Namespace) {
        // The namespace claims as its home a node of our host's job that is no home, so no such job
        // exists.
        if job.home.job == cx.me.job.id && job.home != cx.job.name.home {
            return cx.send(from, RemoteJobsMessage::State { job, state: None });
        }
        let is_first = !self.subscribers.contains_key(&job);
        self.subscribers.entry(job).or_default().insert(from);
        cx.watch(from.job.id);
        if job == cx.job.name {
            cx.send(from, RemoteJobsMessage::State { job, state: Some(cx.own_state()) });
        } else if let Some(state) = cx.remote_jobs.get(&job).cloned() {
            cx.send(from, RemoteJobsMessage::State { job, state });
        } else if is_first {
            if job.home != cx.job.name.home {
                cx.watch(job.home.job);
                cx.emit(Effect::Probe(job.home));
            }
            match job.index {
                0 => cx.send(Endpoint::home(job.home), RemoteJobsMessage::Subscribe { job }),
                _ => cx.send(Endpoint::home(job.home), AllocationMessage::Locate { job }),
            }
        }
    }

    pub fn pass_on(&self, cx: &mut Context, job: Namespace, state: Option<JobState>) {
        let subscribers = self.subscribers.get(&job).into_iter().flatten().copied();
        let others = subscribers.filter(|&node| node != cx.me).collect();
        cx.send_to_all(others, RemoteJobsMessage::State { job, state });
    }

    /// Takes in the state of a job with ranks on this node. The job table also passes on its later
    /// states, so no subscription is needed.
    pub fn learn_of_local_job(&mut self, cx: &mut Context, state: JobState) {
        let job = state.map.name;
        if job != cx.job.name && !cx.remote_jobs.contains_key(&job) {
            self.held.entry(job).or_default();
        }
        self.record_state(cx, job, Some(state));
    }

    /// Takes in a job's state as a `State` message or the host reports it.
    fn learn(&mut self, cx: &mut Context, job: Namespace, state: Option<JobState>) {
        let was_known = cx.remote_job(job).is_some();
        self.record_state(cx, job, state);
        // The home has only the first state of a spawned job, so subscribe to the job's leader for later
        // ones.
        if let Some(map) = cx.remote_job(job).map(|state| state.map.clone())
            && !was_known
            && job.index != 0
            && cx.is_leader()
        {
            cx.watch(map.id);
            cx.send(map.leading_endpoint(), RemoteJobsMessage::Subscribe { job });
        }
    }

    /// At the leader of a child on the allocation's cores, as the child ends: cancels its subscriptions.
    /// No host reports the end of such a child to the jobs that it has subscribed to.
    pub fn unsubscribe(&self, cx: &mut Context) {
        let met = self.subscribers.keys().filter_map(|&job| cx.remote_job(job));
        let leaders = met.map(|state| state.map.leading_endpoint()).collect();
        cx.send_to_all(leaders, RemoteJobsMessage::Unsubscribe {});
    }

    /// Records the state of a job (`None` if there is no such job), and resumes the requests held for it.
    fn record_state(&mut self, cx: &mut Context, job: Namespace, state: Option<JobState>) {
        let before = cx.remote_jobs.get(&job).cloned();
        let is_news = match (&before, &state) {
            (None, _) => self.held.contains_key(&job) || self.subscribers.contains_key(&job),
            (Some(_), None) => false,
            (Some(None), Some(_)) => true,
            (Some(Some(old)), Some(new)) => new.follows(old),
        };
        if job == cx.job.name || !is_news {
            return;
        }
        cx.remote_jobs.insert(job, state.clone());
        self.pass_on(cx, job, state.clone());
        if before.is_none() {
            cx.emit(Effect::Register(job, state.as_ref().map(|state| state.map.clone())));
        }
        match (before.flatten(), state) {
            (_, None) => self.forget_soon(cx, job),
            (Some(old), Some(new)) => self.note_losses(cx, &new, &old.dead),
            (None, Some(new)) => self.note_losses(cx, &new, &IdSet::default()),
        }
        cx.note(Change::Membership);
        self.timers.cancel((job, Timer::StallWarning));
        self.resumed.extend(self.held.remove(&job).unwrap_or_default());
    }

    fn note_losses(&mut self, cx: &mut Context, state: &JobState, known_dead: &IdSet) {
        let job = state.map.name;
        if state.over {
            cx.emit(Effect::Retire(job));
            self.timers
                .set_unless_sooner((job, Timer::LastMessages), cx.after(LAST_MESSAGES_GRACE));
        }
        if self.has_connected_to(job) {
            let dead =
                if state.failure.is_some() { state.map.all_ranks() } else { state.dead.clone() };
            let dead = dead.without(known_dead);
            if state.failure.is_some() && dead.len() > MAX_DEATH_EVENTS {
                let (to, size) = (cx.job.name, cx.job.fault_tolerant.then(|| state.map.size()));
                cx.emit(Effect::Notify(Notification::JobDeath { to, dead: job, size }));
            } else {
                for rank in dead.iter() {
                    let ending = state.endings.iter().find(|(_, ranks)| ranks.contains(rank));
                    let (to, dead, ending) =
                        (cx.job.name, Proc { job, rank }, ending.map(|(&it, _)| it));
                    cx.emit(Effect::Notify(Notification::Death { to, dead, ending }));
                }
            }
        }
        let Some(failure) = &state.failure else { return };
        // A spawned job's failure is logged by the node that started it.
        if cx.is_leader() && job.home != cx.job.name.home {
            let text = format!("job {job}, which this job has contacted, failed: {}", failure.note);
            cx.log(Level::Warning, text);
        }
        if !cx.job.fault_tolerant {
            self.timers.set_unless_sooner((job, Timer::ConnectedGrace), cx.after(CONNECTED_GRACE));
        }
    }

    /// At the leader: the host reports the end of a job that it was asked to watch.
    pub fn on_job_ended(&mut self, cx: &mut Context, id: JobId, failure: Option<Failure>) {
        for subscribers in self.subscribers.values_mut() {
            subscribers.retain(|subscriber| subscriber.job.id != id);
        }
        for job in self.subscribers.keys().copied().collect::<Vec<_>>() {
            match cx.remote_jobs.get(&job) {
                None if job.home.job == id => self.learn(cx, job, None),
                Some(Some(state)) if state.map.id == id => {
                    let ended = JobState { over: true, failure: failure.clone(), ..state.clone() };
                    self.learn(cx, job, Some(ended));
                }
                _ => {}
            }
        }
    }

    /// At the leader: a probe has found `home` absent or incompatible, so the jobs that it was asked
    /// about are taken not to exist.
    pub fn on_unreachable_home(&mut self, cx: &mut Context, home: Address, version: Option<u8>) {
        let cause = match version {
            Some(_) => "it runs another version of flux-pmix",
            None => "it is not running, or does not use PMIx",
        };
        let is_unanswered = |job: &Namespace| {
            job.home == home && home != cx.job.name.home && !cx.remote_jobs.contains_key(job)
        };
        for job in self.subscribers.keys().copied().filter(is_unanswered).collect::<Vec<_>>() {
            cx.log(Level::Error, format!("cannot reach job {job}: {cause}"));
            self.learn(cx, job, None);
        }
    }

    /// Keeps count of connections as local ranks enter a collective. A fence with another job closes one,
    /// as that is how Open MPI disconnects.
    pub fn entering(&mut self, cx: &Context, ticket: Ticket, what: &Collective) {
        for job in what.members.jobs().filter(|&job| job != cx.job.name) {
            match (&what.kind, self.connections.get_mut(&job)) {
                (Kind::Connect, _) => self.connecting.entry(ticket).or_default().push(job),
                (Kind::Fence | Kind::Disconnect, Some(open)) => *open = open.saturating_sub(1),
                _ => {}
            }
        }
    }

    /// Counts a connect or disconnect whose members are all on this node, and which made no upcall.
    pub fn completed_locally(&mut self, cx: &Context, what: &Collective) {
        for job in what.members.jobs().filter(|&job| job != cx.job.name) {
            let open = self.connections.entry(job).or_default();
            *open = if what.kind == Kind::Connect { *open + 1 } else { open.saturating_sub(1) };
        }
    }

    /// Counts a connect as open once it has succeeded. After a failed one, the ranks have had their
    /// error.
    pub fn answered(&mut self, ticket: Ticket, succeeded: bool) {
        if let Some(jobs) = self.connecting.remove(&ticket)
            && succeeded
        {
            for job in jobs {
                *self.connections.entry(job).or_default() += 1;
            }
        }
    }

    pub fn has_connected_to(&self, job: Namespace) -> bool {
        self.connections.contains_key(&job)
    }

    pub fn connected<'a>(&'a self, cx: &'a Context) -> impl Iterator<Item = &'a Arc<JobMap>> {
        let states = self.connections.keys().filter_map(|&job| cx.remote_job(job));
        states.filter(|state| !state.over).map(|state| &state.map)
    }

    pub fn forget_soon(&mut self, cx: &mut Context, job: Namespace) {
        cx.emit(Effect::Retire(job));
        self.timers.set((job, Timer::Forget), cx.after(FORGET_DELAY));
    }

    pub fn on_timers(&mut self, cx: &mut Context, ranks: &LocalRanks, children: &Children) {
        while let Some((job, timer)) = self.timers.pop_due(cx.now) {
            match timer {
                Timer::StallWarning => {
                    let seconds = cx.spec.options.stall_warning.as_secs_f64();
                    cx.warn_of_stall(format!(
                        "a rank has waited {seconds} s for job {job}, which does not answer"
                    ));
                }
                Timer::LastMessages => {
                    cx.unreachable.insert(job);
                    cx.note(Change::Membership);
                    self.forget_soon(cx, job);
                }
                Timer::ConnectedGrace => {
                    if let Some(Failure { status, note }) =
                        cx.remote_job(job).and_then(|state| state.failure.clone())
                        && self.connections.get(&job) > Some(&0)
                        && ranks.any_connected()
                    {
                        let note =
                            format!("job {job}, to which this job is connected, failed: {note}");
                        Health::fail_job(cx, Failure { status, note });
                    }
                }
                // The child's end is still to be reported, and sets this timer again.
                Timer::Forget if children.contains(job) => {}
                Timer::Forget => {
                    if cx.unreachable.remove(&job) || cx.remote_jobs.get(&job) == Some(&None) {
                        cx.remote_jobs.remove(&job);
                        self.subscribers.remove(&job);
                        self.connections.remove(&job);
                    }
                }
            }
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn is_idle(&self) -> bool {
        self.held.values().all(Vec::is_empty) && self.connecting.is_empty()
    }
}

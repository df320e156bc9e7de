//! One job's part of one node. It hands each input, message and timer to the feature that it concerns.

mod children;
pub mod collective;
pub mod events;
pub mod health;
mod hold;
mod lifecycle;
pub mod modex;
mod names;
pub mod query;
mod remote_jobs;
pub mod signals;

use std::collections::VecDeque;

use anyhow::Result;

use super::engine::deadlines::earliest;
use super::engine::wire::{Envelope, Feature, Header};
use super::engine::{Change, Context, Effect, EventId, JobState, Notice};
use super::messages::{AllocationMessage, RemoteJobsMessage};
use crate::exchange::Collective;
use crate::input::{Input, Ticket, Time};
use crate::inspection::{Findings, LocalRank, RelatedJob, Relation};
use crate::job::{Failure, Level, Namespace, Runner};
use crate::notation::hostlist;
use crate::requests::{Client, Event, Refusal, Reply, Request};
use children::Children;
use collective::Collectives;
use health::Health;
use hold::Hold;
use lifecycle::Lifecycle;
use modex::Modex;
use names::NameRequests;
use query::Queries;
use remote_jobs::RemoteJobs;
use signals::Signals;

pub struct JobPart {
    pub cx: Context,
    children: Children,
    collectives: Collectives,
    health: Health,
    hold: Hold,
    lifecycle: Lifecycle,
    modex: Modex,
    names: NameRequests,
    queries: Queries,
    remote: RemoteJobs,
    signals: Signals,
}

/// What a job gets from the rest of its node.
pub enum Delivery {
    Input(Input),
    Message(Envelope),
    Raised {
        id: EventId,
        event: Event,
        beyond_job: bool,
    },
    /// The state of another job on this node.
    LocalJob(JobState),
    /// The job is to end, unless it is ending over an earlier cause.
    Failure(Failure),
}

impl JobPart {
    pub fn new(cx: Context) -> Self {
        Self {
            children: Children::default(),
            collectives: Collectives::default(),
            health: Health::new(&cx),
            hold: Hold::default(),
            lifecycle: Lifecycle::default(),
            modex: Modex::default(),
            names: NameRequests::default(),
            queries: Queries::default(),
            remote: RemoteJobs::default(),
            signals: Signals::default(),
            cx,
        }
    }

    pub fn has_local_survivors_in(&self, what: &Collective) -> bool {
        let members = what.members.ranks_of(self.cx.job.name, self.cx.job.size());
        !members.intersection(&self.cx.spec.local_ranks()).without(&self.cx.dead).is_empty()
    }

    pub fn has_running_ranks(&self) -> bool {
        self.health.ranks.any_running()
    }

    pub fn runs_exit_timer(&self) -> bool {
        self.cx.activation.is_on() && !self.health.has_unserved_ranks()
    }

    pub fn has_child(&self, name: Namespace) -> bool {
        self.children.contains(name)
    }

    /// Returns the local ranks, and adds to `findings` the jobs that they have spawned or connected to.
    pub fn describe(&self, now: Time, findings: &mut Findings) -> Vec<LocalRank> {
        let children = self.children.maps().map(|(name, map)| (name, Relation::Spawned, map));
        let connected = self.remote.connected(&self.cx);
        let connected = connected.map(|map| (map.name, Relation::Connected, Some(map)));
        for (name, relation, map) in children.chain(connected) {
            let place = map.map(|map| {
                (map.id, map.size(), hostlist::compress(map.hosts.iter().map(String::as_str)))
            });
            findings.relate(name, RelatedJob { relation, place });
        }
        let mut ranks = self.health.local_ranks(&self.cx, now);
        ranks.iter_mut().for_each(|rank| self.hold.describe(rank));
        ranks
    }

    pub fn release_held(&mut self, findings: &mut Findings) -> Option<Effect> {
        self.hold.release(&self.cx, findings)
    }

    pub fn handle(&mut self, now: Time, delivery: Delivery) -> VecDeque<Effect> {
        self.cx.now = now;
        self.on_delivery(delivery);
        loop {
            self.health.ranks.set_has_children(&self.cx, !self.children.is_empty());
            self.health.presence.probe_neighbours_once(&mut self.cx);
            if let Some(change) = self.cx.next_change() {
                self.on_change(change);
            } else if let Some((ticket, client, request)) = self.remote.next_resumed_request() {
                self.begin(ticket, client, request);
            } else {
                break;
            }
        }
        let effects = self.cx.take_effects();
        for effect in &effects {
            if let Effect::Answer(ticket, answer) = effect {
                self.remote.answered(*ticket, answer.is_ok());
            }
        }
        effects
    }

    pub fn deadline(&self) -> Option<Time> {
        earliest([
            self.cx.requests.next(),
            self.children.deadline(),
            self.health.deadline(),
            self.lifecycle.deadline(),
            self.modex.deadline(),
            self.queries.deadline(),
            self.remote.deadline(),
            self.signals.deadline(),
        ])
    }

    pub fn is_idle(&self) -> bool {
        self.cx.requests.next().is_none()
            && self.children.is_empty()
            && self.collectives.is_idle()
            && self.health.is_idle()
            && self.modex.is_idle()
            && self.names.is_idle()
            && self.queries.is_idle()
            && self.remote.is_idle()
            && self.signals.is_idle()
    }

    fn on_delivery(&mut self, delivery: Delivery) {
        let cx = &mut self.cx;
        match delivery {
            Delivery::Input(input) => self.on_input(input),
            Delivery::Message(envelope) => {
                if let Err(error) = self.on_message(&envelope) {
                    self.cx.log(Level::Error, format!("refused a message: {error:#}"));
                }
            }
            Delivery::Raised { id, event, beyond_job } => {
                events::raise(cx, &self.remote, id, event, beyond_job)
            }
            Delivery::LocalJob(state) => {
                if state.over {
                    self.health.on_local_job_ended(cx, state.map.name);
                }
                self.remote.learn_of_local_job(cx, state);
            }
            Delivery::Failure(failure) => Health::fail_job(cx, failure),
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn on_input(&mut self, input: Input) {
        let (cx, health) = (&mut self.cx, &mut self.health);
        match input {
            Input::Tick => self.on_timers(),
            Input::Request(ticket, client, request) => self.admit(ticket, client, request),
            Input::Serving(series, path) => {
                (cx.series, cx.library) = (series, Some(path));
                health.on_serving(cx);
            }
            Input::CannotServe(_, failure) => health.on_cannot_serve(cx, failure),
            Input::Launched(_) => {
                health.presence.on_launched();
                self.lifecycle.on_launched(cx)
            }
            Input::Forked(proc, pid) => health.ranks.forked(proc.rank, pid),
            Input::Connected(proc) => {
                health.ranks.connected(cx, proc.rank);
                health.presence.fail_without_leader(cx, &health.ranks);
                self.hold.on_connected(cx, proc);
            }
            Input::Arguments(proc, digest) => health.sweep.on_local_rank(cx, proc.rank, digest),
            Input::SecondProcess(proc) => health.ranks.second_process_refused(cx, proc.rank),
            Input::Finalized(proc) => health.ranks.finalized(proc.rank),
            Input::Dropped(proc, during) => health.ranks.dropped(cx, proc.rank, during),
            Input::Exited(proc, ending) => {
                self.names.rank_exited(cx, proc);
                health.ranks.exited(cx, proc.rank, ending);
                self.modex.rank_exited(cx, proc);
                self.lifecycle.leave_if_abandoned(cx, &health.ranks);
            }
            Input::Committed(proc, read) => {
                self.collectives.deliveries.forget(proc.rank);
                self.modex.on_committed(cx, &mut health.ranks, proc.rank, read)
            }
            Input::Waiting(_) => health.watch_waits(cx),
            Input::Waits(_, waits) => health.on_waits(cx, &self.collectives, waits),
            Input::Broken(_, failure) => cx.fail(failure),
            Input::Completed(what) => self.remote.completed_locally(cx, &what),
            Input::Child(name, event) => self.children.on_event(cx, name, event),
            Input::JobEnded(id, failure) => {
                Lifecycle::on_job_ended(cx, id);
                self.remote.on_job_ended(cx, id, failure);
            }
            Input::Probed(node, version) => {
                health.presence.on_absent(cx, &health.ranks, node);
                self.remote.on_unreachable_home(cx, node, version)
            }
            Input::NodeLost(broker) => health.on_node_lost(cx, broker),
            Input::Signal { signal, terminates } => {
                if terminates {
                    Health::on_terminating_signal(cx, signal);
                }
                if cx.spec.runner == Runner::Node {
                    health.ranks.signal(cx, |_| true, signal);
                }
            }
            // The job table keeps these for itself and the allocation.
            Input::Received(_)
            | Input::Raised { .. }
            | Input::Notified(_)
            | Input::Signed(..)
            | Input::JobsListed(_)
            | Input::Examined(..)
            | Input::TimeLeft(_)
            | Input::Watch
            | Input::ReleaseHeld => {}
        }
    }

    /// A request gets its deadline here, and keeps it through whatever it then waits for.
    fn admit(&mut self, ticket: Ticket, client: Client, request: Request) {
        let limit = match &request {
            Request::Collective { timeout, .. }
            | Request::Fetch { timeout, .. }
            | Request::JobInfo { timeout, .. } => *timeout,
            Request::Names(request) => names::time_limit(request),
            Request::Spawn(_) => Some(self.cx.spec.options.spawn_timeout),
            Request::Query(_) | Request::Signal { .. } => Some(query::TIME_LIMIT),
            Request::Abort { .. } => Some(health::ABORT_LIMIT),
            Request::Command { .. } => None,
        };
        if let Some(limit) = limit {
            self.cx.requests.set(ticket, self.cx.after(limit));
        }
        self.begin(ticket, client, request);
    }

    fn begin(&mut self, ticket: Ticket, client: Client, request: Request) {
        let cx = &mut self.cx;
        let Some(request) = self.remote.hold_until_known(cx, ticket, client, request) else {
            return;
        };
        let begun = match (request, client) {
            // The ranks get no answer, and the job ends; see `Quirk::IgnoresFenceErrors`.
            (Request::Collective { lacks_member: true, .. }, _) if !cx.job.fault_tolerant => {
                return self.health.ranks.member_lost(cx);
            }
            (Request::Collective { what, data, .. }, _) => {
                self.health.watch_waits(cx);
                self.remote.entering(cx, ticket, &what);
                self.collectives.enter(cx, ticket, what, data)
            }
            (Request::Fetch { target, key, .. }, _) => self.modex.get(cx, ticket, target, key),
            (Request::JobInfo { job, .. }, _) => {
                cx.map_of(job).map(drop).map(|()| cx.answer(ticket, Ok(Reply::Done)))
            }
            (Request::Query(query), _) => {
                self.queries.begin(cx, &self.children, &self.remote, ticket, query)
            }
            (Request::Signal { targets, signal }, _) => {
                self.signals.begin(cx, ticket, targets, signal)
            }
            (Request::Names(request), _) => return self.names.request(cx, ticket, request),
            (Request::Spawn(spawn), _) => return self.children.spawn(cx, ticket, spawn),
            (Request::Abort { code, message }, Client::Rank(proc)) => {
                return self.health.ranks.abort(cx, ticket, proc.rank, code, &message);
            }
            (Request::Abort { .. } | Request::Command { .. }, _) => Err(Refusal::NotSupported),
        };
        if let Err(refusal) = begun {
            cx.answer(ticket, Err(refusal));
        }
    }

    fn on_message(&mut self, envelope: &Envelope) -> Result<()> {
        let (cx, Header { from, series, relay, .. }) = (&mut self.cx, envelope.header);
        if relay {
            cx.relay(envelope);
        }
        let ranks = &self.health.ranks;
        match envelope.feature {
            Feature::Collective | Feature::Modex
                if cx.conflicts_with_series(series) && from.job == cx.me.job =>
            {
                Health::fail_on_series_conflict(cx, from, series)
            }
            Feature::Collective => self.collectives.on_message(cx, envelope)?,
            Feature::Modex => self.modex.on_message(cx, ranks, from, envelope.read()?),
            Feature::Events => events::on_message(cx, envelope.read()?),
            Feature::Health => {
                self.health.on_message(cx, &mut self.collectives, from, envelope.read()?)
            }
            Feature::NameAnswers => self.names.on_answer(cx, envelope.read()?),
            Feature::RemoteJobs => match envelope.read()? {
                RemoteJobsMessage::Family { ticket, maps } => {
                    self.queries.on_family(cx, ticket, maps)
                }
                message => self.remote.on_message(cx, from, message),
            },
            Feature::Query => self.queries.on_message(cx, ranks, from, envelope.read()?),
            Feature::Signals => self.signals.on_message(cx, ranks, from, envelope.read()?),
            Feature::Children => self.children.on_message(cx, envelope.read()?),
            Feature::Lifecycle => {
                let (health, children) = (&mut self.health, &mut self.children);
                self.lifecycle.on_message(cx, health, children, from, envelope.read()?)
            }
            Feature::Allocation | Feature::Names | Feature::Inspect => {}
        }
        Ok(())
    }

    fn on_change(&mut self, change: Change) {
        let cx = &mut self.cx;
        match change {
            Change::Membership => {
                self.collectives.reshape(cx);
                self.modex.refuse_unreachable_gets(cx);
            }
            Change::OwnState => {
                self.remote.pass_on(cx, cx.job.name, Some(cx.own_state()));
                cx.notify(Notice::OwnState);
            }
            Change::Stranded(rank) => self.health.ranks.report_needed(cx, rank),
            Change::RanksEnded(ranks) => {
                let (name, ranks) = (cx.job.name, Some(ranks));
                cx.send(cx.allocation_leader, AllocationMessage::ReturnCores { name, ranks });
            }
            Change::ChildEnded(name, status) => {
                // As under mpirun, a child that has connected counts as part of this job.
                if let Some(status) = status
                    && self.remote.has_connected_to(name)
                    && !cx.job.fault_tolerant
                {
                    let note = format!("the spawned job {name} failed");
                    self.health.ranks.child_failed(Failure { status, note });
                }
                self.remote.forget_soon(cx, name);
            }
            Change::AllEnded if !cx.activation.is_on() => {}
            Change::AllEnded => self.lifecycle.on_all_ended(cx, &self.health, &self.remote),
            Change::Failed(failure) => self.lifecycle.end_job(cx, failure),
        }
    }

    fn on_timers(&mut self) {
        let cx = &mut self.cx;
        // Every feature is told, as only the one that holds the request knows its ticket.
        while let Some(ticket) = cx.requests.pop_due(cx.now) {
            self.children.time_out(cx, ticket);
            self.collectives.time_out(cx, ticket);
            self.health.ranks.time_out(cx, ticket);
            self.modex.time_out(cx, ticket);
            self.names.time_out(cx, ticket);
            self.queries.time_out(cx, ticket);
            self.remote.time_out(cx, ticket);
        }
        self.children.on_timers(cx);
        self.health.on_timers(cx);
        self.lifecycle.on_timers(cx, &self.health.ranks);
        self.modex.on_timers(cx, &self.health.ranks);
        self.queries.on_timers(cx);
        self.remote.on_timers(cx, &self.health.ranks, &self.children);
        self.signals.on_timers(cx);
    }
}

//! Hands each input, message and timer of one job to the feature that it concerns.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;

use super::collective::Collectives;
use super::commands::Commands;
use super::engine::context::{Change, Context, EventId, JobState};
use super::engine::deadlines::earliest;
use super::engine::io::{Config, Effect, Input, Ticket, Time};
use super::engine::wire::{self, Envelope, Feature, Header};
use super::events;
use super::health::Health;
use super::jobs::{Jobs, JobsMessage};
use super::modex::Modex;
use super::publish::{self, NameService};
use super::query::{self, Queries};
use crate::job::spawn::InsideJob;
use crate::job::{Address, BrokerRank, Collective, Event, Level, Refusal, Reply, Request};

/// One job's part of one node.
pub struct Router {
    pub cx: Context,
    pub jobs: Jobs,
    collectives: Collectives,
    modex: Modex,
    pub health: Health,
    names: NameService,
    queries: Queries,
    commands: Commands,
    exit_timeout: Option<Duration>,
}

/// What a job gets from the rest of its node.
pub enum Delivery {
    Input(Input),
    Message(Envelope),
    /// A message for a job spawned inside that has ended.
    Misdirected(Envelope),
    Raised {
        id: EventId,
        event: Event,
        beyond_job: bool,
    },
    /// The state of another job on this node.
    Cohosted(JobState),
}

impl Router {
    pub fn new(mut config: Config) -> Self {
        let (apps, spawner) = (std::mem::take(&mut config.apps), config.spawner);
        let cx = Context::new(config);
        Self {
            collectives: Collectives::default(),
            modex: Modex::default(),
            health: Health::new(&cx),
            names: NameService::default(),
            jobs: Jobs::new(&cx, spawner),
            queries: Queries::new(apps),
            commands: Commands::default(),
            exit_timeout: None,
            cx,
        }
    }

    /// The router of a job that is spawned inside this one.
    pub fn for_inside(&self, job: &InsideJob) -> Self {
        let mut router = Self::new(Config {
            job: job.map.clone(),
            me: self.cx.me.address(),
            overlay: self.cx.overlay,
            apps: job.origin.apps.clone(),
            options: self.cx.options.clone(),
            series: self.cx.series,
            spawner: None,
        });
        router.jobs.move_inside(&self.jobs, job);
        if let Some(timeout) = self.exit_timeout {
            router.set_exit_timeout(timeout);
        }
        router
    }

    pub fn set_exit_timeout(&mut self, timeout: Duration) {
        self.exit_timeout = Some(timeout);
        self.health.set_exit_timeout(timeout);
    }

    pub fn has_local_survivors_in(&self, what: &Collective) -> bool {
        let members = what.members.ranks_of(self.cx.job.name, self.cx.job.size());
        let local = members.intersection(&self.cx.job.ranks_at(self.cx.me.broker()));
        !local.without(&self.cx.dead).is_empty()
    }

    pub fn handle(&mut self, now: Time, delivery: Delivery) {
        self.cx.now = now;
        self.on_delivery(delivery);
        loop {
            self.health.ranks.set_has_children(&self.cx, self.jobs.has_children());
            if let Some(change) = self.cx.next_change() {
                self.on_change(change);
            } else if let Some((ticket, request)) = self.jobs.next_resumed_request() {
                self.begin(ticket, request);
            } else if let Some(message) = self.cx.next_message_to_self() {
                self.receive(&message);
            } else if self.deadline().is_some_and(|time| time <= now) {
                self.on_timers();
            } else {
                return;
            }
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        let effect = self.cx.next_effect()?;
        if let Effect::Answer(ticket, answer) = &effect {
            self.jobs.answered(*ticket, answer.is_ok());
        }
        Some(effect)
    }

    pub fn deadline(&self) -> Option<Time> {
        earliest([
            self.cx.requests.next(),
            self.modex.deadline(),
            self.health.deadline(),
            self.names.deadline(),
            self.jobs.deadline(),
            self.queries.deadline(),
            self.commands.deadline(),
        ])
    }

    pub fn is_idle(&self) -> bool {
        self.cx.requests.next().is_none()
            && self.collectives.is_idle()
            && self.modex.is_idle()
            && self.health.is_idle()
            && self.names.is_idle()
            && self.jobs.is_idle()
            && self.queries.is_idle()
            && self.commands.is_idle()
    }

    fn on_delivery(&mut self, delivery: Delivery) {
        let cx = &mut self.cx;
        match delivery {
            Delivery::Input(input) => self.on_input(input),
            Delivery::Message(envelope) => {
                let read = self.on_message(&envelope);
                self.refuse_if_malformed(read);
            }
            Delivery::Misdirected(envelope) => {
                if let (Feature::Jobs, Ok(JobsMessage::Subscribe { job })) =
                    (envelope.feature, envelope.read())
                {
                    cx.send(envelope.header.from, JobsMessage::Gone { job });
                }
            }
            Delivery::Raised { id, event, beyond_job } => {
                events::raise(cx, &self.jobs, id, event, beyond_job)
            }
            Delivery::Cohosted(state) => {
                if state.over {
                    self.health.on_cohosted_job_ended(cx, state.map.name);
                }
                self.jobs.learn_cohosted(cx, state);
            }
        }
    }

    fn on_input(&mut self, input: Input) {
        let (cx, health) = (&mut self.cx, &mut self.health);
        match input {
            // The node deals with the last two before it chooses a router.
            Input::Tick | Input::Of(..) | Input::Raised { .. } => {}
            Input::Received(bytes) => self.receive(&bytes),
            Input::Request(ticket, request) => self.admit(ticket, request),
            Input::Forked { rank, pid } => health.ranks.forked(rank, pid),
            Input::Connected(rank) => health.ranks.connected(cx, rank),
            Input::Finalized(rank) => health.ranks.finalized(rank),
            Input::Dropped(rank, during) => health.ranks.dropped(cx, rank, during),
            Input::Abort { rank, status } => health.ranks.abort(cx, rank, status),
            Input::MemberLost => health.ranks.member_lost(cx),
            Input::Exited(rank, ending) => {
                self.names.rank_exited(cx, rank);
                health.ranks.exited(cx, rank, ending);
                self.modex.rank_exited(cx, rank);
                self.jobs.release_if_abandoned(cx, health);
            }
            Input::Waiting => health.watch_waits(cx),
            Input::Inspected(waits) => health.on_inspected(cx, &self.collectives, waits),
            Input::NodeLost(broker) => {
                self.jobs.on_node_lost(cx, BrokerRank(broker));
                health.on_node_lost(cx, BrokerRank(broker));
            }
            Input::Committed(rank, read) => {
                self.modex.on_committed(cx, &mut health.ranks, rank, read)
            }
            Input::JobsListed(leaders) => self.names.home.on_jobs_listed(cx, &leaders),
            Input::JobsNotListed(cause) => self.names.home.on_jobs_not_listed(cx, &cause),
            Input::Launched => self.jobs.on_launched(cx),
            Input::Child(name, event) => self.jobs.on_child(cx, health, name, event),
            Input::JobEnded(id, failure) => {
                self.jobs.on_job_ended(cx, &mut self.names.home, id, failure)
            }
            Input::Probed(node, version) => self.on_probed(node, version),
            Input::CompletedLocally(what) => self.jobs.completed_locally(cx, &what),
            Input::Broken(failure) => cx.fail(failure),
            Input::Executed(number, findings) => self.commands.on_executed(cx, number, *findings),
        }
    }

    /// A request gets its deadline here, and keeps it through whatever it then waits for.
    fn admit(&mut self, ticket: Ticket, request: Request) {
        let limit = match &request {
            Request::Collective { timeout, .. }
            | Request::Fetch { timeout, .. }
            | Request::JobInfo { timeout, .. } => *timeout,
            Request::Names(request) => publish::time_limit(request),
            Request::DirectedSpawn(..) => Some(self.cx.options.spawn_timeout),
            Request::Query(_) => Some(query::TIME_LIMIT),
            // Its gather always ends by itself.
            Request::Command { .. } => None,
            Request::Introduce(_) | Request::Survey(_) | Request::Spawn(_) => None,
        };
        if let Some(limit) = limit {
            self.cx.requests.set(ticket, self.cx.after(limit));
        }
        self.begin(ticket, request);
    }

    fn begin(&mut self, ticket: Ticket, request: Request) {
        let cx = &mut self.cx;
        let Some(request) = self.jobs.hold_until_known(cx, ticket, request) else { return };
        let begun = match request {
            Request::Collective { what, data, .. } => {
                self.health.watch_waits(cx);
                self.jobs.entering(cx, ticket, &what);
                self.collectives.enter(cx, ticket, what, data)
            }
            Request::Fetch { target, key, .. } => self.modex.get(cx, ticket, target, key),
            Request::JobInfo { job, .. } => {
                cx.map_of(job).map(drop).map(|()| cx.answer(ticket, Ok(Reply::Done)))
            }
            Request::Names(request) => {
                self.names.request(cx, ticket, request);
                Ok(())
            }
            Request::DirectedSpawn(spawn, directives) => {
                self.jobs.spawn(cx, ticket, spawn, directives);
                Ok(())
            }
            Request::Query(query) => self.queries.begin(cx, &self.jobs, ticket, query),
            Request::Command { command, silent } => {
                self.commands.begin(cx, ticket, command, silent)
            }
            // The node has replaced these released forms.
            Request::Introduce(_) | Request::Survey(_) | Request::Spawn(_) => {
                Err(Refusal::NotSupported)
            }
        };
        if let Err(refusal) = begun {
            cx.answer(ticket, Err(refusal));
        }
    }

    fn receive(&mut self, bytes: &Bytes) {
        if let Some((sender, version)) = wire::other_version(bytes)
            && sender.job == self.cx.me.job.id
        {
            return self.on_probed(sender, Some(version));
        }
        let read = Envelope::open(bytes).and_then(|envelope| self.on_message(&envelope));
        self.refuse_if_malformed(read);
    }

    fn refuse_if_malformed(&mut self, read: Result<()>) {
        if let Err(error) = read {
            self.cx.log(Level::Error, format!("refused a message: {error:#}"));
        }
    }

    fn on_message(&mut self, envelope: &Envelope) -> Result<()> {
        let (cx, Header { from, series, relay, .. }) = (&mut self.cx, envelope.header);
        if relay {
            cx.relay(envelope);
        }
        match envelope.feature {
            Feature::Collective | Feature::Modex
                if series != cx.series && from.job == cx.me.job =>
            {
                Health::fail_over_series(cx, from, series)
            }
            Feature::Collective => self.collectives.on_message(cx, envelope)?,
            Feature::Modex => self.modex.on_message(cx, &self.health.ranks, from, envelope.read()?),
            Feature::Events => events::on_message(cx, envelope.read()?),
            Feature::Health => {
                self.health.on_message(cx, &mut self.collectives, from, envelope.read()?)
            }
            Feature::Publish => self.names.on_message(cx, from, envelope.read()?),
            Feature::Jobs => self.jobs.on_message(
                cx,
                &mut self.health,
                &mut self.names.home,
                from,
                envelope.read()?,
            ),
            Feature::Commands => self.commands.on_message(cx, from, envelope.read()?),
            Feature::Query => {
                self.queries.on_message(cx, &self.health.ranks, from, envelope.read()?)
            }
        }
        Ok(())
    }

    fn on_probed(&mut self, node: Address, version: Option<u8>) {
        match version {
            Some(wire::VERSION) => {}
            Some(theirs) if node.job == self.cx.me.job.id => {
                Health::fail_over_version(&mut self.cx, node.broker(), theirs)
            }
            _ => self.jobs.on_unreachable_home(&mut self.cx, node, version.is_some()),
        }
    }

    fn on_change(&mut self, change: Change) {
        let cx = &mut self.cx;
        match change {
            Change::Membership => {
                self.collectives.reshape(cx);
                self.modex.refuse_gets_from_the_dead(cx);
            }
            Change::OwnState => self.jobs.tell_subscribers(cx),
            Change::Stranded(rank) => self.health.ranks.report_needed(cx, rank),
            Change::AllEnded if self.jobs.report_end(cx, &self.health) => {}
            Change::AllEnded => self.health.release_nodes_at(self.names.home.needed_until(cx)),
            Change::RanksEnded(ranks) => self.jobs.on_ranks_ended(cx, ranks),
            Change::Failed(failure) => self.jobs.end_job(cx, failure),
            Change::Released => cx.emit(Effect::Release),
        }
    }

    fn on_timers(&mut self) {
        let cx = &mut self.cx;
        // Only the feature that holds a request knows its ticket.
        while let Some(ticket) = cx.requests.pop_due(cx.now) {
            self.collectives.time_out(cx, ticket);
            self.modex.time_out(cx, ticket);
            self.names.time_out(cx, ticket);
            self.jobs.time_out(cx, ticket);
            self.queries.time_out(cx, ticket);
        }
        self.modex.on_timers(cx, &self.health.ranks);
        self.health.on_timers(cx);
        self.names.home.on_timers(cx);
        self.jobs.on_timers(cx, &self.health);
        self.queries.on_timers(cx);
        self.commands.on_timers(cx);
    }
}

//! `PMIx_Spawn` (`MPI_Comm_spawn`), and what a node knows of the remote jobs that its ranks name in
//! `PMIx_Connect`, `PMIx_Get` and other calls.
//!
//! A spawn:
//!
//! 1. The spawning node sends `ReserveName` to its home, and gets `NameReserved`.
//! 2. It sends `FindCores` to the leader of the host's job. On `CoresReserved`, it sends `StartInside`
//!    to the child's nodes. On `NoCores`, it has its host start the child as a job of its own.
//! 3. The child's leader sends `ChildLaunched` to the home, which sends `ChildStarted` to the spawning
//!    node. That answers the rank.
//! 4. When the host or an `InsideEnded` says that the child has ended, the spawning node sends
//!    `ChildEnded` to the home, and `ReturnCores`.
//!
//! A request that names an unknown job is held. Its node sends `Subscribe` to its leader, which sends
//! `Subscribe` or `Locate` to the job's home. `State` comes back the same way, then and at each change.

mod child_registry;
mod inside;
mod messages;
mod remote_jobs;
mod slots;
mod spawn;

use std::sync::Arc;

use super::engine::context::{Change, Context, JobState, Notice};
use super::engine::deadlines::earliest;
use super::engine::io::{Effect, Ticket, Time};
use super::health::Health;
use super::publish::Home;
use crate::job::spawn::{ChildEvent, Directives, InsideJob, Spawn};
use crate::job::{
    Address, Allocation, BrokerRank, Collective, Endpoint, Failure, IdSet, JobId, JobMap,
    Namespace, Request, SpawnMode,
};
use child_registry::ChildRegistry;
use inside::Inside;
pub use messages::JobsMessage;
#[cfg(test)]
pub use messages::{Hope, StartReport};
use remote_jobs::RemoteJobs;
use slots::Slots;
use spawn::Children;

pub struct Jobs {
    /// For a job of the host's that was spawned, the node that started it.
    spawner: Option<Address>,
    inside: Option<Inside>,
    remote: RemoteJobs,
    children: Children,
    /// In use only on a node that is a home.
    registry: ChildRegistry,
    /// In use only at the leader of the host's job.
    slots: Slots,
}

impl Jobs {
    pub fn new(cx: &Context, spawner: Option<Address>) -> Self {
        Self {
            spawner,
            inside: None,
            remote: RemoteJobs::default(),
            children: Children::new(cx.job.leading_endpoint()),
            registry: ChildRegistry::default(),
            slots: Slots::default(),
        }
    }

    pub fn set_spawning(&mut self, mode: SpawnMode, allocation: Allocation) {
        (self.children.mode, self.slots) = (mode, Slots::new(allocation));
    }

    /// Makes this the part of a job spawned inside the one that `hosts` belongs to.
    pub fn move_inside(&mut self, hosts: &Self, job: &InsideJob) {
        let Children { mode, keeper, .. } = hosts.children;
        let spawner = Endpoint::at(job.origin.spawner, job.origin.parent.job.index);
        self.inside = Some(Inside::new(spawner, keeper));
        (self.children.mode, self.children.keeper, self.children.output) =
            (mode, keeper, Some(job.output));
    }

    pub fn is_being_killed(&self) -> bool {
        self.inside.as_ref().is_some_and(|inside| inside.cause.is_some())
    }

    /// The jobs that local ranks have spawned and that have not ended.
    pub fn children(&self) -> impl Iterator<Item = Namespace> + '_ {
        self.children.names()
    }

    pub fn map_of_child(&self, name: Namespace) -> Option<&Arc<JobMap>> {
        self.children.map_of(name)
    }

    /// The jobs that local ranks have connected to, and that still run.
    pub fn connected<'a>(&'a self, cx: &'a Context) -> impl Iterator<Item = &'a Arc<JobMap>> {
        self.remote.connected(cx)
    }

    /// Gives the request back if all the jobs that it names are known, and else holds it.
    pub fn hold_until_known(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        request: Request,
    ) -> Option<Request> {
        self.remote.hold_until_known(cx, ticket, request)
    }

    pub fn next_resumed_request(&mut self) -> Option<(Ticket, Request)> {
        self.remote.next_resumed_request()
    }

    pub fn learn_cohosted(&mut self, cx: &mut Context, state: JobState) {
        self.remote.learn_cohosted(cx, state);
    }

    pub fn entering(&mut self, cx: &Context, ticket: Ticket, what: &Collective) {
        self.remote.entering(cx, ticket, what);
    }

    pub fn completed_locally(&mut self, cx: &Context, what: &Collective) {
        self.remote.completed_locally(cx, what);
    }

    pub fn answered(&mut self, ticket: Ticket, succeeded: bool) {
        self.remote.answered(ticket, succeeded);
    }

    pub fn tell_subscribers(&self, cx: &mut Context) {
        self.remote.pass_on(cx, cx.job.name, Some(cx.own_state()));
        cx.notices.push_back(Notice::OwnState);
    }

    pub fn spawn(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        spawn: Spawn,
        directives: Directives,
    ) {
        self.children.spawn(cx, ticket, spawn, directives);
    }

    pub fn has_children(&self) -> bool {
        !self.children.is_empty()
    }

    pub fn on_launched(&mut self, cx: &mut Context) {
        if let Some(inside) = &mut self.inside {
            inside.on_launched(cx);
        } else if let Some(spawner) = self.spawner
            && cx.is_leader()
        {
            cx.watch(spawner.job);
            cx.send(cx.home(), JobsMessage::ChildLaunched { state: cx.own_state() });
        }
    }

    pub fn on_ranks_ended(&mut self, cx: &mut Context, ranks: IdSet) {
        match &self.inside {
            Some(inside) => inside.on_ranks_ended(cx, ranks),
            None => self.slots.on_own_ranks_ended(cx, &ranks),
        }
    }

    pub fn on_node_lost(&mut self, cx: &mut Context, broker: BrokerRank) {
        self.slots.on_node_lost(cx, broker);
    }

    /// The host ends its own job. One spawned inside ends itself.
    pub fn end_job(&mut self, cx: &mut Context, failure: Failure) {
        match &mut self.inside {
            Some(inside) => {
                inside.start_failed = true;
                cx.announce(JobsMessage::Kill { failure, abandoned: false });
            }
            None => cx.emit(Effect::Fail { status: failure.status, note: failure.note }),
        }
    }

    /// At the leader. Returns whether the job was spawned inside, and has now said so.
    pub fn report_end(&self, cx: &mut Context, health: &Health) -> bool {
        let Some(inside) = &self.inside else { return false };
        self.remote.unsubscribe(cx);
        inside.report_end(cx, health.has_failed_rank());
        true
    }

    pub fn release_if_abandoned(&self, cx: &mut Context, health: &Health) {
        if self.inside.as_ref().is_some_and(|inside| inside.abandoned)
            && !health.ranks.any_running()
        {
            cx.over = true;
            cx.note(Change::Released);
        }
    }

    pub fn on_child(
        &mut self,
        cx: &mut Context,
        health: &mut Health,
        name: Namespace,
        event: ChildEvent,
    ) {
        let ChildEvent::Ended(failure) = event else { return self.children.on_placed(cx, name) };
        // As under mpirun, a child that has connected counts as part of this job.
        if let Some(status) = self.children.on_ended(cx, name, failure)
            && self.remote.has_connected_to(name)
            && !cx.job.fault_tolerant
        {
            health
                .ranks
                .child_failed(Failure { status, note: format!("the spawned job {name} failed") });
        }
        self.remote.forget_soon(cx, name);
    }

    pub fn on_job_ended(
        &mut self,
        cx: &mut Context,
        names: &mut Home,
        id: JobId,
        failure: Option<Failure>,
    ) {
        if self.spawner.is_some_and(|spawner| spawner.job == id) {
            let note = "the job that spawned this one has ended".to_owned();
            return cx.fail(Failure { status: 1, note });
        }
        names.on_other_job_ended(cx, id);
        self.remote.on_job_ended(cx, id, failure);
    }

    pub fn on_unreachable_home(
        &mut self,
        cx: &mut Context,
        home: Address,
        is_of_other_version: bool,
    ) {
        let cause = if is_of_other_version {
            "it runs another version of flux-pmix"
        } else {
            "it is not running, or does not use PMIx"
        };
        self.remote.on_unreachable_home(cx, home, cause);
    }

    pub fn on_message(
        &mut self,
        cx: &mut Context,
        health: &mut Health,
        names: &mut Home,
        from: Endpoint,
        message: JobsMessage,
    ) {
        use JobsMessage::*;
        match (message, &mut self.inside) {
            (Subscribe { job }, _) => self.remote.on_subscribe(cx, from, job),
            (Locate { job }, _) => self.registry.on_locate(cx, from, job),
            (State { job, state }, _) => self.remote.learn(cx, job, state),
            (Gone { job }, _) => self.remote.on_gone(cx, job),
            (Unsubscribe {}, _) => self.remote.on_unsubscribe(from.job),

            (ReserveName { ticket, port }, _) => {
                self.registry.on_reserve(cx, names, from, ticket, port)
            }
            (NameReserved { ticket, name }, _) => self.children.on_name_reserved(cx, ticket, name),
            (ChildLaunched { state }, _) => self.registry.on_launched(cx, state),
            (ChildStarted { map }, _) => self.children.on_started(cx, map),
            (ChildEnded { name }, _) => self.registry.on_ended(cx, names, name),

            (FindCores { name, programs }, _) => self.slots.on_find(cx, from, name, programs),
            (CoresReserved { map }, _) => self.children.on_cores_reserved(cx, map),
            (NoCores { name, cause, hope }, _) => self.children.on_no_cores(cx, name, cause, hope),
            (ReturnCores { name, ranks }, _) => self.slots.on_return(cx, name, ranks),
            (StartInside { job }, None) => {
                let below = cx.neighbours(&job.map.nodes.intersection(&cx.job.nodes)).children;
                cx.send_to_all(below, StartInside { job: job.clone() });
                cx.notices.push_back(Notice::Start(job));
            }
            (InsideEnded { name, failure }, Some(_)) if name == cx.job.name => {
                (cx.over, cx.failure) = (true, failure);
                cx.note(Change::Released);
            }
            (InsideEnded { name, failure }, _) => {
                self.on_child(cx, health, name, ChildEvent::Ended(failure))
            }

            (AskStarted { ask }, Some(inside)) => inside.on_ask(cx, from, ask),
            (Started { partial }, Some(inside)) => inside.on_partial(cx, from, partial),
            (Kill { failure, abandoned }, Some(inside)) => {
                inside.on_kill(cx, failure, abandoned);
                self.children.cancel_all(cx);
                self.release_if_abandoned(cx, health);
            }
            (NodeLost { broker }, Some(_)) => health.on_node_lost(cx, broker),
            (
                StartInside { .. }
                | AskStarted { .. }
                | Started { .. }
                | Kill { .. }
                | NodeLost { .. },
                _,
            ) => {}
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        self.remote.time_out(cx, ticket);
        self.children.time_out(cx, ticket);
    }

    pub fn on_timers(&mut self, cx: &mut Context, health: &Health) {
        self.remote.on_timers(cx, &health.ranks, &self.children);
        self.children.on_timers(cx);
        if let Some(inside) = &mut self.inside {
            inside.on_timers(cx);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        let inside = self.inside.as_ref().and_then(Inside::deadline);
        earliest([self.remote.deadline(), self.children.deadline(), inside])
    }

    pub fn is_idle(&self) -> bool {
        self.remote.is_idle()
            && self.children.is_empty()
            && self.registry.is_empty()
            && self.slots.is_idle()
    }
}

//! `PMIx_Spawn` (`MPI_Comm_spawn`), and what a node knows of the remote jobs that its ranks name in
//! `PMIx_Connect`, `PMIx_Get` and other calls.
//!
//! A spawn:
//!
//! 1. The spawning node sends `ReserveName` to its home, and has its host start the job once
//!    `NameReserved` comes.
//! 2. The child's leader sends `ChildLaunched` to the home, which sends `ChildStarted` to the spawning
//!    node. That answers the rank.
//! 3. When the host says that the child has ended, the spawning node sends `ChildEnded` to the home.
//!
//! A request that names an unknown job is held. Its node sends `Subscribe` to its leader, which sends
//! `Subscribe` or `Locate` to the job's home. `State` comes back the same way, then and at each change.

mod child_registry;
mod messages;
mod remote_jobs;
mod spawn;

use std::sync::Arc;

use super::engine::context::Context;
use super::engine::io::{Effect, Ticket, Time};
use super::health::LocalRanks;
use super::publish::Home;
use crate::job::spawn::{ChildEvent, Spawn};
use crate::job::{Address, Collective, Failure, JobId, JobMap, Namespace, Request};
use child_registry::ChildRegistry;
pub use messages::JobsMessage;
use remote_jobs::RemoteJobs;
use spawn::Children;

pub struct Jobs {
    /// For a spawned job, the node that started it.
    spawner: Option<Address>,
    remote: RemoteJobs,
    children: Children,
    /// In use only on a node that is a home.
    registry: ChildRegistry,
}

impl Jobs {
    pub fn new(spawner: Option<Address>) -> Self {
        Self {
            spawner,
            remote: RemoteJobs::default(),
            children: Children::default(),
            registry: ChildRegistry::default(),
        }
    }

    /// The jobs that local ranks have spawned and that have not ended.
    pub fn children(&self) -> impl Iterator<Item = Namespace> + '_ {
        self.children.names()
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

    pub fn entering(&mut self, cx: &Context, ticket: Ticket, what: &Collective) {
        self.remote.entering(cx, ticket, what);
    }

    pub fn answered(&mut self, ticket: Ticket, succeeded: bool) {
        self.remote.answered(ticket, succeeded);
    }

    pub fn tell_subscribers(&self, cx: &mut Context) {
        self.remote.pass_on(cx, cx.job.name, Some(cx.own_state()));
    }

    pub fn spawn(
        &mut self,
        cx: &mut Context,
        ranks: &mut LocalRanks,
        ticket: Ticket,
        spawn: Spawn,
    ) {
        self.children.spawn(cx, ticket, spawn);
        ranks.set_has_children(cx, true);
    }

    pub fn on_launched(&self, cx: &mut Context) {
        if let Some(spawner) = self.spawner
            && cx.is_leader()
        {
            cx.emit(Effect::Watch(spawner.job));
            cx.send(cx.home(), JobsMessage::ChildLaunched { state: cx.own_state(), spawner });
        }
    }

    pub fn on_child(
        &mut self,
        cx: &mut Context,
        ranks: &mut LocalRanks,
        name: Namespace,
        event: ChildEvent,
    ) {
        let ChildEvent::Ended(failure) = event else { return self.children.on_placed(name) };
        // As under mpirun, a child that has connected counts as part of this job.
        if let Some(status) = self.children.on_ended(cx, name, failure)
            && self.remote.has_connected_to(name)
            && !cx.job.fault_tolerant
        {
            ranks.child_failed(Failure { status, note: format!("the spawned job {name} failed") });
        }
        self.remote.forget_soon(cx, name);
        ranks.set_has_children(cx, !self.children.is_empty());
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
            return cx.emit(Effect::Fail { status: 1, note });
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
        ranks: &mut LocalRanks,
        names: &mut Home,
        from: Address,
        message: JobsMessage,
    ) {
        match message {
            JobsMessage::Subscribe { job } => self.remote.on_subscribe(cx, from, job),
            JobsMessage::Locate { job } => self.registry.on_locate(cx, from, job),
            JobsMessage::State { job, state } => self.remote.learn(cx, job, state),
            JobsMessage::ReserveName { ticket, port } => {
                self.registry.on_reserve(cx, names, from, ticket, port)
            }
            JobsMessage::NameReserved { ticket, name } => {
                self.children.on_name_reserved(cx, ticket, name);
                ranks.set_has_children(cx, !self.children.is_empty());
            }
            JobsMessage::ChildLaunched { state, spawner } => {
                self.registry.on_launched(cx, state, spawner)
            }
            JobsMessage::ChildStarted { name, size } => self.children.on_started(cx, name, size),
            JobsMessage::ChildEnded { name } => self.registry.on_ended(cx, names, name),
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ranks: &mut LocalRanks, ticket: Ticket) {
        self.remote.time_out(cx, ticket);
        self.children.time_out(cx, ticket);
        ranks.set_has_children(cx, !self.children.is_empty());
    }

    pub fn on_timers(&mut self, cx: &mut Context, ranks: &LocalRanks) {
        self.remote.on_timers(cx, ranks, &self.children);
    }

    pub fn deadline(&self) -> Option<Time> {
        self.remote.deadline()
    }

    pub fn is_idle(&self) -> bool {
        self.remote.is_idle() && self.children.is_empty() && self.registry.is_empty()
    }
}

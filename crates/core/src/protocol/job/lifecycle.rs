//! A job's start and end, which the home and the spawning node must hear of if the job was spawned.
//!
//! The host does much of this for a job that it runs. For a child on the allocation's cores, the nodes do
//! it themselves:
//!
//! 1. Its leader finds out with `AskStarted` that all nodes have started their ranks.
//! 2. If the job fails, the node that finds that out sends `Kill` to all.
//! 3. When all ranks have ended, the leader sends `Ended` to all nodes and to the spawning one.

use std::time::Duration;

use super::children::Children;
use super::health::{Health, LocalRanks};
use super::remote_jobs::RemoteJobs;
use crate::input::Time;
use crate::job::{BrokerRank, Endpoint, Failure, JobId, Runner};
use crate::notation::hostlist;
use crate::protocol::engine::deadlines::earliest;
use crate::protocol::engine::{Change, Context, Effect, Gather, Notice, Patience};
use crate::protocol::messages::{
    AllocationMessage, ChildrenMessage, LifecycleMessage, StartReport,
};

/// How long ranks get between SIGTERM and SIGKILL.
const KILL_DELAY: Duration = Duration::from_secs(2);

/// How long a node gets to start its ranks.
const START_LIMIT: Patience = Patience::within(Duration::from_secs(60));

#[derive(Default)]
pub struct Lifecycle {
    starts: Gather<StartReport>,
    has_failed_here: bool,
    /// Why the ranks are being killed.
    cause: Option<Failure>,
    kill_at: Option<Time>,
    /// Whether no `Ended` can be relied on, so that this node drops the job once its own ranks have
    /// ended.
    abandoned: bool,
}

impl Lifecycle {
    pub fn on_launched(&mut self, cx: &mut Context) {
        let Some(origin) = cx.spec.origin.clone().filter(|_| cx.is_leader()) else { return };
        match cx.spec.runner {
            // A node reads no message for a job before it has started the job's ranks, so any answer
            // shows that it has.
            Runner::Node => {
                self.starts.begin(cx, 0, cx.job.key(), cx.job.nodes.clone(), (), START_LIMIT)
            }
            Runner::Host => {
                cx.watch(origin.spawner.job);
                cx.send(cx.home(), AllocationMessage::ChildLaunched { state: cx.own_state() });
            }
        }
    }

    pub fn on_job_ended(cx: &mut Context, id: JobId) {
        if cx.spec.origin.as_ref().is_some_and(|origin| origin.spawner.job == id) {
            cx.fail(Failure::new("the job that spawned this one has ended"));
        }
    }

    pub fn end_job(&mut self, cx: &mut Context, failure: Failure) {
        self.has_failed_here = true;
        match cx.spec.runner {
            Runner::Host => cx.emit(Effect::Fail(failure)),
            Runner::Node => cx.announce(LifecycleMessage::Kill { failure, abandoned: false }),
        }
    }

    /// At the leader, once all ranks and the jobs that they spawned have ended.
    pub fn on_all_ended(&self, cx: &mut Context, health: &Health, remote: &RemoteJobs) {
        if cx.spec.runner == Runner::Host {
            return cx.notify(Notice::AllEnded);
        }
        remote.unsubscribe(cx);
        let failure =
            cx.failure.clone().filter(|_| self.has_failed_here || health.has_failed_rank());
        let failure = self.cause.clone().or(failure);
        tell_spawner(cx, failure.clone());
        cx.announce(LifecycleMessage::Ended { failure });
    }

    pub fn on_message(
        &mut self,
        cx: &mut Context,
        health: &mut Health,
        children: &mut Children,
        from: Endpoint,
        message: LifecycleMessage,
    ) {
        match message {
            _ if cx.spec.runner == Runner::Host => {}
            LifecycleMessage::AskStarted { ask } => {
                self.starts.on_ask(cx, from, ask, (), StartReport { failed: self.has_failed_here })
            }
            LifecycleMessage::Started { partial } => {
                self.starts.on_partial(cx, from, partial);
                self.report_start(cx);
            }
            LifecycleMessage::Kill { failure, abandoned } => {
                self.abandoned |= abandoned;
                if self.cause.is_none() {
                    (self.cause, self.kill_at) =
                        (Some(failure.clone()), Some(cx.after(KILL_DELAY)));
                    (cx.failure, cx.termination) =
                        (Some(failure.clone()), Some((failure, Time::MAX)));
                    health.ranks.signal(cx, |_| true, libc::SIGTERM);
                    cx.note(Change::OwnState);
                }
                children.cancel_all(cx);
                self.leave_if_abandoned(cx, &health.ranks);
            }
            LifecycleMessage::NodeLost { broker } => health.on_node_lost(cx, broker),
            LifecycleMessage::Ended { failure } => {
                cx.failure = failure;
                cx.notify(Notice::Left);
            }
        }
    }

    fn report_start(&mut self, cx: &mut Context) {
        let Some(gathered) = self.starts.next_result() else { return };
        if !gathered.silent.is_empty() {
            let hosts = gathered.silent.iter().map(|broker| cx.job.host_at(BrokerRank(broker)));
            let failure =
                Failure::new(format!("no answer comes from {}", hostlist::compress(hosts)));
            // Tell the spawner now: the job's regular end would wait for the silent nodes too.
            tell_spawner(cx, Some(failure.clone()));
            cx.tree_broken = true;
            cx.announce(LifecycleMessage::Kill { failure, abandoned: true });
        } else if !gathered.answer.failed {
            cx.send(cx.home(), AllocationMessage::ChildLaunched { state: cx.own_state() });
        }
    }

    pub fn leave_if_abandoned(&self, cx: &mut Context, ranks: &LocalRanks) {
        if self.abandoned && !ranks.any_running() {
            cx.notify(Notice::Left);
        }
    }

    pub fn on_timers(&mut self, cx: &mut Context, ranks: &LocalRanks) {
        if self.kill_at.take_if(|time| *time <= cx.now).is_some() {
            ranks.signal(cx, |_| true, libc::SIGKILL);
        }
        self.starts.on_timers(cx);
        self.report_start(cx);
    }

    pub fn deadline(&self) -> Option<Time> {
        earliest([self.kill_at, self.starts.deadline()])
    }
}

fn tell_spawner(cx: &mut Context, failure: Option<Failure>) {
    if let Some(origin) = &cx.spec.origin {
        let spawner = origin.spawning_endpoint();
        cx.send(spawner, ChildrenMessage::Ended { name: cx.job.name, failure });
    }
}

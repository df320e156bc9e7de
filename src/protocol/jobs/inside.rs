//! What a host does for its own job, and a job spawned inside must do for itself: finding out that
//! all ranks have started, killing them when it fails, and reporting its end.

use std::time::Duration;

use super::messages::{JobsMessage, StartReport};
use crate::job::{BrokerRank, Endpoint, Failure, IdSet, hostlist};
use crate::protocol::engine::context::{Change, Context};
use crate::protocol::engine::deadlines::earliest;
use crate::protocol::engine::gather::{Ask, Gather, Partial};
use crate::protocol::engine::io::{Effect, Time};

/// How long ranks get between SIGTERM and SIGKILL.
const KILL_DELAY: Duration = Duration::from_secs(2);

/// How long a node gets to start its ranks.
const START_LIMIT: Duration = Duration::from_secs(60);

pub struct Inside {
    spawner: Endpoint,
    /// The leader of the host's job, which keeps the cores.
    pub keeper: Endpoint,
    starts: Gather<StartReport>,
    pub start_failed: bool,
    /// Why the ranks are being killed.
    pub cause: Option<Failure>,
    kill_at: Option<Time>,
    /// Whether there is no leader to say when the job is over.
    pub abandoned: bool,
}

impl Inside {
    pub fn new(spawner: Endpoint, keeper: Endpoint) -> Self {
        Self {
            spawner,
            keeper,
            starts: Gather::default(),
            start_failed: false,
            cause: None,
            kill_at: None,
            abandoned: false,
        }
    }

    /// A node reads no message for the job before it has started its ranks, so an answer says so.
    pub fn on_launched(&mut self, cx: &mut Context) {
        if cx.is_leader() {
            self.starts.begin(cx, 0, cx.job.key(), cx.job.nodes.clone(), START_LIMIT);
        }
    }

    pub fn on_ask(&mut self, cx: &mut Context, from: Endpoint, ask: Ask) {
        self.starts.on_ask(cx, from, ask, StartReport { failed: self.start_failed });
    }

    pub fn on_partial(&mut self, cx: &mut Context, from: Endpoint, partial: Partial<StartReport>) {
        self.starts.on_partial(cx, from, partial);
        self.report_start(cx);
    }

    fn report_start(&mut self, cx: &mut Context) {
        let Some(gathered) = self.starts.next_result() else { return };
        if !gathered.silent.is_empty() {
            let hosts = gathered.silent.iter().map(|broker| cx.job.host_at(BrokerRank(broker)));
            let note = format!("no answer comes from {}", hostlist::compress(hosts));
            // A spawn that waited for the job's end would wait for those nodes too.
            let failure = Failure { status: 1, note };
            cx.send(
                self.spawner,
                JobsMessage::InsideEnded { name: cx.job.name, failure: Some(failure.clone()) },
            );
            cx.tree_broken = true;
            cx.announce(JobsMessage::Kill { failure, abandoned: true });
        } else if !gathered.answer.failed {
            cx.send(cx.home(), JobsMessage::ChildLaunched { state: cx.own_state() });
        }
    }

    pub fn on_ranks_ended(&self, cx: &mut Context, ranks: IdSet) {
        cx.send(self.keeper, JobsMessage::ReturnCores { name: cx.job.name, ranks: Some(ranks) });
    }

    pub fn on_kill(&mut self, cx: &mut Context, failure: Failure, abandoned: bool) {
        self.abandoned |= abandoned;
        if self.cause.is_none() {
            cx.failure = Some(failure.clone());
            (self.cause, self.kill_at) = (Some(failure), Some(cx.after(KILL_DELAY)));
            cx.emit(Effect::Signal(libc::SIGTERM));
            cx.note(Change::OwnState);
        }
    }

    /// At the leader, once all ranks and the jobs that they spawned have ended.
    pub fn report_end(&self, cx: &mut Context, has_failed_rank: bool) {
        let failure = if has_failed_rank { cx.failure.clone() } else { None };
        let failure = self.cause.clone().or(failure);
        let ended = JobsMessage::InsideEnded { name: cx.job.name, failure };
        cx.announce(ended.clone());
        cx.send(self.spawner, ended);
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        if self.kill_at.take_if(|time| *time <= cx.now).is_some() {
            cx.emit(Effect::Signal(libc::SIGKILL));
        }
        self.starts.on_timers(cx);
        self.report_start(cx);
    }

    pub fn deadline(&self) -> Option<Time> {
        earliest([self.kill_at, self.starts.deadline()])
    }
}

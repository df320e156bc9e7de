//! `PMIx_Init`, `PMIx_Finalize` and `PMIx_Abort` (`MPI_Init`, `MPI_Finalize`, `MPI_Abort`): how ranks
//! end, who waits for whom, and the leader's verdict on the job.
//!
//! - A healthy job ends with `Progress` going up the tree, merged on the way.
//! - A wait of over 200 ms sends `WaitsChanged` up the tree, once. The leader gathers the waits with
//!   `AskWaits` only when a rank has left, or when a stall warning may be due.
//! - A failure goes straight to the leader, as `RanksFailed` or `Abort`. The leader asks the nodes with
//!   `MembersGone` or `WhoIsConnected` whether the job can do without the rank, and ends the job on the
//!   first `RankNeeded`. A fault-tolerant job gets `RanksDead` instead.
//! - A job that may never use PMIx does none of that until it does; see `standby`.
//! - Nodes that have no plugin are found as `presence` says.

mod departures;
mod exits;
mod leader;
mod local_ranks;
mod local_waits;
mod messages;
mod presence;
mod stall_warning;
mod standby;
mod sweep;
mod uplink;
mod wait_table;

use std::time::Duration;

use super::collective::Collectives;
use crate::exchange::Wait;
use crate::input::Time;
use crate::inspection::LocalRank;
use crate::job::{BrokerRank, Ending, Endpoint, Failure, Namespace, Proc};
use crate::notation::IdSet;
use crate::protocol::engine::deadlines::earliest;
use crate::protocol::engine::{Change, Context, Effect, Gather};
use crate::requests::Notification;
use leader::Leader;
pub use local_ranks::{ABORT_LIMIT, LocalRanks};
use local_waits::LocalWaits;
pub use messages::HealthMessage;
use messages::NodeReports;
#[cfg(test)]
pub use messages::samples;
use presence::Presence;
use sweep::Sweep;
use uplink::Uplink;

/// How long ranks' deaths are blamed on a terminating signal. Flux kills the ranks 5 s after that signal.
pub const TERMINATION_GRACE: Duration = Duration::from_secs(7);

pub struct Health {
    pub ranks: LocalRanks,
    pub presence: Presence,
    pub sweep: Sweep,
    waits: LocalWaits,
    uplink: Uplink,
    gather: Gather<NodeReports>,
    /// Only the job's first node has one.
    leader: Option<Leader>,
}

impl Health {
    pub fn new(cx: &Context) -> Self {
        Self {
            ranks: LocalRanks::new(cx),
            presence: Presence::default(),
            sweep: Sweep::default(),
            waits: LocalWaits::default(),
            uplink: Uplink::new(cx),
            gather: Gather::default(),
            leader: cx.is_leader().then(|| Leader::new(cx)),
        }
    }

    /// Fails the job, as a rank has connected and the server cannot start. The connection shows that the
    /// job uses PMIx, so the plugin may end it.
    pub fn on_cannot_serve(&mut self, cx: &mut Context, failure: Failure) {
        self.uplink.standby.engage(cx);
        cx.emit(Effect::Fail(failure));
    }

    /// The host is about to end this node's ranks with a signal. The leader is told now, so that it does
    /// not blame them for dying.
    pub fn on_terminating_signal(cx: &mut Context, signal: i32) {
        let ending = Ending::Signal(signal as u8);
        let cause = Failure { status: ending.status(), note: format!("the job {ending}") };
        note_termination(cx, cause.clone());
        if cx.activation.is_on() {
            cx.tell_leader(HealthMessage::Terminating { cause });
        }
    }

    /// Ends the job, unless it is ending over an earlier cause.
    pub fn fail_job(cx: &mut Context, failure: Failure) {
        cx.tell_leader(HealthMessage::Fail { failure });
    }

    /// Fails the job, as two of its nodes have loaded major versions of libpmix that cannot read each
    /// other's data.
    pub fn fail_on_series_conflict(cx: &mut Context, other: Endpoint, series: u8) {
        let (there, here) = (cx.job.host_at(other.broker()), cx.job.host_at(cx.me.broker()));
        let note = format!(
            "{there} loaded OpenPMIx {series} but {here} loaded OpenPMIx {}; give all nodes the same \
             with -o pmix.library",
            cx.series
        );
        cx.fail(Failure::new(note));
    }

    /// At the leader: whether the process of any rank has failed.
    pub fn has_failed_rank(&self) -> bool {
        self.leader.as_ref().is_some_and(Leader::has_failed_rank)
    }

    /// At the leader: whether any rank runs on a node that has no plugin.
    pub fn has_unserved_ranks(&self) -> bool {
        self.leader.as_ref().is_some_and(Leader::has_unserved_ranks)
    }

    pub fn local_ranks(&self, cx: &Context, now: Time) -> Vec<LocalRank> {
        let mut ranks = self.ranks.states(cx);
        ranks.iter_mut().for_each(|rank| self.waits.describe(cx, now, rank));
        ranks
    }

    pub fn on_local_job_ended(&mut self, cx: &Context, job: Namespace) {
        self.waits.on_local_job_ended(cx, job);
    }

    pub fn on_serving(&mut self, cx: &mut Context) {
        self.uplink.standby.on_serving(cx);
    }

    pub fn watch_waits(&mut self, cx: &Context) {
        self.waits.keep_polling(cx);
    }

    pub fn on_waits(&mut self, cx: &mut Context, collectives: &Collectives, waits: Vec<Wait>) {
        self.waits.on_waits(cx, collectives, &self.ranks, &mut self.uplink, waits);
    }

    pub fn on_node_lost(&mut self, cx: &mut Context, broker: BrokerRank) {
        if let Some(leader) = &mut self.leader {
            leader.on_node_lost(cx, &mut self.gather, broker);
        }
    }

    pub fn on_message(
        &mut self,
        cx: &mut Context,
        collectives: &mut Collectives,
        from: Endpoint,
        message: HealthMessage,
    ) {
        use HealthMessage::*;
        if from.job != cx.me.job {
            return;
        }
        match (message, &mut self.leader) {
            (Progress { progress, .. }, Some(leader)) => leader.on_progress(cx, progress),
            (Progress { progress, last }, None) => {
                self.uplink.on_progress(cx, from, &progress, last)
            }
            (WaitsChanged {}, Some(leader)) => leader.on_waits_changed(cx),
            (WaitsChanged {}, None) => self.uplink.announce_waits(cx),
            (AskWaits { ask }, _) => {
                if self.ranks.has_unreported() {
                    self.ranks.report(cx, &mut self.uplink);
                }
                let own = NodeReports {
                    waits: self.waits.on_gather(cx),
                    progress: self.uplink.on_gather(cx, from),
                };
                self.gather.on_ask(cx, from, ask, (), own);
            }
            (Waits { partial }, _) => {
                self.gather.on_partial(cx, from, partial);
                self.take_gathered(cx);
            }

            (RanksFailed { exits, first }, Some(leader)) => {
                leader.on_ranks_failed(cx, &exits, first)
            }
            (Woke {}, Some(leader)) if self.uplink.standby.engage(cx) => leader.on_engaged(cx),
            (Woke {}, _) => {}
            (Left { progress }, Some(leader)) => {
                leader.on_node_left(cx, &mut self.gather, from.broker(), progress)
            }
            (NodeAbsent { broker }, Some(leader)) => {
                leader.on_node_absent(cx, &mut self.gather, broker)
            }
            (Arguments { rank, digest }, _) => self.sweep.compare(cx, rank, digest),
            (ArgumentsDiffer { ranks }, _) => self.sweep.tell_user(cx, ranks),
            (LeaderAbsent {}, _) => self.presence.on_leader_absent(cx, &self.ranks),
            (Engage { tree_broken }, _) => self.uplink.standby.on_engage(cx, tree_broken),
            (Terminating { cause }, _) => note_termination(cx, cause),
            (Reconnected { rank }, Some(leader)) => leader.on_reconnected(rank),
            (Abort { rank, status }, Some(leader)) => leader.on_abort(cx, rank, status),
            (RankNeeded { rank }, Some(leader)) => leader.on_rank_needed(cx, rank),
            (Fail { failure }, Some(leader)) => leader.on_failure(cx, failure),
            (
                RanksFailed { .. }
                | Reconnected { .. }
                | Abort { .. }
                | RankNeeded { .. }
                | Left { .. }
                | NodeAbsent { .. }
                | Fail { .. },
                None,
            ) => {}

            (MembersGone { members }, _) => {
                for (key, gone) in members {
                    self.waits.on_member_gone(cx, collectives, key, gone);
                }
            }
            (WhoIsConnected { gone }, _) if self.ranks.in_use() => {
                cx.tell_leader(RankNeeded { rank: gone })
            }
            (WhoIsConnected { .. }, _) => {}
            (RanksDead { ranks, ending }, _) => on_ranks_dead(cx, &ranks, ending),
            (LetAbort { culprit }, _) => self.ranks.let_abort(cx, culprit),
        }
    }

    fn take_gathered(&mut self, cx: &mut Context) {
        while let (Some(gathered), Some(leader)) = (self.gather.next_result(), &mut self.leader) {
            leader.on_gathered(cx, gathered);
        }
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        self.ranks.on_timers(cx, &mut self.uplink);
        self.waits.on_timers(cx);
        self.uplink.standby.on_timers(cx);
        self.uplink.on_timers(cx);
        self.gather.on_timers(cx);
        if let Some(leader) = &mut self.leader {
            leader.on_timers(cx, &mut self.gather);
        }
        self.take_gathered(cx);
    }

    pub fn deadline(&self) -> Option<Time> {
        earliest([
            self.ranks.deadline(),
            self.waits.deadline(),
            self.uplink.standby.deadline(),
            self.uplink.deadline(),
            self.gather.deadline(),
            self.leader.as_ref().and_then(|leader| leader.timers.next()),
        ])
    }

    pub fn is_idle(&self) -> bool {
        self.waits.is_idle() && self.gather.is_idle()
    }
}

fn note_termination(cx: &mut Context, cause: Failure) {
    if cx.termination().is_none() {
        cx.termination = Some((cause, cx.after(TERMINATION_GRACE)));
    }
}

fn on_ranks_dead(cx: &mut Context, ranks: &IdSet, ending: Option<Ending>) {
    let newly_dead = ranks.intersection(&cx.job.all_ranks()).without(&cx.dead);
    for rank in newly_dead.iter() {
        let (to, dead) = (cx.job.name, Proc { job: cx.job.name, rank });
        cx.emit(Effect::Notify(Notification::Death { to, dead, ending }));
    }
    cx.dead.insert_all(&newly_dead);
    if let Some(ending) = ending {
        cx.endings.entry(ending).or_default().insert_all(&newly_dead);
    }
    cx.note(Change::OwnState);
    cx.note(Change::Membership);
}

//! `PMIx_Init`, `PMIx_Finalize` and `PMIx_Abort` (`MPI_Init`, `MPI_Finalize`, `MPI_Abort`): how ranks
//! end, who waits for whom, and the leader's verdict on the job.
//!
//! - A healthy job ends with `Progress` going up the tree, merged on the way, and `Release` coming
//!   down.
//! - A wait of over 200 ms sends `WaitsChanged` up the tree, once. The leader gathers the waits with
//!   `AskWaits` only when a rank has left, or when a stall warning may be due.
//! - A failure goes straight to the leader, as `RanksFailed` or `Abort`. That asks the nodes with
//!   `MembersGone` or `WhoIsConnected` whether the job can do without the rank, and ends the job on
//!   the first `RankNeeded`. A fault-tolerant job gets `RanksDead` instead.

mod exits;
mod leader;
mod local_ranks;
mod local_waits;
mod messages;
mod stall_warning;
mod uplink;
mod wait_table;

use std::time::Duration;

use super::collective::Collectives;
use super::engine::context::{Change, Context};
use super::engine::deadlines::earliest;
use super::engine::gather::Gather;
use super::engine::io::{Effect, Time};
use super::engine::wire;
use crate::job::command::LocalRank;
use crate::job::{BrokerRank, Ending, Endpoint, Failure, IdSet, Namespace, Proc, Wait};
use leader::Leader;
pub use leader::{ABORT_HOLD, timed_out};
pub use local_ranks::LocalRanks;
use local_waits::LocalWaits;
pub use messages::HealthMessage;
use messages::NodeReports;
#[cfg(test)]
pub use messages::samples;
use uplink::Uplink;

pub struct Health {
    pub ranks: LocalRanks,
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
            waits: LocalWaits::default(),
            uplink: Uplink::new(cx),
            gather: Gather::default(),
            leader: cx.is_leader().then(|| Leader::new(cx)),
        }
    }

    pub fn set_exit_timeout(&mut self, timeout: Duration) {
        if let Some(leader) = &mut self.leader {
            leader.exit_timeout = Some(timeout);
        }
    }

    pub fn follow_mpirun(&mut self, time_limit: Option<Duration>) {
        if let Some(leader) = &mut self.leader {
            leader.is_strict = true;
            if let Some(limit) = time_limit {
                leader.timers.set(leader::Timer::TimeLimit(limit), limit);
            }
        }
    }

    pub fn release_nodes_at(&mut self, time: Time) {
        if let Some(leader) = &mut self.leader {
            leader.timers.set(leader::Timer::Release, time);
        }
    }

    /// Ends the job, unless it is ending over an earlier cause.
    pub fn fail_job(cx: &mut Context, failure: Failure) {
        cx.tell_leader(HealthMessage::Fail { failure });
    }

    /// Two series of libpmix cannot read each other's data.
    pub fn fail_over_series(cx: &mut Context, other: Endpoint, series: u8) {
        let (there, here) = (cx.job.host_at(other.broker()), cx.job.host_at(cx.me.broker()));
        let note = format!(
            "{there} loaded OpenPMIx {series} but {here} loaded OpenPMIx {}; give all nodes the same \
             with -o pmix.library",
            cx.series
        );
        cx.fail(Failure { status: 1, note });
    }

    /// The leader may be the node that cannot read us, so this one ends the job itself.
    pub fn fail_over_version(cx: &mut Context, other: BrokerRank, version: u8) {
        let (there, here) = (cx.job.host_at(other), cx.job.host_at(cx.me.broker()));
        let note = format!(
            "{there} and {here} run different versions of flux-pmix (message formats {version} and \
             {}); install one version on all nodes",
            wire::VERSION
        );
        cx.fail(Failure { status: 1, note });
    }

    /// At the leader: whether the process of any rank has failed.
    pub fn has_failed_rank(&self) -> bool {
        self.leader.as_ref().is_some_and(Leader::has_failed_rank)
    }

    pub fn local_ranks(&self, cx: &Context, now: Time) -> Vec<LocalRank> {
        let mut ranks = self.ranks.states(cx);
        ranks.iter_mut().for_each(|rank| self.waits.describe(cx, now, rank));
        ranks
    }

    pub fn on_cohosted_job_ended(&mut self, cx: &Context, job: Namespace) {
        self.waits.on_cohosted_job_ended(cx, job);
    }

    pub fn watch_waits(&mut self, cx: &Context) {
        self.waits.keep_looking(cx);
    }

    pub fn on_inspected(&mut self, cx: &mut Context, collectives: &Collectives, waits: Vec<Wait>) {
        self.waits.on_inspected(cx, collectives, &self.ranks, &mut self.uplink, waits);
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
                let own = NodeReports {
                    waits: self.waits.on_gather(cx),
                    progress: self.uplink.on_gather(from),
                };
                self.gather.on_ask(cx, from, ask, own);
            }
            (Waits { partial }, _) => {
                self.gather.on_partial(cx, from, partial);
                self.take_gathered(cx);
            }

            (RanksFailed { exits }, Some(leader)) => leader.on_exits(cx, &exits),
            (Reconnected { rank }, Some(leader)) => leader.on_reconnected(rank),
            (Abort { rank, status }, Some(leader)) => leader.on_abort(cx, rank, status),
            (RankNeeded { rank }, Some(leader)) => leader.on_rank_needed(cx, rank),
            (Fail { failure }, Some(leader)) => leader.on_failure(cx, failure),
            (
                RanksFailed { .. }
                | Reconnected { .. }
                | Abort { .. }
                | RankNeeded { .. }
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
            (Release {}, _) => cx.note(Change::Released),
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
            self.uplink.deadline(),
            self.gather.deadline(),
            self.leader.as_ref().and_then(|leader| leader.timers.next()),
        ])
    }

    pub fn is_idle(&self) -> bool {
        self.waits.is_idle() && self.gather.is_idle()
    }
}

fn on_ranks_dead(cx: &mut Context, ranks: &IdSet, ending: Option<Ending>) {
    let newly_dead = ranks.intersection(&cx.job.all_ranks()).without(&cx.dead);
    for rank in newly_dead.iter() {
        cx.emit(Effect::Died(Proc { job: cx.job.name, rank }));
    }
    cx.dead.insert_all(&newly_dead);
    if let Some(ending) = ending {
        cx.endings.entry(ending).or_default().insert_all(&newly_dead);
    }
    cx.note(Change::OwnState);
    cx.note(Change::Membership);
}

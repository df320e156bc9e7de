//! `pmix.hold`: ranks wait in `PMIx_Init` (`MPI_Init`) until a user or a tool releases them.

use crate::inspection::{Finding, Findings, LocalRank, RankGroup, RankState};
use crate::job::Proc;
use crate::notation::IdSet;
use crate::protocol::engine::{Context, Effect, Notice};
use crate::requests::Notification;

#[derive(Default)]
pub struct Hold {
    held: IdSet,
    is_released: bool,
}

impl Hold {
    /// Holds a rank that has connected, or releases it at once if the hold is over. Each program of a
    /// rank's script waits anew, so one that connects after the release needs a release event of its own.
    /// libpmix keeps that event until the program asks for it. The connection is the trigger because the
    /// event `PMIX_READY_FOR_DEBUG` would not name the rank.
    pub fn on_connected(&mut self, cx: &mut Context, proc: Proc) {
        if self.is_released {
            cx.emit(Effect::Notify(Notification::DebuggerRelease(vec![proc])));
        } else if cx.spec.options.hold {
            if self.held.is_empty() && cx.is_leader() {
                cx.notify(Notice::Held(proc));
            }
            self.held.insert(proc.rank);
        }
    }

    pub fn describe(&self, rank: &mut LocalRank) {
        if self.held.contains(rank.proc.rank) && rank.state == RankState::Running {
            rank.state = RankState::Held;
        }
    }

    pub fn release(&mut self, cx: &Context, findings: &mut Findings) -> Option<Effect> {
        if !cx.spec.options.hold || std::mem::replace(&mut self.is_released, true) {
            return None;
        }
        let (job, ranks, brokers) = (cx.job.name, cx.spec.local_ranks(), IdSet::one(cx.me.node));
        findings.add(job, Finding::Released, RankGroup { ranks, brokers, ..RankGroup::default() });
        let held: Vec<_> =
            std::mem::take(&mut self.held).iter().map(|rank| Proc { job, rank }).collect();
        (!held.is_empty()).then_some(Effect::Notify(Notification::DebuggerRelease(held)))
    }
}

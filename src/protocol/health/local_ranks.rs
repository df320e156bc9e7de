//! How far each local rank has come, and what the leader needs to hear of that.

use std::collections::BTreeMap;
use std::time::Duration;

use super::exits::{Cause, Phase, RankExit, RankExits};
use super::messages::{HealthMessage, Progress};
use super::uplink::Uplink;
use crate::job::command::{LocalRank, RankGroup, RankState};
use crate::job::query::ProcInfo;
use crate::job::{App, Ending, Failure, IdSet, Kind, Level, Proc, Rank};
use crate::protocol::engine::context::Context;
use crate::protocol::engine::deadlines::Deadlines;
use crate::protocol::engine::io::Time;

/// Exits are reported together, so that a job that finishes costs one message for each node. The
/// delay also lets a rank's exit status follow the loss of its connection, which says less.
const REPORT_DELAY: Duration = Duration::from_millis(150);

/// How long libpmix gets to say which rank a collective has gone ahead without. It waits 1 s.
const LOST_MEMBER_PATIENCE: Duration = Duration::from_secs(3);

pub struct LocalRanks {
    states: BTreeMap<Rank, State>,
    running: IdSet,
    /// The ranks that have left since the last report.
    unreported: IdSet,
    /// Whether libpmix has let a collective go ahead without a rank.
    member_lost: bool,
    has_children: bool,
    child_failure: Option<Failure>,
    timers: Deadlines<Timer>,
}

#[derive(Default)]
struct State {
    /// A rank that is a script may run several PMIx programs.
    connections: u32,
    /// How the last connection ended.
    phase: Phase,
    aborted: bool,
    warned_of_second_process: bool,
    pid: i32,
    exit: Option<RankExit>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Report,
    MemberLost,
}

impl LocalRanks {
    pub fn new(cx: &Context) -> Self {
        let running = cx.job.ranks_at(cx.me.broker());
        Self {
            states: running.iter().map(|rank| (rank, State::default())).collect(),
            running,
            unreported: IdSet::default(),
            member_lost: false,
            has_children: false,
            child_failure: None,
            timers: Deadlines::default(),
        }
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.states.contains_key(&rank)
    }

    /// For a rank that has exited, or has dropped its connection.
    pub fn exit_of(&self, rank: Rank) -> Option<&RankExit> {
        self.states.get(&rank)?.exit.as_ref()
    }

    pub fn any_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn any_connected(&self) -> bool {
        self.states.values().any(|state| state.connections > 0)
    }

    /// Whether a rank here, or a job that one has spawned, may still wait for others.
    pub fn in_use(&self) -> bool {
        self.any_connected() || self.has_children
    }

    pub fn proc_table(&self, cx: &Context, apps: &[App]) -> Vec<ProcInfo> {
        let rows = self.states.iter().map(|(&rank, state)| ProcInfo {
            proc: Proc { job: cx.job.name, rank },
            host: cx.job.host_of(rank).to_owned(),
            program: App::of(apps, rank)
                .and_then(|(_, app)| app.argv.first().cloned())
                .unwrap_or_default(),
            pid: state.pid,
            connected: state.connections > 0,
            ending: state.exit.as_ref().and_then(RankExit::ending),
        });
        rows.collect()
    }

    /// Waits are not among these states.
    pub fn states(&self, cx: &Context) -> Vec<LocalRank> {
        let ranks = self.states.iter().map(|(&rank, state)| LocalRank {
            proc: Proc { job: cx.job.name, rank },
            pid: (self.running.contains(rank) && state.pid > 0).then_some(state.pid),
            state: match &state.exit {
                Some(exit) => RankState::Ended(exit.to_string()),
                None if state.connections > 0 => RankState::Running,
                None if state.phase == Phase::Finalized => RankState::Finalized,
                None => RankState::NotConnected,
            },
            group: RankGroup {
                ranks: IdSet::one(rank),
                brokers: IdSet::one(cx.me.node),
                ..RankGroup::default()
            },
        });
        ranks.collect()
    }

    pub fn forked(&mut self, rank: Rank, pid: i32) {
        if let Some(state) = self.states.get_mut(&rank) {
            state.pid = pid;
        }
    }

    pub fn connected(&mut self, cx: &mut Context, rank: Rank) {
        let (Some(state), true) = (self.states.get_mut(&rank), self.running.contains(rank)) else {
            return;
        };
        state.connections += 1;
        if state.connections > 1 && !std::mem::replace(&mut state.warned_of_second_process, true) {
            let text = format!(
                "a second process has connected as rank {rank} on {} while the first is still \
                 connected, which can hang the job; a program that a rank starts must not inherit \
                 its PMIX_* variables",
                cx.job.host_of(rank)
            );
            cx.log(Level::Warning, text);
        }
        if state.exit.take().is_some() {
            cx.tell_leader(HealthMessage::Reconnected { rank });
        }
    }

    pub fn finalized(&mut self, rank: Rank) {
        if let Some(state) = self.states.get_mut(&rank) {
            (state.connections, state.phase) =
                (state.connections.saturating_sub(1), Phase::Finalized);
        }
    }

    /// A connection has ended without finalizing, `during` a collective or not.
    pub fn dropped(&mut self, cx: &mut Context, rank: Rank, during: Option<Kind>) {
        let Some(state) = self.states.get_mut(&rank).filter(|state| state.connections > 0) else {
            return;
        };
        state.connections -= 1;
        if state.connections == 0 {
            state.phase = during.map_or(Phase::Unfinalized, Phase::InCollective);
            self.record_exit(cx, rank, Cause::Dropped);
        }
    }

    pub fn abort(&mut self, cx: &mut Context, rank: Rank, status: u8) {
        if let Some(state) = self.states.get_mut(&rank) {
            state.aborted = true;
        }
        cx.tell_leader(HealthMessage::Abort { rank, status });
    }

    pub fn exited(&mut self, cx: &mut Context, rank: Rank, ending: Ending) {
        let Some(state) = self.states.get_mut(&rank) else { return };
        self.running.remove(rank);
        if std::mem::take(&mut state.connections) > 0 {
            state.phase = Phase::Unfinalized;
        }
        if state.aborted || state.phase.is_unfinalized() || self.running.is_empty() {
            self.timers.set(Timer::Report, cx.now);
        }
        self.record_exit(cx, rank, Cause::Ended(ending));
    }

    fn record_exit(&mut self, cx: &mut Context, rank: Rank, cause: Cause) {
        let Some(state) = self.states.get_mut(&rank) else { return };
        state.exit = Some(RankExit { cause, phase: state.phase.clone() });
        self.unreported.insert(rank);
        self.timers.set_unless_sooner(Timer::Report, cx.after(REPORT_DELAY));
        if self.member_lost {
            self.report_lost_member(cx);
        }
    }

    /// The node has not ended while jobs that its ranks have spawned run on.
    pub fn set_has_children(&mut self, cx: &Context, has_children: bool) {
        if std::mem::replace(&mut self.has_children, has_children)
            && !has_children
            && self.running.is_empty()
        {
            self.timers.set(Timer::Report, cx.now);
        }
    }

    pub fn child_failed(&mut self, failure: Failure) {
        self.child_failure.get_or_insert(failure);
    }

    pub fn member_lost(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.member_lost, true) {
            self.timers.set(Timer::MemberLost, cx.after(LOST_MEMBER_PATIENCE));
            self.report_lost_member(cx);
        }
    }

    fn report_lost_member(&self, cx: &mut Context) {
        let is_lost =
            |&&rank: &&Rank| self.exit_of(rank).is_some_and(|exit| exit.phase.is_unfinalized());
        if let Some(&rank) = self.states.keys().find(is_lost) {
            self.report_needed(cx, rank);
        }
    }

    /// Tells the leader that someone waits in vain for a rank, and how that left if it was here.
    pub fn report_needed(&self, cx: &mut Context, rank: Rank) {
        if let Some(exit) = self.exit_of(rank) {
            let mut exits = RankExits::default();
            exits.record(exit.clone(), &IdSet::one(rank));
            cx.tell_leader(HealthMessage::RanksFailed { exits });
        }
        cx.tell_leader(HealthMessage::RankNeeded { rank });
    }

    /// Failures go straight to the leader, as a node on the way may be what has failed.
    fn report(&mut self, cx: &mut Context, uplink: &mut Uplink) {
        let (mut progress, mut failed) = (Progress::default(), RankExits::default());
        for rank in std::mem::take(&mut self.unreported).iter() {
            let Some(State { exit: Some(exit), aborted, .. }) = self.states.get(&rank) else {
                continue;
            };
            if *aborted || !exit.is_clean() {
                failed.record(exit.clone(), &IdSet::one(rank));
            }
            if exit.cause != Cause::Dropped {
                progress.exits.record(exit.clone(), &IdSet::one(rank));
            }
        }
        if !failed.is_empty() {
            cx.tell_leader(HealthMessage::RanksFailed { exits: failed });
        }
        if self.running.is_empty() {
            progress.without_ranks.insert(cx.me.node);
            if !self.has_children {
                progress.ended.insert(cx.me.node);
                progress.child_failure = self.child_failure.clone();
            }
        }
        uplink.report(cx, &progress);
    }

    pub fn on_timers(&mut self, cx: &mut Context, uplink: &mut Uplink) {
        while let Some(timer) = self.timers.pop_due(cx.now) {
            match timer {
                Timer::Report => self.report(cx, uplink),
                // The leader heeds this only if it has no better cause by now.
                Timer::MemberLost => {
                    let host = cx.job.host_at(cx.me.broker());
                    let note = format!(
                        "a rank on {host} closed its PMIx connection while a collective needed it"
                    );
                    cx.tell_leader(HealthMessage::Fail { failure: Failure { status: 1, note } });
                }
            }
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.next()
    }
}

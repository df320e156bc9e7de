//! How far each local rank has come, and what the leader needs to hear of that.

use std::collections::BTreeMap;
use std::time::Duration;

use super::exits::{Cause, Phase, RankExit, RankExits};
use super::messages::{HealthMessage, Progress};
use super::uplink::Uplink;
use crate::exchange::Kind;
use crate::input::{Ticket, Time};
use crate::inspection::{LocalRank, RankGroup, RankState};
use crate::job::{Ending, Failure, Level, Proc, Rank};
use crate::notation::IdSet;
use crate::protocol::engine::{Context, Deadlines, Effect};
use crate::requests::{ProcInfo, Reply};

/// Exits are reported together, so that a job that finishes costs one message for each node. The
/// delay also lets a rank's exit status follow the loss of its connection, which says less.
const REPORT_DELAY: Duration = Duration::from_millis(150);

/// How long libpmix gets to report which rank a collective has gone ahead without. libpmix delays that
/// report by 1 s.
const LOST_MEMBER_PATIENCE: Duration = Duration::from_secs(3);

/// How long a rank waits in `PMIx_Abort` if the leader does not let it go.
pub const ABORT_LIMIT: Duration = Duration::from_secs(3);

pub struct LocalRanks {
    states: BTreeMap<Rank, State>,
    running: IdSet,
    /// The ranks that have left since the last report, in that order.
    unreported: Vec<Rank>,
    /// The calls of `PMIx_Abort` that are held. `None` once the leader has let them go.
    aborting: Option<Vec<Ticket>>,
    /// Whether libpmix has let a collective go ahead without a rank.
    member_lost: bool,
    has_children: bool,
    child_failure: Option<Failure>,
    timers: Deadlines<Timer>,
}

#[derive(Default)]
struct State {
    /// The rank's open connections. A rank that is a script may run several PMIx programs.
    connections: u32,
    /// How the last connection ended.
    phase: Phase,
    aborted: bool,
    warned_of_second_process: bool,
    warned_of_refusal: bool,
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
            unreported: Vec::new(),
            aborting: Some(Vec::new()),
            member_lost: false,
            has_children: false,
            child_failure: None,
            timers: Deadlines::default(),
        }
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.states.contains_key(&rank)
    }

    /// How a rank has left, if it has exited or dropped its connection.
    pub fn exit_of(&self, rank: Rank) -> Option<&RankExit> {
        self.states.get(&rank)?.exit.as_ref()
    }

    pub fn has_unreported(&self) -> bool {
        !self.unreported.is_empty()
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

    pub fn proc_table(&self, cx: &Context) -> Vec<ProcInfo> {
        let rows = self.states.iter().map(|(&rank, state)| ProcInfo {
            proc: Proc { job: cx.job.name, rank },
            host: cx.job.host_of(rank).to_owned(),
            program: cx
                .spec
                .app_of(rank)
                .and_then(|(_, app)| app.argv.first().cloned())
                .unwrap_or_default(),
            pid: state.pid,
            connected: state.connections > 0,
            ending: state.exit.as_ref().and_then(RankExit::ending),
        });
        rows.collect()
    }

    /// The local ranks' states, for inspection. `LocalWaits::describe` adds what they wait for.
    pub fn states(&self, cx: &Context) -> Vec<LocalRank> {
        let ranks = self.states.iter().map(|(&rank, state)| LocalRank {
            proc: Proc { job: cx.job.name, rank },
            size: cx.job.size(),
            pid: (self.running.contains(rank) && state.pid > 0).then_some(state.pid),
            state: match &state.exit {
                Some(exit) => RankState::Ended(exit.to_string()),
                None if state.connections > 0 => RankState::Running,
                None if state.phase == Phase::Finalized => RankState::Finalized,
                None => RankState::NotConnected,
            },
            group: RankGroup::of(rank, cx.me.node),
        });
        ranks.collect()
    }

    /// Sends a signal to those of the `chosen` ranks that still run.
    pub fn signal(&self, cx: &mut Context, chosen: impl Fn(Rank) -> bool, signal: i32) {
        let states = self
            .running
            .iter()
            .filter(|&rank| chosen(rank))
            .filter_map(|rank| self.states.get(&rank));
        let pids = states.map(|state| state.pid).filter(|&pid| pid > 0).collect();
        cx.emit(Effect::Signal { pids, signal });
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

    /// Logs that a second process was refused, once for each rank: a process pool may start any number.
    pub fn second_process_refused(&mut self, cx: &mut Context, rank: Rank) {
        if self
            .states
            .get_mut(&rank)
            .is_some_and(|it| !std::mem::replace(&mut it.warned_of_refusal, true))
        {
            let or = if cx.spec.may_be_independent_tasks {
                ", or give -o pmi=off if the tasks are independent"
            } else {
                ""
            };
            let text = format!(
                "a second process has called MPI_Init as rank {rank} on {}, and fails, as the first is still \
                 connected; start it without the PMIX_* variables{or}",
                cx.job.host_of(rank)
            );
            cx.log(Level::Error, text);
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

    /// Reports a `PMIx_Abort`, and holds the rank in that call. Its exit could make other ranks fail, and
    /// the leader must first find out whether the abort itself was caused by another rank's failure.
    pub fn abort(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        rank: Rank,
        code: i32,
        message: &str,
    ) {
        let colon = if message.is_empty() { "" } else { ": " };
        let line = format!("rank {rank} called abort with code {code}{colon}{message}");
        cx.emit(Effect::Print(cx.spec.output_owner(rank), line));
        if let Some(state) = self.states.get_mut(&rank) {
            state.aborted = true;
        }
        // Only eight bits of a code survive, and a failure must not turn into success.
        let status = if code == 0 { 0 } else { (code as u8).max(1) };
        cx.tell_leader(HealthMessage::Abort { rank, status });
        match &mut self.aborting {
            Some(held) => held.push(ticket),
            None => cx.answer(ticket, Ok(Reply::Done)),
        }
    }

    pub fn let_abort(&mut self, cx: &mut Context, culprit: Option<Rank>) {
        if let Some(rank) = culprit.filter(|rank| self.states.contains_key(rank)) {
            cx.emit(Effect::PrintAbortPlace(Proc { job: cx.job.name, rank }));
        }
        for ticket in self.aborting.take().unwrap_or_default() {
            cx.answer(ticket, Ok(Reply::Done));
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        if self.aborting.as_ref().is_some_and(|held| held.contains(&ticket)) {
            self.let_abort(cx, None);
        }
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
        self.unreported.push(rank);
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

    /// Tells the leader that some rank waits for `rank`, which is gone, and how `rank` left if it was
    /// local.
    pub fn report_needed(&self, cx: &mut Context, rank: Rank) {
        if let Some(exit) = self.exit_of(rank) {
            let mut exits = RankExits::default();
            exits.record(exit.clone(), &IdSet::one(rank));
            cx.tell_leader(HealthMessage::RanksFailed { exits, first: rank });
        }
        cx.tell_leader(HealthMessage::RankNeeded { rank });
    }

    /// Reports the exits since the last report. Failures also go straight to the leader, as a node on the
    /// way up the tree may be what has failed.
    pub fn report(&mut self, cx: &mut Context, uplink: &mut Uplink) {
        let (mut progress, mut failed) = (Progress::default(), RankExits::default());
        let mut first = None;
        for rank in std::mem::take(&mut self.unreported) {
            let Some(State { exit: Some(exit), aborted, .. }) = self.states.get(&rank) else {
                continue;
            };
            if *aborted || !exit.is_clean() {
                first.get_or_insert(rank);
                failed.record(exit.clone(), &IdSet::one(rank));
            }
            if exit.cause != Cause::Dropped {
                progress.exits.record(exit.clone(), &IdSet::one(rank));
            }
        }
        if let Some(first) = first.filter(|_| cx.activation.is_on()) {
            cx.tell_leader(HealthMessage::RanksFailed { exits: failed, first });
        }
        if self.running.is_empty() {
            progress.without_ranks.insert(cx.me.node);
            if !self.has_children {
                progress.ended.insert(cx.me.node);
                progress.child_failure = self.child_failure.clone();
            }
        }
        uplink.report(cx, progress);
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
                    cx.tell_leader(HealthMessage::Fail { failure: Failure::new(note) });
                }
            }
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.next()
    }
}

//! How far each local rank has come, and what the leader needs to hear of that.

use std::collections::BTreeMap;
use std::time::Duration;

use super::context::Context;
use super::fate::{Cause, Fate, Fates, Phase};
use super::message::Report;
use super::timers::Timer;
use crate::job::directory::Process;
use crate::job::{App, Ending, Failure, IdSet, Kind, Level, Proc, Rank};

/// Ends are reported together, so that a job that finishes costs its leader a message per node.
/// The delay also lets a rank's exit, which says more, follow the loss of its connection.
const REPORT_DELAY: Duration = Duration::from_millis(150);

/// How long libpmix gets to say which rank a collective has gone ahead without. It waits 1 s.
const LOST_MEMBER_PATIENCE: Duration = Duration::from_secs(3);

pub struct LocalRanks {
    states: BTreeMap<Rank, State>,
    running: IdSet,
    unreported: IdSet,
    /// Whether ranks wait in a collective for one that is not known yet to be gone.
    member_lost: bool,
}

#[derive(Default)]
struct State {
    /// A rank that is a script may run several PMIx programs.
    connections: u32,
    /// How the last connection ended.
    phase: Phase,
    aborted: bool,
    warned_of_double: bool,
    pid: i32,
    fate: Option<Fate>,
}

impl LocalRanks {
    pub fn new(cx: &Context) -> Self {
        let running = cx.job.ranks_on(cx.me.node);
        let states = running.iter().map(|rank| (rank, State::default())).collect();
        Self { states, running, unreported: IdSet::default(), member_lost: false }
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.states.contains_key(&rank)
    }

    /// What became of a rank that has exited or has dropped its connection.
    pub fn fate(&self, rank: Rank) -> Option<&Fate> {
        self.states.get(&rank)?.fate.as_ref()
    }

    pub fn any_connected(&self) -> bool {
        self.states.values().any(|state| state.connections > 0)
    }

    pub fn all_ended(&self) -> bool {
        self.running.is_empty()
    }

    pub fn table(&self, cx: &Context, apps: &[App]) -> Vec<Process> {
        let rows = self.states.iter().map(|(&rank, state)| Process {
            proc: Proc { job: cx.job.name, rank },
            host: cx.job.host_of(rank).to_owned(),
            program: App::of(apps, rank)
                .and_then(|(_, app)| app.argv.first().cloned())
                .unwrap_or_default(),
            pid: state.pid,
            connected: state.connections > 0,
            ending: match state.fate {
                Some(Fate { cause: Cause::Ended(ending), .. }) => Some(ending),
                _ => None,
            },
        });
        rows.collect()
    }

    pub fn forked(&mut self, rank: Rank, pid: i32) {
        self.states.entry(rank).and_modify(|state| state.pid = pid);
    }

    pub fn connected(&mut self, cx: &mut Context, rank: Rank) {
        let Some(state) = self.states.get_mut(&rank).filter(|_| self.running.contains(rank)) else {
            return;
        };
        state.connections += 1;
        if state.connections > 1 && !std::mem::replace(&mut state.warned_of_double, true) {
            let text = format!(
                "a second process has connected as rank {rank} on {} while the first is still connected, which can hang the job; a program that a rank starts must not inherit its PMIX_* variables",
                cx.job.host_of(rank)
            );
            cx.log(Level::Warning, text);
        }
        if state.fate.take().is_some() {
            cx.tell_leader(Report::Returned(rank));
        }
    }

    pub fn finalized(&mut self, rank: Rank) {
        if let Some(state) = self.states.get_mut(&rank) {
            (state.connections, state.phase) =
                (state.connections.saturating_sub(1), Phase::Finalized);
        }
    }

    /// A connection ended without finalizing, `during` a collective or not.
    pub fn dropped(&mut self, cx: &mut Context, rank: Rank, during: Option<Kind>) {
        let Some(state) = self.states.get_mut(&rank).filter(|state| state.connections > 0) else {
            return;
        };
        state.connections -= 1;
        if state.connections == 0 {
            state.phase = during.map_or(Phase::Unfinalized, Phase::InCollective);
            self.seal(cx, rank, Cause::Dropped);
        }
    }

    pub fn abort(&mut self, cx: &mut Context, rank: Rank, status: u8) {
        self.states.entry(rank).and_modify(|state| state.aborted = true);
        cx.tell_leader(Report::Abort { rank, status });
    }

    pub fn exited(&mut self, cx: &mut Context, rank: Rank, ending: Ending) {
        let Some(state) = self.states.get_mut(&rank) else { return };
        self.running.remove(rank);
        if std::mem::take(&mut state.connections) > 0 {
            state.phase = Phase::Unfinalized;
        }
        let urgent = state.aborted || state.phase.is_unfinalized();
        self.seal(cx, rank, Cause::Ended(ending));
        if urgent || self.running.is_empty() {
            self.report(cx);
        }
    }

    fn seal(&mut self, cx: &mut Context, rank: Rank, cause: Cause) {
        let Some(state) = self.states.get_mut(&rank) else { return };
        state.fate = Some(Fate { cause, phase: state.phase.clone() });
        if self.unreported.is_empty() {
            cx.after(REPORT_DELAY, Timer::ReportFates);
        }
        self.unreported.insert(rank);
        if self.member_lost {
            self.blame_lost_member(cx);
        }
    }

    pub fn member_lost(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.member_lost, true) {
            cx.after(LOST_MEMBER_PATIENCE, Timer::MemberLost);
            self.blame_lost_member(cx);
        }
    }

    fn blame_lost_member(&mut self, cx: &mut Context) {
        let is_lost =
            |&&rank: &&Rank| self.fate(rank).is_some_and(|fate| fate.phase.is_unfinalized());
        if let Some(&rank) = self.states.keys().find(is_lost) {
            self.blame(cx, rank);
        }
    }

    /// The leader heeds this only if it has no better cause by now.
    pub fn give_up_on_lost_member(&self, cx: &mut Context) {
        let host = cx.job.host_of(self.states.keys().next().copied().unwrap_or(0));
        let note =
            format!("a rank on {host} closed its PMIx connection while a collective needed it");
        cx.tell_leader(Report::Failed { failure: Failure { status: 1, note }, at_once: true });
    }

    pub fn report(&mut self, cx: &mut Context) {
        let mut fates = Fates::default();
        for rank in std::mem::take(&mut self.unreported).iter() {
            self.fate(rank)
                .into_iter()
                .for_each(|fate| fates.record(fate.clone(), &IdSet::one(rank)));
        }
        if !fates.is_empty() {
            cx.tell_leader(Report::Fates { fates, all: self.all_ended() });
        }
    }

    /// Tells the leader that someone waits in vain for a local rank.
    pub fn blame(&mut self, cx: &mut Context, rank: Rank) {
        self.report(cx);
        cx.tell_leader(Report::Stuck(rank));
    }
}

//! How far each local rank has come, and what the leader needs to hear of that.

use std::collections::BTreeMap;

use super::context::Context;
use super::message::Report;
use crate::job::{Ending, IdSet, Rank};

pub struct LocalRanks {
    states: BTreeMap<Rank, State>,
    running: IdSet,
}

#[derive(Default)]
struct State {
    /// A rank that is a script may run several PMIx programs.
    connections: u32,
    aborted: bool,
}

impl LocalRanks {
    pub fn new(cx: &Context) -> Self {
        let running = cx.job.ranks_on(cx.me.node);
        Self { states: running.iter().map(|rank| (rank, State::default())).collect(), running }
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.states.contains_key(&rank)
    }

    pub fn has_ended(&self, rank: Rank) -> bool {
        !self.running.contains(rank)
    }

    pub fn connected(&mut self, rank: Rank) {
        self.states.entry(rank).and_modify(|state| state.connections += 1);
    }

    pub fn finalized(&mut self, rank: Rank) {
        self.states.entry(rank).and_modify(|s| s.connections = s.connections.saturating_sub(1));
    }

    pub fn abort(&mut self, cx: &mut Context, rank: Rank, status: u8) {
        self.states.entry(rank).and_modify(|state| state.aborted = true);
        cx.tell_leader(Report::Abort { rank, status });
    }

    pub fn exited(&mut self, cx: &mut Context, rank: Rank, _ending: Ending) {
        self.running.remove(rank);
        if self.states.get(&rank).is_some_and(|state| state.aborted) {
            cx.tell_leader(Report::Aborted);
        }
        if self.running.is_empty() {
            cx.tell_leader(Report::Done);
        }
    }
}

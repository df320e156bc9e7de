//! Which rank's failure came first, when others have died of it meanwhile.

use std::time::Duration;

use super::exits::RankExits;
use crate::input::Time;
use crate::job::Rank;
use crate::notation::IdSet;
use crate::protocol::engine::Context;

/// A rank that left longer ago than this, and was not missed, has not caused the present failure.
const MEMORY: Duration = Duration::from_secs(5);

/// The first cause is among the first few to be reported.
const MAX_KEPT: usize = 64;

/// The ranks that have lately left without finalizing, or while others needed them.
#[derive(Default)]
pub struct Departures {
    /// In the order in which the leader has heard of them.
    ranks: Vec<(Rank, Time)>,
    /// These have called `PMIx_Abort`, after which their exits say nothing.
    pub aborted: IdSet,
}

impl Departures {
    pub fn note(&mut self, cx: &Context, rank: Rank) {
        self.ranks.retain(|&(_, time)| cx.now < time + MEMORY);
        if self.ranks.len() < MAX_KEPT && self.ranks.iter().all(|&(known, _)| known != rank) {
            self.ranks.push((rank, cx.now));
        }
    }

    pub fn time_of(&self, rank: Rank) -> Option<Time> {
        self.ranks.iter().find(|&&(known, _)| known == rank).map(|&(_, time)| time)
    }

    /// No rank's failure makes another get SIGKILL, so that came first whenever it was reported. And
    /// reports from two nodes may cross, so an end that is typical of losing a peer counts last.
    pub fn first_cause(&self, cx: &Context, exits: &RankExits) -> Option<Rank> {
        let outside = exits.ranks_where(|exit| exit.is_from_outside()).without(&cx.dead);
        let counts = |&&(rank, time): &&(Rank, Time)| {
            cx.now < time + MEMORY && !self.aborted.contains(rank) && !cx.dead.contains(rank)
        };
        let ranks =
            self.ranks.iter().filter(counts).filter_map(|&(rank, _)| Some((rank, exits.of(rank)?)));
        let first =
            ranks.min_by_key(|(_, exit)| (!exit.is_from_outside(), exit.may_follow_a_loss()));
        first
            .map(|(rank, _)| rank)
            .filter(|&rank| outside.is_empty() || outside.contains(rank))
            .or(outside.first())
    }
}

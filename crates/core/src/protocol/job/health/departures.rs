//! Finds the rank that failed first, when its failure has made other ranks fail too.

use std::time::Duration;

use super::exits::RankExits;
use crate::input::Time;
use crate::job::Rank;
use crate::notation::IdSet;
use crate::protocol::engine::Context;

/// A rank that left longer ago than this, and was not missed, has not caused the present failure.
const MAX_AGE_OF_CAUSE: Duration = Duration::from_secs(5);

/// The most ranks that are kept. The first to fail is among the first few to be reported.
const MAX_KEPT: usize = 64;

/// The ranks that have lately left without finalizing, or while others needed them.
#[derive(Default)]
pub struct Departures {
    /// In the order in which the leader has heard of them.
    ranks: Vec<(Rank, Time)>,
    /// The ranks that have called `PMIx_Abort`. How they exit afterwards says nothing about the cause.
    pub aborted: IdSet,
}

impl Departures {
    pub fn note(&mut self, cx: &Context, rank: Rank) {
        self.ranks.retain(|&(_, time)| cx.now < time + MAX_AGE_OF_CAUSE);
        if self.ranks.len() < MAX_KEPT && self.ranks.iter().all(|&(known, _)| known != rank) {
            self.ranks.push((rank, cx.now));
        }
    }

    pub fn time_of(&self, rank: Rank) -> Option<Time> {
        self.ranks.iter().find(|&&(known, _)| known == rank).map(|&(_, time)| time)
    }

    /// The rank to blame. One that got SIGKILL or lost its node comes first whenever it was reported, as
    /// no other rank's failure causes that. One that died as if it had lost a peer (SIGPIPE, SIGABRT)
    /// comes last, as reports from two nodes may arrive out of order.
    pub fn first_cause(&self, cx: &Context, exits: &RankExits) -> Option<Rank> {
        let outside = exits.ranks_where(|exit| exit.is_from_outside()).without(&cx.dead);
        let counts = |&&(rank, time): &&(Rank, Time)| {
            cx.now < time + MAX_AGE_OF_CAUSE
                && !self.aborted.contains(rank)
                && !cx.dead.contains(rank)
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

//! Which ranks could release each blocked rank.
//!
//! The graph is exact, as a union of several ranks' peers would hide a cycle. It is still small for the
//! usual patterns at any size: ranks share an entry if they wait for the same peers, as for a root, or for
//! peers at the same distances, as in a ring or a stencil.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::job::Rank;
use crate::notation::IdSet;

/// A rank with more peers than this waits for a whole communicator, and not for its neighbours.
const MOST_OFFSETS: u32 = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WaitGraph(BTreeMap<Peers, IdSet>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Peers {
    Ranks(IdSet),
    /// Each is added to the number of the rank that waits.
    Offsets(Vec<i32>),
}

impl Peers {
    fn of(&self, waiting: &IdSet) -> IdSet {
        match self {
            Self::Ranks(peers) => peers.clone(),
            Self::Offsets(offsets) => shifted(waiting, offsets.iter().copied().map(i64::from)),
        }
    }

    /// Those of the `waiting` ranks that have one of `ranks` among their peers.
    fn waiting_for(&self, ranks: &IdSet, waiting: &IdSet) -> IdSet {
        match self {
            Self::Ranks(peers) if peers.overlaps(ranks) => waiting.clone(),
            Self::Ranks(_) => IdSet::default(),
            Self::Offsets(offsets) => {
                shifted(ranks, offsets.iter().map(|&offset| -i64::from(offset)))
                    .intersection(waiting)
            }
        }
    }
}

/// Each of `ranks` plus each of `offsets`, where that is a possible rank.
fn shifted(ranks: &IdSet, offsets: impl Iterator<Item = i64>) -> IdSet {
    let mut shifted = IdSet::default();
    for offset in offsets {
        for range in ranks.ranges() {
            let first = (i64::from(*range.start()) + offset).max(0);
            let last = (i64::from(*range.end()) + offset).min(i64::from(IdSet::MAX) - 1);
            if first <= last {
                shifted.insert_range(first as u32..=last as u32);
            }
        }
    }
    shifted
}

impl WaitGraph {
    pub fn of(rank: Rank, peers: IdSet) -> Self {
        Self([(Peers::Ranks(peers), IdSet::one(rank))].into())
    }

    pub fn merge(&mut self, other: Self) {
        for (peers, ranks) in other.0 {
            self.0.entry(peers).or_default().insert_all(&ranks);
        }
        self.share_offsets();
    }

    /// Joins the ranks that have an entry to themselves with others whose peers are as far away.
    fn share_offsets(&mut self) {
        let mut alike = BTreeMap::<Peers, Vec<Peers>>::new();
        for (key, ranks) in &self.0 {
            if let (Peers::Ranks(peers), Some(rank)) = (key, ranks.first())
                && ranks.len() == 1
                && peers.len() <= MOST_OFFSETS
            {
                let offsets = peers.iter().map(|peer| peer.wrapping_sub(rank) as i32).collect();
                alike.entry(Peers::Offsets(offsets)).or_default().push(key.clone());
            }
        }
        for (offsets, keys) in alike {
            if keys.len() > 1 || self.0.contains_key(&offsets) {
                let ranks = keys.iter().filter_map(|key| self.0.remove(key)?.first()).collect();
                self.0.entry(offsets).or_default().insert_all(&ranks);
            }
        }
    }

    /// The ranks that could release any of `ranks`.
    pub fn peers_of(&self, ranks: &IdSet) -> IdSet {
        let mut all = IdSet::default();
        for (peers, waiting) in self.0.iter().filter(|(_, waiting)| waiting.overlaps(ranks)) {
            all.insert_all(&peers.of(&waiting.intersection(ranks)));
        }
        all
    }

    /// The ranks that wait for one of `ranks`, directly or through others.
    pub fn behind(&self, ranks: &IdSet) -> IdSet {
        let mut unreached: Vec<_> = self.0.iter().map(|(peers, it)| (peers, it.clone())).collect();
        let (mut reached, mut newest) = (IdSet::default(), ranks.clone());
        while !newest.is_empty() {
            let mut next = IdSet::default();
            unreached.retain_mut(|(peers, waiting)| {
                let found = peers.waiting_for(&newest, waiting);
                waiting.remove_all(&found);
                next.insert_all(&found);
                !waiting.is_empty()
            });
            reached.insert_all(&next);
            newest = next;
        }
        reached
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn graph(edges: impl Iterator<Item = (Rank, IdSet)>) -> WaitGraph {
        let mut graph = WaitGraph::default();
        edges.for_each(|(rank, peers)| graph.merge(WaitGraph::of(rank, peers)));
        graph
    }

    #[test]
    fn a_ring_a_stencil_and_a_root_take_a_few_entries_at_any_size() {
        let entries = |peers: fn(Rank) -> Vec<Rank>| {
            graph((1..9000).map(|rank| (rank, peers(rank).into_iter().collect()))).0.len()
        };
        assert_eq!(entries(|rank| vec![(rank + 1) % 9000]), 2);
        assert_eq!(entries(|rank| vec![rank - 1, rank + 1, rank + 100]), 1);
        assert_eq!(entries(|_| vec![0]), 1);
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn no_edge_is_lost_or_added(
            peers in prop::collection::vec(prop::collection::btree_set(0..12u32, 1..3), 10),
        ) {
            let peers: Vec<IdSet> = peers.into_iter().map(IdSet::from_iter).collect();
            let graph = graph((0..).zip(peers.clone()));
            let mut behind = IdSet::default();
            for (rank, own) in (0..10).cycle().zip(peers.iter().cycle()).take(100) {
                prop_assert_eq!(&graph.peers_of(&IdSet::one(rank)), own);
                if own.contains(11) || own.overlaps(&behind) {
                    behind.insert(rank);
                }
            }
            prop_assert_eq!(graph.behind(&IdSet::one(11)), behind);
        }
    }
}

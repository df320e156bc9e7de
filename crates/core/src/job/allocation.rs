//! The cores that a job holds.

use super::layout::Layout;
use crate::notation::IdSet;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    /// For each of the job's nodes, its name as the host knows it and its number of cores.
    pub nodes: Vec<(String, u32)>,
    /// How many cores each rank of the host's job was given.
    pub cores_per_rank: u32,
}

impl Allocation {
    /// For each node, the cores that these ranks leave idle. It is negative where they share cores.
    pub fn idle_beside<'a>(
        &'a self,
        layout: &'a Layout,
        ranks: &'a IdSet,
    ) -> impl Iterator<Item = i64> + 'a {
        (0..).zip(&self.nodes).map(|(node, &(_, cores))| {
            let ranks = i64::from(layout.ranks_on(node).intersection(ranks).len());
            // Flux gives a rank fewer cores than it has asked for if the node has too few.
            let each = i64::from(self.cores_per_rank).min(i64::from(cores) / ranks.max(1)).max(1);
            i64::from(cores) - ranks * each
        })
    }

    pub fn idle_cores(&self, layout: &Layout) -> u32 {
        let all = IdSet::below(layout.size());
        self.idle_beside(layout, &all).map(|idle| idle.max(0) as u32).fold(0, u32::saturating_add)
    }

    pub fn is_oversubscribed(&self, layout: &Layout) -> bool {
        self.idle_beside(layout, &IdSet::below(layout.size())).any(|idle| idle < 0)
    }
}

//! Which rank runs on which node, kept as a Flux taskmap (RFC 34) so that it stays small.

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::ids::Rank;
use crate::notation::IdSet;

/// One block of a taskmap: `nodes` consecutive nodes from `first_node` get `per_node` ranks each, and this
/// is done `repeat` times.
#[derive(Clone, Debug, PartialEq)]
struct Block {
    first_rank: Rank,
    first_node: u32,
    nodes: u32,
    per_node: u32,
    repeat: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<[u32; 4]>", into = "Vec<[u32; 4]>")]
pub struct Layout {
    blocks: Vec<Block>,
    size: u32,
}

impl Layout {
    /// Consecutive ranks on each node, with any remainder on the first nodes, as `flux run` does.
    pub fn even(nodes: u32, ranks: u32) -> Result<Self> {
        ensure!(nodes > 0 && nodes <= ranks, "{ranks} ranks cannot fill {nodes} nodes");
        let (each, fuller) = (ranks / nodes, ranks % nodes);
        let mut blocks = vec![[0, fuller, each + 1, 1], [fuller, nodes - fuller, each, 1]];
        blocks.retain(|block| block[1] > 0);
        blocks.try_into()
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn node_of(&self, rank: Rank) -> Option<u32> {
        self.locate(rank).map(|(node, _)| node)
    }

    /// The rank's node, and how many ranks in a row, from this one on, are there.
    fn locate(&self, rank: Rank) -> Option<(u32, u32)> {
        if rank >= self.size {
            return None;
        }
        let block = &self.blocks[self.blocks.partition_point(|b| b.first_rank <= rank) - 1];
        let offset = rank - block.first_rank;
        let node = block.first_node + offset / block.per_node % block.nodes;
        Some((node, block.per_node - offset % block.per_node))
    }

    pub fn ranks_on(&self, node: u32) -> IdSet {
        let mut ranks = IdSet::default();
        for block in &self.blocks {
            let Some(place) = node.checked_sub(block.first_node).filter(|&p| p < block.nodes)
            else {
                continue;
            };
            for turn in 0..block.repeat {
                let first = block.first_rank + (turn * block.nodes + place) * block.per_node;
                ranks.insert_range(first..=first + block.per_node - 1);
            }
        }
        ranks
    }

    /// The layout as MPICH and its derivatives read it from `PMI_process_mapping`. They repeat the blocks
    /// until all ranks are placed. `None` if the text is longer than they accept.
    pub fn process_mapping(&self) -> Option<String> {
        const MAX_BYTES: usize = 1023;
        let mut text = "(vector".to_owned();
        for Block { first_node, nodes, per_node, repeat, .. } in &self.blocks {
            for _ in 0..if self.blocks.len() == 1 { 1 } else { *repeat } {
                text += &format!(",({first_node},{nodes},{per_node})");
                if text.len() >= MAX_BYTES {
                    return None;
                }
            }
        }
        Some(text + ")")
    }

    pub fn nodes_of(&self, ranks: &IdSet) -> IdSet {
        let mut nodes = IdSet::default();
        for range in ranks.ranges() {
            let mut rank = *range.start();
            while rank <= *range.end()
                && let Some((node, run)) = self.locate(rank)
            {
                nodes.insert(node);
                rank += run;
            }
        }
        nodes
    }
}

impl TryFrom<Vec<[u32; 4]>> for Layout {
    type Error = Error;

    fn try_from(taskmap: Vec<[u32; 4]>) -> Result<Self> {
        let mut layout = Self { blocks: Vec::new(), size: 0 };
        for block @ [first_node, nodes, per_node, repeat] in taskmap {
            let count = nodes.checked_mul(per_node).and_then(|n| n.checked_mul(repeat));
            let size = count
                .filter(|&count| count > 0 && first_node <= IdSet::MAX)
                .and_then(|count| count.checked_add(layout.size))
                .filter(|&size| size <= IdSet::MAX)
                .with_context(|| format!("taskmap block {block:?} is empty or too large"))?;
            let first_rank = std::mem::replace(&mut layout.size, size);
            layout.blocks.push(Block { first_rank, first_node, nodes, per_node, repeat });
        }
        ensure!(layout.size > 0, "the taskmap is empty");
        Ok(layout)
    }
}

impl From<Layout> for Vec<[u32; 4]> {
    fn from(layout: Layout) -> Self {
        let blocks = layout.blocks.iter();
        blocks.map(|b| [b.first_node, b.nodes, b.per_node, b.repeat]).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_remainder_goes_to_the_first_nodes() {
        let layout = Layout::even(3, 8).unwrap();
        let ranks: Vec<_> = (0..3).map(|node| layout.ranks_on(node).to_string()).collect();
        assert_eq!(ranks, ["0-2", "3-5", "6-7"]);
        assert!(Layout::even(3, 2).is_err());
    }

    #[test]
    fn refuses_empty_and_overflowing_blocks() {
        for taskmap in [vec![], vec![[0, 0, 1, 1]], vec![[0, 1 << 16, 1 << 16, 1]]] {
            assert!(Layout::try_from(taskmap).is_err());
        }
    }

    #[test]
    fn the_process_mapping_spells_repeats_out_unless_they_are_the_whole() {
        let mapping =
            |taskmap: &[[u32; 4]]| Layout::try_from(taskmap.to_vec()).unwrap().process_mapping();
        assert_eq!(mapping(&[[0, 4, 1, 9000]]).unwrap(), "(vector,(0,4,1))");
        assert_eq!(
            mapping(&[[0, 2, 1, 2], [0, 1, 1, 1]]).unwrap(),
            "(vector,(0,2,1),(0,2,1),(0,1,1))"
        );
        assert_eq!(mapping(&[[0, 2, 1, 9000], [0, 1, 1, 1]]), None);
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn agrees_with_dealing_out_ranks_one_by_one(
            taskmap in prop::collection::vec([0..4u32, 1..4, 1..4, 1..4], 1..4),
            picked in prop::collection::btree_set(0..90u32, 0..20),
        ) {
            let mut dealt = Vec::new();
            for &[first, nodes, per_node, repeat] in &taskmap {
                for _ in 0..repeat {
                    (first..first + nodes).for_each(|n| dealt.extend(vec![n; per_node as usize]));
                }
            }
            let layout = Layout::try_from(taskmap).unwrap();
            for rank in 0..90 {
                let node = dealt.get(rank as usize).copied();
                prop_assert_eq!(layout.node_of(rank), node);
                for other in 0..8 {
                    prop_assert_eq!(layout.ranks_on(other).contains(rank), node == Some(other));
                }
            }
            let nodes: IdSet = picked.iter().filter_map(|&r| dealt.get(r as usize)).copied().collect();
            prop_assert_eq!(layout.nodes_of(&picked.into_iter().collect()), nodes);
        }
    }
}

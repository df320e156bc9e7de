//! Numbers the ranks across nodes, as `--rank-by` says, and encodes that order as a Flux taskmap.

use super::shares::Share;
use crate::job::{MapBy, Mapping, RankBy};

/// Consecutive ranks on one node: its place among the candidates, and their number.
pub type Run = (usize, u32);

pub fn runs(shares: &[Share], mapping: &Mapping) -> Vec<Run> {
    let by_node = mapping.rank_by.map_or(mapping.map_by == MapBy::Node, |by| by == RankBy::Node);
    let mut rounds = Vec::<Vec<Run>>::new();
    for share in shares {
        let lengths = match mapping.rank_by {
            _ if by_node => vec![1; share.ranks as usize],
            Some(RankBy::Span) if !share.bindings.is_empty() => share
                .bindings
                .chunk_by(|a, b| a.turn == b.turn)
                .map(|turn| turn.len() as u32)
                .collect(),
            _ => vec![share.ranks],
        };
        rounds.resize_with(rounds.len().max(lengths.len()), Vec::new);
        rounds
            .iter_mut()
            .zip(lengths)
            .for_each(|(round, length)| round.push((share.place, length)));
    }
    rounds.concat()
}

/// The taskmap blocks (RFC 34) for these runs, each of which is a node's index and its number of ranks.
pub fn taskmap(runs: impl Iterator<Item = (u32, u32)>) -> Vec<[u32; 4]> {
    let mut blocks: Vec<[u32; 4]> = Vec::new();
    for (node, ranks) in runs {
        match blocks.last_mut() {
            Some([first, 1, each, _]) if *first == node => *each += ranks,
            Some([first, nodes, each, _]) if *first + *nodes == node && *each == ranks => {
                *nodes += 1
            }
            _ => blocks.push([node, 1, ranks, 1]),
        }
    }
    let alike = blocks.chunk_by(|a, b| a == b);
    alike.map(|run| [run[0][0], run[0][1], run[0][2], run.len() as u32]).collect()
}

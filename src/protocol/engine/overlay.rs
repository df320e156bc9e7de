//! The tree that joins any set of nodes, laid over the host's own network. Every number in this
//! file is a broker's rank.
//!
//! Flux routes every message along its brokers' tree. Each branch of that tree is represented
//! here by one of its nodes, so that a collective crosses each broker link about once each way.

use std::iter;

use crate::job::IdSet;

/// Where a broker has more branches than this, they form a tree among themselves.
const MAX_FANOUT: usize = 64;

/// The shape of the host's network, whose nodes are numbered from 0, the root.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overlay {
    shape: Shape,
    size: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Kary(u32),
    /// This many routers below the root, with all other nodes dealt out to them.
    Routers(u32),
    Binomial,
}

/// A node's neighbours in a tree.
#[derive(Debug, Default, PartialEq)]
pub struct Links {
    pub parent: Option<u32>,
    pub children: Vec<u32>,
}

impl Overlay {
    pub fn flat(size: u32) -> Self {
        Self { shape: Shape::Kary(size.max(1)), size }
    }

    /// Reads Flux's `tbon.topo`. Any other shape counts as flat, which costs only speed.
    pub fn parse(topo: &str, size: u32) -> Self {
        let (name, degree) = topo.split_once(':').unwrap_or((topo, ""));
        let shape = match (name, degree.parse()) {
            ("kary", Ok(k @ 1..)) => Shape::Kary(k),
            ("mincrit", Ok(k @ 1..)) => Shape::Routers(k),
            // Flux picks the fewest routers that keep each to 1024 nodes.
            ("mincrit", Err(_)) if size > 1025 => Shape::Routers((size - 1).div_ceil(1025).max(2)),
            ("binomial", _) => Shape::Binomial,
            _ => return Self::flat(size),
        };
        Self { shape, size }
    }

    pub fn parent(&self, node: u32) -> Option<u32> {
        let before = node.checked_sub(1)?;
        Some(match self.shape {
            Shape::Kary(k) => before / k,
            Shape::Routers(k) if node <= k => 0,
            Shape::Routers(k) => before % k + 1,
            Shape::Binomial => node & before,
        })
    }

    /// The most links that any tree of [`Self::links`] has between its root and a node.
    pub(crate) fn max_depth(&self) -> u32 {
        let last = self.size.saturating_sub(1);
        let (brokers, fanout) = match self.shape {
            Shape::Binomial => (u32::BITS - last.leading_zeros(), 2),
            Shape::Kary(k) => {
                (iter::successors(self.parent(last), |&node| self.parent(node)).count() as u32, k)
            }
            Shape::Routers(_) => (2, self.size),
        };
        brokers * (1 + fanout.saturating_sub(1).max(1).ilog(MAX_FANOUT as u32))
    }

    fn children(&self, node: u32) -> impl Iterator<Item = u32> {
        let (node, size) = (u64::from(node), u64::from(self.size));
        let children: Box<dyn Iterator<Item = u64>> = match self.shape {
            Shape::Kary(k) => Box::new((node * u64::from(k) + 1..).take(k as usize)),
            Shape::Routers(k) if node == 0 => Box::new(1..=u64::from(k)),
            Shape::Routers(k) if node <= k.into() => Box::new((node..).step_by(k as usize).skip(1)),
            Shape::Routers(_) => Box::new(iter::empty()),
            Shape::Binomial => Box::new((0..node.trailing_zeros()).map(move |b| node + (1 << b))),
        };
        children.take_while(move |&child| child < size).map(|child| child as u32)
    }

    /// The one of `nodes` that speaks for the branch that starts at `top`: the lowest. So the root
    /// of any tree is its lowest node, which can be told without knowing the overlay.
    fn representative(&self, nodes: &IdSet, top: u32) -> Option<u32> {
        if nodes.contains(top) {
            return Some(top);
        }
        self.children(top).filter_map(|child| self.representative(nodes, child)).min()
    }

    /// The neighbours of `me` in the tree of `nodes`.
    pub fn links(&self, nodes: &IdSet, me: u32) -> Links {
        let mut links = Links::default();
        if nodes.len() == 1 {
            return links;
        }
        for top in iter::successors(Some(me), |&node| self.parent(node)) {
            let branches = self.children(top).filter_map(|child| self.representative(nodes, child));
            let mut heap: Vec<u32> =
                nodes.contains(top).then_some(top).into_iter().chain(branches).collect();
            heap.sort_unstable();
            let Some(place) = heap.iter().position(|&node| node == me) else { break };
            links.children.extend(heap.iter().skip(place * MAX_FANOUT + 1).take(MAX_FANOUT));
            if place > 0 {
                links.parent = Some(heap[(place - 1) / MAX_FANOUT]);
                break;
            }
        }
        links
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SHAPES: [&str; 6] = ["kary:1", "kary:2", "kary:32", "mincrit:3", "binomial", "custom"];

    #[test]
    fn a_job_on_all_brokers_uses_their_own_tree() {
        for topo in SHAPES {
            let overlay = Overlay::parse(topo, 60);
            for node in 0..60 {
                assert_eq!(overlay.links(&IdSet::below(60), node).parent, overlay.parent(node));
            }
        }
        assert_eq!(Overlay::parse("kary:32", 64).parent(33), Some(1));
        assert_eq!(Overlay::parse("mincrit:2", 9).parent(6), Some(2));
        assert_eq!(Overlay::parse("binomial", 8).parent(7), Some(6));
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn any_nodes_form_one_tree(
            topo in prop::sample::select(&SHAPES[..]),
            nodes in prop::collection::btree_set(0..200u32, 1..150),
        ) {
            let (overlay, nodes) = (Overlay::parse(topo, 200), IdSet::from_iter(nodes));
            let mut reached = Vec::new();
            let mut next = vec![(None, nodes.first().unwrap(), 0)];
            while let Some((parent, node, depth)) = next.pop() {
                prop_assert!(depth <= overlay.max_depth());
                let links = overlay.links(&nodes, node);
                prop_assert_eq!(links.parent, parent);
                next.extend(links.children.iter().map(|&child| (Some(node), child, depth + 1)));
                reached.push(node);
            }
            reached.sort();
            prop_assert_eq!(reached, nodes.iter().collect::<Vec<_>>());
        }
    }
}

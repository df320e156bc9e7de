//! The tree that joins any set of nodes, laid over the host's own network. Every number in this
//! file is a broker's rank.
//!
//! Flux routes every message along its brokers' tree. Each branch of that tree is represented
//! here by one of its nodes, so that a collective crosses each broker link about once each way.

use std::collections::BTreeMap;
use std::iter;

use crate::notation::IdSet;

/// The most children that a node gets at one level. If a broker has more branches than this, their
/// representatives form a tree among themselves.
const MAX_FANOUT: u32 = 64;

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
    pub fn max_depth(&self) -> u32 {
        let last = self.size.saturating_sub(1);
        let (brokers, fanout) = match self.shape {
            Shape::Binomial => (u32::BITS - last.leading_zeros(), 2),
            Shape::Kary(k) => {
                (iter::successors(self.parent(last), |&node| self.parent(node)).count() as u32, k)
            }
            Shape::Routers(_) => (2, self.size),
        };
        brokers * (1 + fanout.saturating_sub(1).max(1).ilog(MAX_FANOUT))
    }

    /// For each branch below the broker `top`, the node that represents it: the lowest of `nodes` in that
    /// branch. So the root of any tree is its lowest node, which can be told without knowing the overlay.
    /// The work does not grow with the number of brokers that are not among `nodes`.
    fn representatives(&self, nodes: &IdSet, top: u32) -> IdSet {
        let (top, size) = (u64::from(top), u64::from(self.size));
        let mut lowest = BTreeMap::new();
        match self.shape {
            // In a flat overlay each broker is a branch of its own. There may be too many for every node to
            // go through them, so this works on ranges.
            Shape::Kary(k) if top == 0 && k >= self.size.saturating_sub(1) => {
                return nodes.without(&IdSet::one(0));
            }
            // At each level, each branch is a range of the same width.
            Shape::Kary(k) => {
                let k = u64::from(k);
                let (mut start, mut width) = (top * k + 1, 1);
                while start < size && (lowest.len() as u64) < k {
                    let (mut from, end) = (start, size.min(start + k * width));
                    while let Some(node) = nodes.first_in(from..end) {
                        let branch = (u64::from(node) - start) / width;
                        lowest.entry(branch).or_insert(node);
                        from = start + (branch + 1) * width;
                    }
                    (start, width) = (start * k + 1, width * k);
                }
            }
            Shape::Routers(k) if top <= k.into() => {
                let k = u64::from(k);
                for node in nodes.iter().filter(|&node| u64::from(node) > top) {
                    let router = u64::from(node - 1) % k + 1;
                    if top == 0 || router == top {
                        lowest.entry(if top == 0 { router } else { node.into() }).or_insert(node);
                    }
                }
            }
            Shape::Routers(_) => {}
            Shape::Binomial => {
                for bit in 0..top.trailing_zeros().min(u32::BITS) {
                    let branch = top + (1 << bit)..top + (2 << bit);
                    lowest.extend(nodes.first_in(branch).map(|node| (bit.into(), node)));
                }
            }
        }
        lowest.into_values().collect()
    }

    /// The neighbours of `me` in the tree of `nodes`.
    pub fn links(&self, nodes: &IdSet, me: u32) -> Links {
        let mut links = Links::default();
        if nodes.len() == 1 {
            return links;
        }
        for top in iter::successors(Some(me), |&node| self.parent(node)) {
            let mut heap = self.representatives(nodes, top);
            if nodes.contains(top) {
                heap.insert(top);
            }
            let Some(place) = heap.position(me) else { break };
            let first_child = place.saturating_mul(MAX_FANOUT).saturating_add(1);
            let children = (first_child..heap.len()).take(MAX_FANOUT as usize);
            links.children.extend(children.filter_map(|place| heap.nth(place)));
            if place > 0 {
                links.parent = heap.nth((place - 1) / MAX_FANOUT);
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

    /// The instance is so large that the test would not end if `links` went through all brokers.
    #[test]
    fn a_few_nodes_are_joined_without_a_walk_of_the_instance() {
        let nodes = IdSet::from_iter([70_000, 2_000_000_000]);
        for topo in &SHAPES[1..] {
            let overlay = Overlay::parse(topo, IdSet::MAX);
            assert_eq!(overlay.links(&nodes, 70_000).children, [2_000_000_000], "{topo}");
            assert_eq!(overlay.links(&nodes, 2_000_000_000).parent, Some(70_000), "{topo}");
        }
    }

    #[test]
    fn a_flat_overlay_is_joined_without_a_list_of_its_nodes() {
        let links = Overlay::flat(IdSet::MAX).links(&IdSet::below(IdSet::MAX), 65);
        assert_eq!(links, Links { parent: Some(1), children: (4161..4225).collect() });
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

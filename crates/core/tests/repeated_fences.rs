//! Fences that leave out what their nodes already have. A failure names its seed.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::collections::BTreeMap;

use simulator::fence_data::{self, STRANGE, noise};
use simulator::*;

const NODES: u32 = 5;
const PER_NODE: u32 = 2;

/// A job, with the values that each rank has put, and those that each node's libpmix holds.
struct Scene {
    sim: Simulator,
    job: std::sync::Arc<JobMap>,
    put: Vec<Vec<Vec<u8>>>,
    held: BTreeMap<u32, BTreeMap<(Rank, usize), Vec<u8>>>,
    /// A node whose ranks ask for no data, so that its libpmix gives none and stores none.
    abstainer: Option<u32>,
    ticket: Ticket,
}

impl Scene {
    fn new(seed: u64, size: usize, fault_tolerant: bool) -> Self {
        let mut sim = Simulator::new(seed, Overlay::parse("kary:2", NODES));
        let job = sim.start(JobMap { fault_tolerant, ..job(1, IdSet::below(NODES), PER_NODE) });
        let put = (0..job.size()).map(|rank| vec![noise(rank.into(), size)]).collect();
        Self { sim, job, put, held: BTreeMap::new(), abstainer: None, ticket: 0 }
    }

    /// The node's ranks come in any order, and their keys in either form.
    fn enter(&mut self, node: u32, ranks: &IdSet, timeout: Option<Time>) {
        let mut local: Vec<_> = self.job.ranks_on(node).intersection(ranks).iter().collect();
        self.sim.rng.shuffle(&mut local);
        let table = self.sim.rng.bool();
        let parts =
            local.iter().map(|&rank| fence_data::of_rank(rank, &self.put[rank as usize], table));
        let data = fence_data::of_node(&parts.collect::<Vec<_>>().concat(), table);
        let data = if self.abstainer == Some(node) { Vec::new() } else { data };
        self.ticket += 1;
        let request = arrival(&fence(&self.job, Some(ranks)), data, timeout);
        self.sim.within(ms(20), self.job.address(node), asking(self.ticket, request));
    }

    /// Returns the number of values that have arrived, at all nodes together.
    fn settle(&mut self) -> usize {
        let effects = self.sim.run_for(ms(3000));
        self.store(effects)
    }

    fn store(&mut self, effects: Vec<(Address, Effect)>) -> usize {
        let mut count = 0;
        for (at, effect) in effects {
            if let Effect::Answer(_, Ok(Reply::Gathered { data, .. })) = effect
                && self.abstainer != Some(at.node)
            {
                let values = fence_data::values(&data.expand().unwrap());
                count += values.len();
                self.held.entry(at.node).or_default().extend(values);
            }
        }
        count
    }

    fn fence(&mut self, ranks: &IdSet, context: &str) -> usize {
        let nodes = self.job.nodes_of(ranks);
        nodes.iter().for_each(|node| self.enter(node, ranks, None));
        let count = self.settle();
        self.assert_held(ranks, context);
        count
    }

    fn assert_held(&self, ranks: &IdSet, context: &str) {
        let nodes = self.job.nodes_of(ranks);
        for (node, rank) in nodes.iter().flat_map(|node| ranks.iter().map(move |rank| (node, rank)))
        {
            for (key, value) in self.put[rank as usize].iter().enumerate() {
                let held = self.held[&node].get(&(rank, key));
                assert!(held == Some(value), "{context}: key {key} of rank {rank} at node {node}");
            }
        }
    }

    fn put(&mut self, rank: Rank, key: usize, value: &[u8]) {
        let values = &mut self.put[rank as usize];
        values.resize(values.len().max(key + 1), Vec::new());
        values[key] = value.to_vec();
    }

    /// Of three values, so that an earlier one often comes back.
    fn put_any(&mut self, rank: Rank) {
        let (key, value) = (self.sim.rng.usize(..2), self.sim.rng.usize(..3));
        self.put(rank, key, [b"one", b"two", STRANGE][value]);
    }
}

#[test]
fn a_rank_sends_only_what_has_changed() {
    let (mut scene, all) = (Scene::new(0, 500, false), IdSet::below(NODES * PER_NODE));
    assert_eq!([(); 3].map(|()| scene.fence(&all, "unchanged")), [50, 0, 0]);
    assert_eq!(scene.fence(&"1-4".parse().unwrap(), "a subset"), 0);
    let mut scene = Scene::new(0, 500, false);
    scene.fence(&all, "first");
    scene.put(3, 0, b"changed");
    assert_eq!([(); 2].map(|()| scene.fence(&all, "changed")), [5, 0]);
    scene.put(3, 1, b"new");
    assert_eq!(scene.fence(&all, "a further key"), 5);
    scene.put(3, 1, STRANGE);
    assert_eq!([(); 2].map(|()| scene.fence(&all, "of an unknown type")), [10, 0]);
}

#[test]
fn all_is_sent_where_a_node_may_miss_a_round_and_beyond_what_is_kept() {
    let all = IdSet::below(NODES * PER_NODE);
    for (mut scene, again) in [(Scene::new(0, 9, true), 50), (Scene::new(0, 9 << 20, false), 25)] {
        assert_eq!([(); 2].map(|()| scene.fence(&all, "unchanged")), [50, again]);
    }
}

/// Node 4 gets the result of a fence of all ranks only after that of a fence with node 0 alone.
#[test]
fn a_result_that_comes_late_is_not_relied_on_and_what_it_overwrites_is_sent_again() {
    let (all, pair) = (IdSet::below(NODES * PER_NODE), IdSet::from_iter([0, 9]));
    let mut scene = Scene::new(0, 9, false);
    (0..NODES).for_each(|node| scene.enter(node, &all, None));
    let (late, on_time) = scene.sim.run_for(ms(3000)).into_iter().partition(|(at, _)| at.node == 4);
    scene.store(on_time);
    scene.fence(&pair, "before the first result");
    scene.put(0, 0, b"newer");
    scene.fence(&pair, "changed");
    scene.store(late);
    scene.fence(&pair, "after the old value");
}

#[test]
fn a_fence_leaves_the_latest_values_whatever_went_before() {
    let (mut sent, mut collected) = (0, 0);
    for seed in 0..200 {
        let mut scene = Scene::new(seed, 9, false);
        for step in 0..25 {
            let rng = &mut scene.sim.rng;
            let (rank, other_node, is_of_all) =
                (rng.u32(..NODES * PER_NODE), rng.u32(..NODES), rng.bool());
            let ranks: IdSet =
                (0..NODES * PER_NODE).filter(|&it| it == rank || is_of_all || rng.bool()).collect();
            let (home, nodes) = (rank / PER_NODE, scene.job.nodes_of(&ranks));
            match scene.sim.rng.u8(..7) {
                0 => scene.put_any(rank),
                // A fence that times out, as a node stays away.
                1 => {
                    scene.put_any(rank);
                    nodes.iter().skip(1).for_each(|node| scene.enter(node, &ranks, Some(ms(50))));
                    assert_eq!(scene.settle(), 0);
                }
                // Another node fetches a value that is then taken back.
                2 => {
                    let read = Committed { data: None, last: false };
                    scene.sim.after(
                        ms(0),
                        scene.job.address(home),
                        Input::Committed(scene.job.proc(rank), read),
                    );
                    scene
                        .held
                        .entry(other_node)
                        .or_default()
                        .insert((rank, 0), b"passing".to_vec());
                    scene.settle();
                }
                // A fence with an older value is overtaken by one of all ranks.
                3 if ranks != scene.job.all_ranks() => {
                    scene.put_any(rank);
                    scene.enter(home, &ranks, None);
                    scene.settle();
                    scene.put_any(rank);
                    scene.fence(&scene.job.all_ranks(), &format!("seed {seed}, step {step}"));
                    // The next fence of all is entered before the older value arrives.
                    let all = scene.job.all_ranks();
                    scene.enter(home, &all, None);
                    scene.settle();
                    nodes
                        .iter()
                        .filter(|&node| node != home)
                        .for_each(|node| scene.enter(node, &ranks, None));
                    scene.settle();
                    (0..NODES).filter(|&it| it != home).for_each(|it| scene.enter(it, &all, None));
                    scene.settle();
                    scene.assert_held(&all, &format!("seed {seed}, step {step}"));
                }
                // The ranks of one node do not collect.
                4 => {
                    scene.put_any(rank);
                    scene.abstainer = Some(other_node);
                    nodes.iter().for_each(|node| scene.enter(node, &ranks, None));
                    scene.settle();
                    scene.abstainer = None;
                }
                _ => {
                    sent += scene.fence(&ranks, &format!("seed {seed}, step {step}"));
                    collected += (ranks.len() * nodes.len()) as usize;
                }
            }
        }
        scene.sim.assert_idle();
    }
    assert!(sent < collected * 3 / 4, "{sent} of {collected}");
}

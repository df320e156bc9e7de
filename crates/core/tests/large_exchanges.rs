//! Exchanges that travel in pieces. Times are the simulator's, and a failure names its seed.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use simulator::fence_data::noise;
use simulator::*;

/// The size of a node's data. Two of them make several pieces.
const SHARE: usize = 70_000;

/// A node's number, and then what does not compress.
fn share_of(node: u8) -> Vec<u8> {
    [vec![node], noise(node.into(), SHARE - 1)].concat()
}

/// The nodes whose shares make up `data`, each whole and once.
fn contributors(data: &[u8]) -> BTreeSet<u32> {
    assert!(data.chunks(SHARE).all(|share| share == share_of(share[0])));
    let nodes: BTreeSet<_> = data.chunks(SHARE).map(|share| share[0].into()).collect();
    assert_eq!(nodes.len() * SHARE, data.len());
    nodes
}

fn enter(sim: &mut Simulator, job: &JobMap, node: u32, timeout: Option<Duration>) {
    let request = arrival(&fence(job, None), share_of(node as u8), timeout);
    sim.within(ms(20), job.address(node), asking(1, request));
}

/// The data of each node's answer in an exchange of `share` bytes from each.
fn lengths_after_exchange(sim: &mut Simulator, nodes: u32, share: usize) -> Vec<usize> {
    let job = sim.start(job(1, IdSet::below(nodes), 1));
    for node in 0..nodes {
        let request = arrival(&fence(&job, None), noise(node.into(), share), None);
        sim.after(ms(0), job.address(node), asking(1, request));
    }
    let lengths = std::iter::from_fn(|| sim.next_effect()).filter_map(|(_, effect)| match effect {
        Effect::Answer(_, Ok(Reply::Gathered { data, .. })) => Some(data.expand().unwrap().len()),
        _ => None,
    });
    lengths.take(nodes as usize).collect()
}

#[test]
fn the_time_is_that_of_the_roots_link_however_deep_the_tree() {
    const FANOUT: usize = 8;
    const NODES: usize = 1 + 8 + 64 + 512;
    const TOTAL: usize = NODES * 8000;
    let mut sim = Simulator::new(0, Overlay::parse("kary:8", NODES as u32));
    (sim.latency_per_link, sim.bandwidth) = (Some(Duration::from_micros(100)), Some(1e9));
    assert_eq!(lengths_after_exchange(&mut sim, NODES as u32, TOTAL / NODES), [TOTAL; NODES]);
    let ratio = sim.now.as_secs_f64() / ((FANOUT * TOTAL) as f64 / 1e9);
    assert!((1.0..1.3).contains(&ratio), "{ratio}");
    assert!(sim.loads.values().all(|load| load.largest_message < 400_000));
}

#[test]
fn a_result_that_no_node_passes_on_is_not_cut_small() {
    const NODES: u32 = 16;
    let messages_at_root = |share: usize| {
        let mut sim = Simulator::new(0, Overlay::flat(NODES));
        assert_eq!(lengths_after_exchange(&mut sim, NODES, share), [share * 16; 16]);
        sim.loads.values().map(|load| load.messages).max()
    };
    assert_eq!(messages_at_root(64 << 10), messages_at_root(1));
}

#[test]
fn an_exchange_may_be_larger_than_any_message() {
    let share = wire::MAX_BYTES / 2 + 1;
    let mut sim = Simulator::new(0, Overlay::flat(2));
    assert_eq!(lengths_after_exchange(&mut sim, 2, share), [2 * share; 2]);
}

#[test]
fn nodes_that_time_out_among_the_pieces_get_all_data_at_their_next_try() {
    let mut timeouts = 0;
    for seed in 0..100 {
        let mut sim = Simulator::new(seed, Overlay::parse("kary:2", 9));
        let job = sim.start(job(1, IdSet::below(9), 1));
        for node in 0..9 {
            let timeout = ms(sim.rng.u64(10..100));
            enter(&mut sim, &job, node, Some(timeout));
        }
        let mut answered = 0;
        while let Some((at, effect)) = sim.next_effect() {
            match effect {
                Effect::Answer(_, Ok(Reply::Gathered { data, .. })) => {
                    let data = data.expand().unwrap();
                    assert_eq!(contributors(&data), (0..9).collect(), "seed {seed}");
                    answered += 1;
                }
                Effect::Answer(_, answer) => {
                    assert_eq!(answer, Err(Refusal::Timeout));
                    timeouts += 1;
                    enter(&mut sim, &job, at.node, None);
                }
                _ => {}
            }
        }
        assert_eq!(answered, 9, "seed {seed}");
        sim.assert_idle();
    }
    assert!(timeouts > 20, "only {timeouts} attempts timed out");
}

/// With none, libpmix fetches each rank's data when it is asked for.
#[test]
fn a_survivor_of_a_loss_among_the_pieces_gets_all_data_or_none() {
    let mut with_none = 0;
    for seed in 0..200 {
        let mut sim = Simulator::new(seed, Overlay::parse("kary:2", 9));
        (sim.latency_per_link, sim.bandwidth) = (Some(ms(1)), Some(2e7));
        let job = sim.start(JobMap { fault_tolerant: true, ..job(1, IdSet::below(9), 1) });
        for node in 0..9 {
            sim.after(ms(0), job.address(node), Input::Connected(job.proc(node)));
            enter(&mut sim, &job, node, None);
        }
        let (doomed, delay) = (sim.rng.u32(1..4), ms(sim.rng.u64(..160)));
        sim.lose(delay, &job, doomed);
        let mut answers = BTreeMap::new();
        for (at, effect) in sim.run_for(ms(5000)) {
            if let Effect::Answer(_, Ok(Reply::Gathered { data, .. })) = effect {
                let data = data.expand().unwrap();
                answers.insert(at.node, contributors(&data));
            }
        }
        let survivors: BTreeSet<_> = (0..9).filter(|&node| node != doomed).collect();
        for node in &survivors {
            assert!(
                answers[node].is_empty() || answers[node].is_superset(&survivors),
                "seed {seed}"
            );
            with_none += usize::from(answers[node].is_empty());
        }
    }
    assert!(with_none > 20, "only {with_none} survivors missed pieces");
}

//! Fault-tolerant jobs, under seeded message orders and deaths. A failure names its seed.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use simulator::*;

/// A job whose ranks have all connected.
fn tolerant_job(seed: u64, nodes: u32, per_node: u32) -> (Simulator, Arc<JobMap>) {
    let mut sim = Simulator::new(seed, Overlay::parse("kary:2", nodes));
    let job = sim.start(JobMap { fault_tolerant: true, ..job(1, IdSet::below(nodes), per_node) });
    for rank in job.all_ranks().iter() {
        sim.after(ms(0), job.address_of(rank).unwrap(), Input::Connected(job.proc(rank)));
    }
    (sim, job)
}

#[test]
fn survivors_complete_every_fence_in_step_whenever_nodes_are_lost() {
    const FENCES: u64 = 4;
    for seed in 0..500 {
        let nodes = 3 + seed as u32 % 12;
        let (mut sim, job) = tolerant_job(seed, nodes, 1);
        let enter = |number| asking(number, arrival(&fence(&job, None), "", None));
        (0..nodes).for_each(|node| sim.within(ms(20), job.address(node), enter(1)));
        let doomed: BTreeMap<u32, _> =
            (0..3).map(|_| (sim.rng.u32(1..nodes), ms(sim.rng.u64(..200)))).collect();
        doomed.iter().for_each(|(&node, &delay)| sim.lose(delay, &job, node));

        let (mut entered, mut done) = (vec![1; nodes as usize], vec![0; nodes as usize]);
        let mut told = vec![Vec::new(); nodes as usize];
        let survivors = || (0..nodes).filter(|node| !doomed.contains_key(node)).map(|n| n as usize);
        while let Some((at, effect)) = sim.next_effect().filter(|_| sim.now < ms(5000)) {
            let node = at.node as usize;
            match effect {
                Effect::Answer(number, answer) => {
                    assert!(answer.is_ok(), "seed {seed}: {answer:?}");
                    assert!(survivors().all(|other| entered[other] >= number), "seed {seed}");
                    done[node] = number;
                    if number < FENCES {
                        entered[node] = number + 1;
                        sim.within(ms(10), at, enter(number + 1));
                    }
                }
                Effect::Notify(Notification::Death { dead: proc, .. }) => {
                    told[node].push(proc.rank)
                }
                Effect::Fail(Failure { note, .. }) => panic!("seed {seed}: {note}"),
                _ => {}
            }
        }
        for node in survivors() {
            told[node].sort();
            assert_eq!(done[node], FENCES, "seed {seed}, node {node}");
            assert!(told[node].iter().eq(doomed.keys()), "seed {seed}: {:?}", told[node]);
        }
    }
}

#[test]
fn a_get_from_a_rank_that_had_finished_before_its_node_was_lost_is_refused() {
    let (mut sim, job) = tolerant_job(0, 2, 1);
    sim.after(ms(1), job.address(1), Input::Finalized(job.proc(1)));
    sim.after(ms(1), job.address(1), Input::Exited(job.proc(1), Ending::Code(0)));
    sim.lose(ms(100), &job, 1);
    let get = Request::Fetch { target: Proc { job: job.name, rank: 1 }, key: None, timeout: None };
    sim.after(ms(500), job.leader(), asking(1, get));
    let mut effects = std::iter::from_fn(|| sim.next_effect());
    assert!(effects.any(|(_, effect)| effect == Effect::Answer(1, Err(Refusal::Unreachable))));
}

#[test]
fn a_death_is_announced_even_if_it_is_reported_with_an_older_one() {
    let (mut sim, job) = tolerant_job(0, 1, 3);
    sim.after(ms(1), job.leader(), Input::Dropped(job.proc(0), None));
    for input in [
        Input::Connected(job.proc(0)),
        Input::Dropped(job.proc(0), None),
        Input::Dropped(job.proc(1), None),
    ] {
        sim.after(ms(1000), job.leader(), input);
    }
    let dead = std::iter::from_fn(|| sim.next_effect()).filter_map(|(_, effect)| match effect {
        Effect::Notify(Notification::Death { dead: proc, .. }) => Some(proc.rank),
        _ => None,
    });
    assert_eq!(dead.collect::<BTreeSet<_>>(), [0, 1].into());
}

#[test]
fn a_signal_is_answered_by_its_targets_whichever_other_nodes_are_lost_or_silent() {
    for (targets, answer) in [
        (Some("1-2"), Ok(Reply::Done)),
        (Some("2-3"), Ok(Reply::Done)),
        (Some("3"), Err(Refusal::NotFound)),
        (Some("2,4"), Err(Refusal::Timeout)),
        (None, Err(Refusal::Timeout)),
    ] {
        let (mut sim, job) = tolerant_job(0, 5, 1);
        (0..5)
            .for_each(|rank| sim.after(ms(0), job.address(rank), Input::Forked(job.proc(rank), 7)));
        sim.lose(ms(10), &job, 3);
        sim.run_for(ms(1000));
        sim.nodes.remove(&job.address(4));
        let targets = targets.map(|ranks| ranks.parse::<IdSet>().unwrap());
        let request =
            Request::Signal { targets: fence(&job, targets.as_ref()).members, signal: 10 };
        sim.after(ms(0), job.leader(), asking(1, request));
        let effects = sim.run_for(ms(9000));
        assert!(effects.contains(&(job.leader(), Effect::Answer(1, answer))), "{targets:?}");
        let signalled =
            effects.iter().filter(|(_, effect)| matches!(effect, Effect::Signal { .. }));
        let living = targets.unwrap_or(job.all_ranks()).intersection(&IdSet::below(3));
        assert_eq!(signalled.map(|(node, _)| node.node).collect::<IdSet>(), living);
    }
}

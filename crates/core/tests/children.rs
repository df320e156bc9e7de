//! Jobs spawned inside their parent, under seeded message orders. A failure names its seed.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use flux_pmix_core::job::mapping::{MapBy, Mapping};

use simulator::*;

const CORES: u32 = 3;

/// One rank on each node.
fn parent(seed: u64, nodes: u32, fault_tolerant: bool) -> (Simulator, Arc<JobMap>) {
    let mut sim = Simulator::new(seed, Overlay::parse("kary:2", nodes));
    (sim.cores, sim.options.spawn) = (CORES, SpawnMode::Inside);
    let job = sim.start(JobMap { fault_tolerant, ..job(1, IdSet::below(nodes), 1) });
    (sim, job)
}

/// Its ranks are dealt out to the nodes.
fn spawn(parent: Proc, ranks: u32) -> Request {
    let mapping = Mapping { map_by: MapBy::Node, ..Mapping::default() };
    simulator::spawn(parent, vec![App { ranks: IdSet::below(ranks), mapping, ..App::default() }])
}

fn exit(job: Namespace, rank: u32, ending: Ending) -> Input {
    Input::Exited(Proc { job, rank }, ending)
}

#[test]
fn concurrent_spawns_all_run_and_never_share_a_core() {
    for seed in 0..200 {
        let (mut sim, job) = parent(seed, 5, false);
        for ticket in 0..12 {
            let (rank, size) = (sim.rng.u32(..5), sim.rng.u32(1..=10));
            sim.within(
                ms(200),
                job.address(rank),
                asking(ticket, spawn(Proc { job: job.name, rank }, size)),
            );
        }
        let (mut busy_until, mut spawned) = (BTreeMap::<Address, Vec<_>>::new(), 0);
        while let Some((node, effect)) = sim.next_effect() {
            match effect {
                Effect::AddJob(child, _) => {
                    let busy = busy_until.entry(node).or_default();
                    busy.retain(|&until| until > sim.now);
                    for rank in child.map.ranks_on(node.node).iter() {
                        let lifetime = ms(sim.rng.u64(1..100));
                        busy.push(sim.now + lifetime);
                        sim.after(lifetime, node, exit(child.map.name, rank, Ending::Code(0)));
                    }
                    assert!(busy.len() < CORES as usize, "seed {seed}");
                }
                Effect::Answer(_, Ok(Reply::Spawned(_))) => spawned += 1,
                Effect::Answer(..) | Effect::Log(..) | Effect::Fail(_) => {
                    panic!("seed {seed}: {effect:?}")
                }
                _ => {}
            }
        }
        assert_eq!(spawned, 12, "seed {seed}");
        sim.assert_idle();
    }
}

/// A child of one rank on each node, once it runs.
fn start_child(sim: &mut Simulator, job: &JobMap, spawner: u32) -> Namespace {
    let request = spawn(Proc { job: job.name, rank: spawner }, job.size());
    sim.after(ms(0), job.address(spawner), asking(0, request));
    loop {
        if let (_, Effect::Answer(_, answer)) = sim.next_effect().unwrap() {
            let Ok(Reply::Spawned(name)) = answer else { panic!("{answer:?}") };
            return name;
        }
    }
}

#[test]
fn one_upcall_for_the_ranks_of_both_jobs_gets_one_answer() {
    for seed in 0..100 {
        let (mut sim, job) = parent(seed, 6, false);
        let mut members = Members::default();
        [job.name, start_child(&mut sim, &job, 3)]
            .into_iter()
            .for_each(|job| members.add(job, None));
        let connect = arrival(&Collective { kind: Kind::Connect, members }, "", None);
        (0..6).for_each(|node| sim.within(ms(50), job.address(node), asking(1, connect.clone())));
        let mut answered: Vec<_> = sim
            .run_for(ms(1000))
            .into_iter()
            .filter_map(|(node, effect)| match effect {
                Effect::Answer(1, answer) => Some(answer.map(|_| node.node).unwrap()),
                _ => None,
            })
            .collect();
        answered.sort();
        assert_eq!(answered, [0, 1, 2, 3, 4, 5], "seed {seed}");
    }
}

#[test]
fn a_child_is_killed_and_gives_its_cores_back_when_the_node_that_spawned_it_is_lost() {
    for seed in 0..100 {
        let (mut sim, job) = parent(seed, 4, true);
        let child = start_child(&mut sim, &job, 3);
        sim.lose(ms(10), &job, 3);
        let mut killed = IdSet::default();
        while let Some((node, effect)) = sim.next_effect() {
            if matches!(effect, Effect::Signal { signal: libc::SIGKILL, .. }) {
                killed.insert(node.node);
                // The spawning node came first, and so had rank 0.
                sim.after(ms(0), node, exit(child, node.node + 1, Ending::Signal(9)));
            }
        }
        assert_eq!(killed, IdSet::below(3), "seed {seed}");
        sim.nodes.remove(&job.address(3));
        sim.assert_idle();
    }
}

/// A child that does not fit is queued inside and with the host at once.
#[test]
fn in_auto_mode_each_child_starts_once_inside_or_as_a_job() {
    let mut ways = [0, 0];
    for seed in 0..200 {
        let mut sim = Simulator::new(seed, Overlay::parse("kary:2", 3));
        (sim.cores, sim.options.spawn) = (CORES, SpawnMode::Auto);
        let job = sim.start(job(1, IdSet::below(3), 1));
        for ticket in 0..8 {
            let (rank, size) = (sim.rng.u32(..3), sim.rng.u32(1..=8));
            sim.within(ms(500), job.address(rank), asking(ticket, spawn(job.proc(rank), size)));
        }
        let (mut inside, mut submitted, mut spawned) =
            (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        while let Some((node, effect)) = sim.next_effect() {
            match effect {
                Effect::AddJob(child, _) => {
                    inside.insert(child.map.name);
                    for rank in child.local_ranks().iter() {
                        let lifetime = ms(sim.rng.u64(1..700));
                        sim.after(lifetime, node, exit(child.map.name, rank, Ending::Code(0)));
                    }
                }
                Effect::Submit(child) => assert!(submitted.insert(child.origin.name)),
                Effect::Withdraw(name) => assert!(submitted.remove(&name)),
                Effect::Answer(_, Ok(Reply::Spawned(name))) => {
                    assert!(spawned.insert(name));
                    if let Some(child) = sim.job_named(name) {
                        let exits = child
                            .all_ranks()
                            .iter()
                            .map(|rank| exit(name, rank, Ending::Code(0)))
                            .collect::<Vec<_>>();
                        exits
                            .into_iter()
                            .for_each(|input| sim.after(ms(50), child.leader(), input));
                    }
                }
                Effect::Answer(..) | Effect::Fail(_) => panic!("seed {seed}: {effect:?}"),
                _ => {}
            }
        }
        assert!(spawned.len() == 8 && inside.is_disjoint(&submitted), "seed {seed}");
        assert_eq!(&inside | &submitted, spawned, "seed {seed}");
        ways = [ways[0] + inside.len(), ways[1] + submitted.len()];
        sim.assert_idle();
    }
    assert!(ways.iter().all(|&count| count > 100), "{ways:?}");
}

#[test]
fn a_child_inside_gets_the_exit_timer_that_flux_runs_for_its_parent() {
    let mut sim = Simulator::new(0, Overlay::flat(2));
    (sim.cores, sim.options.spawn) = (CORES, SpawnMode::Inside);
    sim.rules.exit_timeout = Some(ExitTimeout::AfterAnyRank(ms(5000)));
    let job = sim.start(job(1, IdSet::below(2), 1));
    let child = start_child(&mut sim, &job, 0);
    sim.after(ms(0), job.address(1), Input::Exited(job.proc(1), Ending::Code(0)));
    sim.after(ms(0), job.address(1), exit(child, 1, Ending::Code(0)));
    let terminated =
        Effect::Signal { pids: vec![pid_of(Proc { job: child, rank: 0 })], signal: libc::SIGTERM };
    let is_terminated = |effects: Vec<(Address, Effect)>| {
        assert!(effects.iter().all(|(_, effect)| !matches!(effect, Effect::Fail(_))));
        effects.iter().any(|(_, effect)| *effect == terminated)
    };
    assert!(!is_terminated(sim.run_for(ms(4900))) && is_terminated(sim.run_for(ms(200))));
}

/// The signals that a child's rank on node 1 gets, if the child is spawned at 100 ms. That node gets
/// `inputs`, each at its time in milliseconds.
fn signals_to_child(seed: u64, inputs: Vec<(u64, Input)>) -> Vec<i32> {
    let (mut sim, job) = parent(seed, 2, false);
    inputs.into_iter().for_each(|(time, input)| sim.after(ms(time), job.address(1), input));
    sim.after(ms(100), job.leader(), asking(0, spawn(job.proc(0), 2)));
    let signals = sim.run_for(ms(60_000)).into_iter().filter_map(|(_, effect)| match effect {
        Effect::Signal { pids, signal } if !pids.is_empty() => Some(signal),
        _ => None,
    });
    signals.collect()
}

#[test]
fn a_child_that_starts_after_the_signal_gets_it_once_when_the_ranks_beside_it_have_ended() {
    use libc::{SIGALRM, SIGINT};
    let at = |time, signal| (time, Input::Signal { signal, terminates: true });
    let own = job(1, IdSet::below(2), 1).name;
    let ends = |time| (time, exit(own, 1, Ending::Signal(SIGALRM as u8)));
    for seed in 0..20 {
        let signals = |inputs| signals_to_child(seed, inputs);
        assert_eq!(signals(vec![at(0, SIGALRM), ends(900)]), [SIGALRM]);
        assert_eq!(signals(vec![at(0, SIGALRM), ends(10)]), [SIGALRM]);
        assert_eq!(signals(vec![at(800, SIGALRM), ends(900)]), [SIGALRM]);
        assert_eq!(signals(vec![at(0, SIGINT)]), [0; 0], "the parent has caught it");
        assert_eq!(signals(vec![at(0, SIGINT), ends(30_000)]), [0; 0], "the job has outlived it");
    }
}

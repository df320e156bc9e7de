//! Jobs spawned inside their parent, under seeded message orders. A failure names its seed.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::collections::BTreeMap;
use std::sync::Arc;

use flux_pmix::job::mapping::{MapBy, Mapping};
use flux_pmix::job::spawn::{Directives, Spawn};
use flux_pmix::job::{
    Address, Allocation, App, Collective, Ending, IdSet, JobMap, Kind, Members, Namespace, Proc,
    Reply, Request, SpawnMode,
};
use flux_pmix::protocol::{Effect, Input, Overlay};
use simulator::{Simulator, arrival, job, ms};

const CORES: u32 = 3;

/// One rank on each node.
fn parent(seed: u64, nodes: u32, fault_tolerant: bool) -> (Simulator, Arc<JobMap>) {
    let mut sim = Simulator::new(seed, Overlay::parse("kary:2", nodes));
    let job = sim.start(JobMap { fault_tolerant, ..job(1, IdSet::below(nodes), 1) });
    for protocol in sim.nodes.values_mut() {
        let nodes = job.hosts.iter().map(|host| (host.clone(), CORES)).collect();
        protocol.set_spawning(SpawnMode::Inside, Allocation { nodes, cores_per_rank: 1 });
    }
    (sim, job)
}

fn spawn(parent: Proc, ranks: u32) -> Request {
    let apps = vec![App { ranks: IdSet::below(ranks), ..App::default() }];
    let mappings = vec![Mapping { map_by: MapBy::Node, ..Mapping::default() }];
    Request::DirectedSpawn(
        Spawn { parent, apps, hosts: Vec::new() },
        Directives { mappings, ..Directives::default() },
    )
}

fn exit(job: Namespace, rank: u32, ending: Ending) -> Input {
    Input::Of(job, Box::new(Input::Exited(rank, ending)))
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
                Input::Request(ticket, spawn(Proc { job: job.name, rank }, size)),
            );
        }
        let (mut busy_until, mut spawned) = (BTreeMap::<Address, Vec<_>>::new(), 0);
        while let Some((node, effect)) = sim.next_effect() {
            match effect {
                Effect::StartInside(child) => {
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
                Effect::Answer(..) | Effect::Log(..) | Effect::Fail { .. } => {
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
    sim.after(ms(0), job.address(spawner), Input::Request(0, request));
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
        (0..6).for_each(|node| {
            sim.within(ms(50), job.address(node), Input::Request(1, connect.clone()))
        });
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
            if matches!(effect, Effect::Of(_, signal) if *signal == Effect::Signal(libc::SIGKILL)) {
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

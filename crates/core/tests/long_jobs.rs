//! What is over leaves nothing behind. This file has one test, as it measures the whole heap.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::alloc::System;
use std::sync::Arc;
use std::time::Duration;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use simulator::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Open MPI's time limit for a connect.
const LONG: Option<Duration> = Some(Duration::from_secs(600));

fn allocated() -> isize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated as isize - stats.bytes_deallocated as isize
}

/// Lets 50 ms pass, in which all messages arrive. Returns the job that was spawned, if any.
fn settle(sim: &mut Simulator) -> Option<Origin> {
    let mut spawned = None;
    for (_, effect) in sim.run_for(ms(50)) {
        match effect {
            Effect::Submit(child) => spawned = Some(child.origin),
            Effect::Answer(ticket, answer) => assert!(answer.is_ok(), "{ticket}: {answer:?}"),
            Effect::Fail(Failure { note, .. }) => panic!("{note}"),
            _ => {}
        }
    }
    spawned
}

/// A session with a group, a get and a query, in which the second rank spawns a child and meets it.
fn one_round(sim: &mut Simulator, parent: &Arc<JobMap>, round: u64) {
    let mut tickets = round * 100..;
    let mut ask = |sim: &mut Simulator, node: Address, request| {
        sim.after(ms(0), node, asking(tickets.next().unwrap(), request))
    };
    let (spawner, rank) = (parent.address(1), Proc { job: parent.name, rank: 1 });
    for node in 0..2 {
        let group =
            Collective { kind: Kind::Group(format!("group {round}")), ..fence(parent, None) };
        sim.after(ms(0), parent.address(node), Input::Connected(parent.proc(node)));
        ask(sim, parent.address(node), arrival(&group, "", LONG));
    }
    ask(sim, spawner, Request::Query(Query::ProcTable { job: None, this_node_only: false }));
    let port = format!("port-{round:09}");
    let variables = [("OMPI_PARENT_PORT".into(), port.clone())].into();
    let apps = vec![App { ranks: IdSet::one(0), variables, ..App::default() }];
    ask(sim, spawner, spawn(rank, apps));
    let name = settle(sim).unwrap().name;
    let child = sim.job_named(name).unwrap();

    let mut members = Members::default();
    [parent.name, name]
        .into_iter()
        .for_each(|job| members.add(job, (job == parent.name).then_some(1)));
    let sides = [
        (spawner, rank, ["accept", "connect"]),
        (child.leader(), Proc { job: name, rank: 0 }, ["connect", "accept"]),
    ];
    for (node, proc, [mine, theirs]) in sides {
        ask(sim, node, publish(proc, &format!("{port}:{mine}"), Persistence::FirstRead));
        let mut lookup = look_up(proc, &format!("{port}:{theirs}"), 1);
        if let Request::Names(NameRequest::Lookup(lookup)) = &mut lookup {
            lookup.timeout = LONG;
        }
        ask(sim, node, lookup);
    }
    for kind in [Kind::Connect, Kind::Fence] {
        for (node, ..) in sides {
            ask(
                sim,
                node,
                arrival(&Collective { kind: kind.clone(), members: members.clone() }, "", LONG),
            );
        }
        settle(sim);
    }
    sim.after(ms(0), child.leader(), Input::Exited(child.proc(0), Ending::Code(0)));
    (0..2).for_each(|node| {
        sim.after(ms(0), parent.address(node), Input::Finalized(parent.proc(node)))
    });
    settle(sim);
    assert!(sim.job_named(name).is_none());
}

#[test]
fn a_job_does_not_grow_with_the_sessions_lookups_and_spawns_that_are_over() {
    [false, true].into_iter().for_each(runs_long);
}

fn runs_long(fault_tolerant: bool) {
    let mut sim = Simulator::new(0, Overlay::flat(2));
    (sim.max_latency, sim.options.stall_warning) = (ms(2), Duration::MAX);
    let parent = sim.start(JobMap { fault_tolerant, ..job(1, IdSet::below(2), 1) });
    // The first rounds fill what is remembered up to a limit.
    (0..4500).for_each(|round| one_round(&mut sim, &parent, round));
    let before = allocated();
    (4500..7500).for_each(|round| one_round(&mut sim, &parent, round));
    let grown = allocated() - before;
    assert!(grown < 3000 * 8, "{grown} bytes more after 3000 rounds");
    sim.run_for(ms(10_000));
    sim.assert_idle();
}

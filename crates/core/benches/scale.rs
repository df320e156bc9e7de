//! Runs the real protocol for 1,000 and 10,000 simulated nodes of 100 ranks, and counts its costs.
#![allow(clippy::unwrap_used)]

#[path = "../tests/simulator/mod.rs"]
mod simulator;

use std::alloc::System;
use std::time::Duration;

use bytes::Bytes;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use simulator::fence_data::noise;
use simulator::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const PER_NODE: u32 = 100;

/// Every node holds all ranks' data after an exchange, and here all nodes share one machine.
const BYTES_PER_RANK: usize = 8;

fn live_bytes() -> isize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated as isize - stats.bytes_deallocated as isize
}

/// The requests that the node of this number makes.
fn requests(operation: &str, job: &JobMap, node: u32) -> Vec<Request> {
    let from_next_node = |rank| Request::Fetch {
        target: Proc { job: job.name, rank: (rank + PER_NODE) % job.size() },
        key: None,
        timeout: None,
    };
    match operation {
        "barrier" => vec![arrival(&fence(job, None), "", None)],
        "exchange" => {
            vec![arrival(
                &fence(job, None),
                noise(node.into(), BYTES_PER_RANK * PER_NODE as usize),
                None,
            )]
        }
        _ => job.ranks_on(node).iter().map(from_next_node).collect(),
    }
}

fn measure(nodes: u32, operation: &str) {
    let mut sim = Simulator::new(0, Overlay::parse("kary:32", nodes));
    sim.latency_per_link = Some(ms(1));
    sim.meter = live_bytes;
    let before = live_bytes();
    let job = job(1, IdSet::below(nodes), PER_NODE);
    let map_bytes = live_bytes() - before;
    let job = sim.start(job);
    let at_rest = map_bytes + (live_bytes() - before - map_bytes) / nodes as isize;

    let mut owed = 0;
    for node in 0..nodes {
        for (ticket, request) in (0..).zip(requests(operation, &job, node)) {
            sim.after(ms(0), job.address(node), asking(ticket, request));
            owed += 1;
        }
    }
    while owed > 0 {
        match sim.next_effect().unwrap() {
            (_, Effect::Answer(_, answer)) => owed -= answer.map(|_| 1).unwrap(),
            (at, Effect::ReadCommitted { proc, .. }) => {
                let read =
                    Committed { data: Some(Bytes::from_static(&[0; BYTES_PER_RANK])), last: false };
                sim.after(ms(0), at, Input::Committed(proc, read));
            }
            _ => {}
        }
    }
    let most =
        |measure: fn(&simulator::Load) -> u64| sim.loads.values().map(measure).max().unwrap();
    println!(
        "| {nodes} | {operation} | {} | {} | {} kB | {} kB | {} kB |",
        sim.now.as_millis(),
        most(|load| load.messages),
        most(|load| load.bytes) / 1000,
        at_rest / 1000,
        most(|load| load.peak_memory as u64) / 1000,
    );
}

/// A rank's 102 bytes as Open MPI puts them over UCX and TCP: all but three short fields repeat. As
/// `noise` they are of no known form and do not compress, so they are sent as libpmix gives them.
fn address(rank: Rank, is_noise: bool) -> Vec<u8> {
    let (mut value, own) = (noise(0, 84), noise(rank.into(), 102));
    [10, 40, 70].into_iter().for_each(|at| value[at..at + 6].copy_from_slice(&own[at..at + 6]));
    if is_noise { own } else { fence_data::of_rank(rank, &[value], false) }
}

/// The three fences of `MPI_Init` and the one of `MPI_Finalize`, of which the first and third collect.
/// Nodes reach the first over 5 s, at brokers whose links carry 25 Gbit/s.
fn model_start(overlay: &str, nodes: u32, fanout: u32, is_noise: bool) {
    const BANDWIDTH: f64 = 25e9 / 8.0;
    const ARRIVALS: Duration = Duration::from_secs(5);
    let mut sim = Simulator::new(0, Overlay::parse(overlay, nodes));
    (sim.latency_per_link, sim.bandwidth) = (Some(Duration::from_micros(100)), Some(BANDWIDTH));
    sim.options.stall_warning = Duration::MAX;
    let job = sim.start(job(1, IdSet::below(nodes), 1_000_000 / nodes));
    let what = fence(&job, None);
    let addresses = |node| {
        let ranks: Vec<_> =
            job.ranks_on(node).iter().flat_map(|it| address(it, is_noise)).collect();
        fence_data::of_node(&ranks, false)
    };
    let mut last_arrival = Duration::ZERO;
    for node in 0..nodes {
        let delay = ARRIVALS.mul_f64(sim.rng.f64());
        last_arrival = last_arrival.max(delay);
        sim.after(delay, job.address(node), asking(0, arrival(&what, addresses(node), None)));
    }
    let (mut completed, mut owed, mut result_bytes) = (vec![0; nodes as usize], 4 * nodes, 0);
    while owed > 0 {
        let (at, Effect::Answer(_, answer)) = sim.next_effect().unwrap() else { continue };
        let Ok(Reply::Gathered { data, .. }) = answer else { panic!("{answer:?}") };
        result_bytes += if at == job.leader() { data.size() } else { 0 };
        owed -= 1;
        completed[at.node as usize] += 1;
        let (ticket, data) = match completed[at.node as usize] {
            2 => (2, addresses(at.node)),
            4 => continue,
            count => (count, Vec::new()),
        };
        sim.after(ms(0), at, asking(ticket, arrival(&what, data, None)));
    }
    let busiest = sim.loads.values().max_by_key(|load| load.bytes).unwrap();
    let exchange = (sim.now - last_arrival).as_secs_f64();
    let floor = f64::from(fanout) * result_bytes as f64 / BANDWIDTH;
    println!(
        "| `{overlay}` | {nodes} | {} | {exchange:.3} s | {floor:.3} s | {:.2} | {} MB |",
        if is_noise { "as given" } else { "once, compressed" },
        exchange / floor,
        busiest.bytes / 1_000_000,
    );
}

fn main() {
    println!("| Overlay | Nodes | Addresses | After the last rank | Floor | Ratio | Traffic |");
    println!("|---|---|---|---|---|---|---|");
    // On a flat overlay of 10,000 nodes the start takes minutes, and simulating the waits far longer.
    let shapes = [("kary:0", 1000, 999), ("kary:32", 10_000, 32), ("kary:2", 10_000, 2)];
    for (overlay, nodes, fanout) in shapes {
        for is_noise in [true, false] {
            model_start(overlay, nodes, fanout, is_noise);
        }
    }
    println!();
    println!(
        "| Nodes | Operation | Hops | Messages | Traffic | Memory at rest | More at the peak |"
    );
    println!("|---|---|---|---|---|---|---|");
    for nodes in [1000, 10_000] {
        ["barrier", "exchange", "fetch"]
            .into_iter()
            .for_each(|operation| measure(nodes, operation));
    }
}

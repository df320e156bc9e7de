//! A job that is not known to use PMIx, whose nodes leave as soon as their own ranks have ended.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use simulator::*;

fn start(seed: u64, nodes: u32) -> (Simulator, Arc<JobMap>) {
    let mut sim = Simulator::new(seed, Overlay::parse("kary:2", nodes));
    sim.activation = Activation::Standby;
    sim.rules.exit_timeout = Some(ExitTimeout::AfterUnfinishedRank(ms(30_000)));
    let job = sim.start(job(1, IdSet::below(nodes), 1));
    (sim, job)
}

#[test]
fn a_job_that_never_connects_costs_one_message_for_each_node_however_it_ends() {
    let (mut sim, job) = start(0, 100);
    for rank in 0..100 {
        let ending = [Ending::Code(0), Ending::Signal(9), Ending::Signal(11)][rank as usize % 3];
        sim.within(ms(5000), job.address(rank), Input::Exited(job.proc(rank), ending));
    }
    let effects = sim.run_for(ms(100_000));
    let is_to_leader =
        |effect: &Effect| matches!(effect, Effect::Send { to, .. } if *to == [job.leader()]);
    assert!(effects.iter().all(|(_, effect)| is_to_leader(effect)), "{effects:?}");
    assert_eq!(effects.len(), 99);
}

#[test]
fn its_exit_timer_is_the_hosts_until_a_rank_connects() {
    let (mut sim, job) = start(0, 3);
    sim.after(ms(0), job.address(2), Input::Exited(job.proc(2), Ending::Code(0)));
    assert!(!sim.run_for(ms(60_000)).iter().any(|(_, effect)| matches!(effect, Effect::Fail(_))));
    assert!(!sim.nodes[&job.leader()].runs_exit_timer());
    sim.after(ms(0), job.address(1), Input::Serving(5, "libpmix.so".into()));
    sim.run_for(ms(100));
    assert!(sim.nodes[&job.leader()].runs_exit_timer());
}

/// Some nodes' ranks exit unconnected, at any time around the others' first connections.
#[test]
fn whenever_nodes_leave_the_others_finish_or_hear_who_is_missing() {
    for seed in 0..400 {
        let (mut sim, job) = start(seed, 12);
        let idle: IdSet = (0..11).filter(|_| sim.rng.u8(..3) == 0).collect();
        let (users, needs_all) =
            (job.all_ranks().without(&idle), seed % 2 == 0 && !idle.is_empty());
        for rank in job.all_ranks().iter() {
            let (node, proc, time) = (job.address(rank), job.proc(rank), ms(sim.rng.u64(..60)));
            if idle.contains(rank) {
                sim.after(time, node, Input::Exited(proc, Ending::Code(0)));
                continue;
            }
            sim.after(time, node, Input::Serving(5, "libpmix.so".into()));
            sim.after(time, node, Input::Connected(proc));
            let what = fence(&job, Some(&users).filter(|_| !needs_all));
            sim.rank_enters(time, &job, rank, &what, Bytes::new());
        }
        let (mut held, mut failure) = (BTreeSet::new(), None);
        while let Some((node, effect)) = sim.next_effect().filter(|_| sim.now < ms(2000)) {
            let proc = job.proc(node.node);
            match effect {
                Effect::Engage => assert!(held.insert(node)),
                Effect::Release => _ = held.remove(&node),
                // A node that is not held has said all that it will.
                Effect::Send { .. } if !held.contains(&node) && node != job.leader() => {
                    _ = sim.nodes.remove(&node)
                }
                Effect::Answer(_, Ok(_)) => {
                    sim.after(ms(0), node, Input::Finalized(proc));
                    sim.after(ms(0), node, Input::Exited(proc, Ending::Code(0)));
                }
                Effect::Fail(Failure { note, .. }) => failure = Some(note),
                _ => {}
            }
        }
        match failure {
            Some(note) => {
                assert!(needs_all && note.contains("before PMIx_Init"), "seed {seed}: {note}")
            }
            None => assert!(!needs_all && held.is_empty(), "seed {seed}: {held:?}"),
        }
    }
}

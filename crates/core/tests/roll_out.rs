//! A job that is known to use PMIx, on nodes of which some have no plugin.
#![allow(clippy::unwrap_used)]

mod simulator;

use bytes::Bytes;

use simulator::*;

/// The ranks on the nodes with a plugin either end at once, or connect and enter a fence of all. Returns
/// those nodes, the ones that have been released, and the first failure.
fn outcome(seed: u64, uses_pmix: bool) -> (IdSet, IdSet, Option<String>) {
    let mut sim = Simulator::new(seed, Overlay::parse("kary:2", 12));
    let job = sim.start(job(1, IdSet::below(12), 1));
    let (first, last) = (sim.rng.u32(..6), sim.rng.u32(6..12));
    let served: IdSet =
        (0..12).filter(|&node| node == last || node != first && sim.rng.bool()).collect();
    sim.nodes.retain(|node, _| served.contains(node.node));
    for rank in served.iter() {
        let (node, proc, time) = (job.address(rank), job.proc(rank), ms(sim.rng.u64(..60)));
        if uses_pmix {
            sim.after(time, node, Input::Connected(proc));
            sim.rank_enters(time, &job, rank, &fence(&job, None), Bytes::new());
        } else {
            sim.after(time, node, Input::Exited(proc, Ending::Code(0)));
        }
    }
    let (mut released, mut failure) = (IdSet::default(), None);
    while let Some((node, effect)) = sim.next_effect().filter(|_| sim.now < ms(2000)) {
        match effect {
            Effect::Probe(other) if !served.contains(other.node) => {
                sim.within(ms(10), node, Input::Probed(other, None))
            }
            Effect::Release => released.insert(node.node),
            Effect::Fail(Failure { note, .. }) => failure = failure.or(Some(note)),
            _ => {}
        }
    }
    assert!(sim.nodes.get(&job.leader()).is_none_or(|leader| !leader.runs_exit_timer()));
    (served, released, failure)
}

#[test]
fn if_no_rank_connects_every_node_is_let_go() {
    for seed in 0..300 {
        let (served, released, failure) = outcome(seed, false);
        assert_eq!((released, failure), (served, None), "seed {seed}");
    }
}

#[test]
fn ranks_that_wait_for_one_without_a_server_are_ended_with_that_cause() {
    for seed in 0..300 {
        let (served, _, failure) = outcome(seed, true);
        let cause = if served.contains(0) { "flux-pmix does not run there" } else { "first node" };
        assert!(
            failure.as_ref().is_some_and(|note| note.contains(cause)),
            "seed {seed}: {failure:?}"
        );
    }
}

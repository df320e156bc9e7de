//! Which rank a job's end is put down to, and when there is to be none.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::sync::Arc;

use flux_pmix::job::{Ending, IdSet, JobMap};
use flux_pmix::protocol::{Effect, Input, Overlay, wire};
use simulator::{Simulator, arrival, fence, job, ms};

fn three_ranks() -> (Simulator, Arc<JobMap>) {
    let mut sim = Simulator::new(0, Overlay::flat(3));
    let job = sim.start(job(1, IdSet::below(3), 1));
    (sim, job)
}

fn failure_within(sim: &mut Simulator, milliseconds: u64) -> Option<(u8, String)> {
    sim.run_for(ms(milliseconds)).into_iter().find_map(|(_, effect)| match effect {
        Effect::Fail { status, note } => Some((status, note)),
        _ => None,
    })
}

#[test]
fn a_crash_outranks_an_abort_unless_it_may_have_followed_from_it() {
    for (ending, after, status) in [
        (Ending::Signal(11), 100, 139),
        (Ending::Code(137), 100, 137),
        (Ending::Signal(9), 500, 137),
        (Ending::Signal(11), 400, 14),
        (Ending::Code(0), 100, 14),
    ] {
        let (mut sim, job) = three_ranks();
        (0..3).for_each(|rank| sim.after(ms(0), job.address(rank), Input::Connected(rank)));
        sim.after(ms(0), job.address(1), Input::Abort { rank: 1, status: 14 });
        sim.after(ms(after), job.address(2), Input::Exited(2, ending));
        let (given, note) = failure_within(&mut sim, 2000).unwrap();
        assert_eq!(given, status, "{ending} after {after} ms: {note}");
    }
}

/// A broker notices that its neighbour is dead only when it next writes to it.
#[test]
fn every_node_is_written_to_while_an_abort_is_held() {
    let (mut sim, job) = three_ranks();
    sim.latency_per_link = Some(ms(1));
    sim.run_for(ms(1000));
    sim.loads.clear();
    sim.after(ms(0), job.address(1), Input::Abort { rank: 1, status: 14 });
    assert_eq!(failure_within(&mut sim, 100), None);
    assert!(sim.loads.contains_key(&job.address(2)));
}

#[test]
fn only_a_rank_that_has_not_finalized_and_succeeded_starts_the_exit_timer() {
    for (finalizes, code, status) in [(true, 0, None), (true, 3, Some(3)), (false, 0, Some(1))] {
        let (mut sim, job) = three_ranks();
        sim.nodes.get_mut(&job.leader()).unwrap().set_exit_timeout(ms(30_000));
        if finalizes {
            sim.after(ms(0), job.address(2), Input::Connected(2));
            sim.after(ms(0), job.address(2), Input::Finalized(2));
        }
        sim.after(ms(0), job.address(2), Input::Exited(2, Ending::Code(code)));
        assert_eq!(failure_within(&mut sim, 29_900), None);
        assert_eq!(failure_within(&mut sim, 200).map(|(status, _)| status), status);
    }
}

#[test]
fn a_node_of_another_version_fails_the_job_and_a_job_of_one_does_not() {
    for (sender, fails) in [(1, true), (2, false)] {
        let (mut sim, job) = three_ranks();
        let message = vec![wire::VERSION - 1, sender, 2, 5, 0];
        sim.after(ms(0), job.leader(), Input::Received(message.into()));
        let note = failure_within(&mut sim, 100).map(|(_, note)| note);
        assert_eq!(
            note.is_some_and(|note| note.starts_with("n2 and n0 run different versions")),
            fails
        );
    }
}

#[test]
fn a_node_that_waits_finds_out_that_its_leader_is_of_another_version() {
    let (mut sim, job) = three_ranks();
    sim.after(ms(0), job.address(1), Input::Request(1, arrival(&fence(&job, None), "", None)));
    assert!(sim.run_for(ms(1000)).contains(&(job.address(1), Effect::Probe(job.leader()))));
    sim.after(ms(0), job.address(1), Input::Probed(job.leader(), Some(wire::VERSION - 1)));
    assert!(failure_within(&mut sim, 100).unwrap().1.starts_with("n0 and n1 run different"));
}

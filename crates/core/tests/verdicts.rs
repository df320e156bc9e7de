//! Which rank a job's end is put down to, and when there is to be none.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::sync::Arc;

use simulator::*;

fn three_ranks() -> (Simulator, Arc<JobMap>) {
    let mut sim = Simulator::new(0, Overlay::flat(3));
    let job = sim.start(job(1, IdSet::below(3), 1));
    (sim, job)
}

fn failure_within(sim: &mut Simulator, milliseconds: u64) -> Option<(u8, String)> {
    sim.run_for(ms(milliseconds)).into_iter().find_map(|(_, effect)| match effect {
        Effect::Fail(Failure { status, note }) => Some((status, note)),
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
        (0..3)
            .for_each(|rank| sim.after(ms(0), job.address(rank), Input::Connected(job.proc(rank))));
        sim.after(ms(0), job.address(1), abort(job.proc(1), 14));
        sim.after(ms(after), job.address(2), Input::Exited(job.proc(2), ending));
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
    sim.after(ms(0), job.address(1), abort(job.proc(1), 14));
    assert_eq!(failure_within(&mut sim, 100), None);
    assert!(sim.loads.contains_key(&job.address(2)));
}

#[test]
fn only_a_rank_that_has_not_finalized_and_succeeded_starts_the_exit_timer() {
    for (finalizes, code, status) in [(true, 0, None), (true, 3, Some(3)), (false, 0, Some(1))] {
        let mut sim = Simulator::new(0, Overlay::flat(3));
        sim.rules.exit_timeout = Some(ExitTimeout::AfterUnfinishedRank(ms(30_000)));
        let job = sim.start(job(1, IdSet::below(3), 1));
        if finalizes {
            sim.after(ms(0), job.address(2), Input::Connected(job.proc(2)));
            sim.after(ms(0), job.address(2), Input::Finalized(job.proc(2)));
        }
        sim.after(ms(0), job.address(2), Input::Exited(job.proc(2), Ending::Code(code)));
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
fn a_node_finds_out_that_its_leader_is_of_another_version() {
    let (mut sim, job) = three_ranks();
    sim.after(ms(0), job.address(1), asking(1, arrival(&fence(&job, None), "", None)));
    assert!(sim.run_for(ms(1000)).contains(&(job.address(1), Effect::Probe(job.leader()))));
    sim.after(ms(0), job.address(1), Input::Probed(job.leader(), Some(wire::VERSION - 1)));
    assert!(failure_within(&mut sim, 100).unwrap().1.starts_with("n0 and n1 run different"));
}

fn three_connected_ranks(seed: u64) -> (Simulator, Arc<JobMap>) {
    let mut sim = Simulator::new(seed, Overlay::flat(3));
    let job = sim.start(job(1, IdSet::below(3), 1));
    (0..3).for_each(|rank| sim.after(ms(0), job.address(rank), Input::Connected(job.proc(rank))));
    (sim, job)
}

/// The reports of the two may reach the leader in either order.
#[test]
fn a_rank_that_exits_without_finalizing_is_named_and_not_those_that_die_of_it() {
    for seed in 0..300 {
        let (mut sim, job) = three_connected_ranks(seed);
        sim.within(ms(100), job.address(2), Input::Exited(job.proc(2), Ending::Code(0)));
        for rank in 0..1 + seed as u32 % 2 {
            let end = match seed % 3 {
                0 => abort(job.proc(rank), 14),
                1 => Input::Exited(job.proc(rank), Ending::Signal(libc::SIGPIPE as u8)),
                _ => Input::Exited(job.proc(rank), Ending::Signal(libc::SIGABRT as u8)),
            };
            sim.within(ms(100), job.address(rank), end);
        }
        let (status, note) = failure_within(&mut sim, 2000).unwrap();
        let is_named = note.starts_with("rank 2 on n2 exited with code 0 without finalizing");
        assert!(is_named && status != 0, "seed {seed}: {note}");
    }
}

#[test]
fn no_rank_is_blamed_for_the_signal_that_cancels_its_job() {
    for seed in 0..200 {
        let mut sim = Simulator::new(seed, Overlay::flat(3));
        sim.rules.ends_on_any_failure = seed % 3 == 0;
        let job = sim.start(JobMap { fault_tolerant: seed % 2 == 0, ..job(1, IdSet::below(3), 1) });
        for rank in 0..3 {
            let (node, when) = (job.address(rank), ms(sim.rng.u64(1..500)));
            sim.after(ms(0), node, Input::Connected(job.proc(rank)));
            sim.after(when, node, Input::Signal { signal: libc::SIGTERM, terminates: true });
            // One rank ignores the signal, until Flux kills it.
            let (delay, signal) =
                if rank == 1 { (5000, libc::SIGKILL) } else { (1, libc::SIGTERM) };
            sim.after(
                when + ms(delay),
                node,
                Input::Exited(job.proc(rank), Ending::Signal(signal as u8)),
            );
        }
        let effects = sim.run_for(ms(20_000));
        let said =
            effects.iter().find(|(_, effect)| matches!(effect, Effect::Fail(_) | Effect::Log(..)));
        assert_eq!(said, None, "seed {seed}");
    }
}

#[test]
fn a_signal_to_one_shell_alone_still_ends_the_job() {
    let (mut sim, job) = three_connected_ranks(0);
    sim.after(ms(1), job.address(2), Input::Signal { signal: libc::SIGTERM, terminates: true });
    sim.after(
        ms(2),
        job.address(2),
        Input::Exited(job.proc(2), Ending::Signal(libc::SIGTERM as u8)),
    );
    assert_eq!(failure_within(&mut sim, 8000), Some((143, "the job was killed by SIGTERM".into())));
}

/// The kernel closes a process's sockets before it has ended, and may take its time over the rest.
#[test]
fn the_status_of_a_rank_that_is_slow_to_exit_is_waited_for_but_not_beyond_two_seconds() {
    for (seed, exit_at, status, what) in (0..20).flat_map(|seed| {
        [(seed, 1400, 139, "was killed by SIGSEGV"), (seed, 9000, 14, "closed its PMIx connection")]
    }) {
        let (mut sim, job) = three_connected_ranks(seed);
        sim.after(ms(1), job.address(2), Input::Dropped(job.proc(2), None));
        sim.after(ms(exit_at), job.address(2), Input::Exited(job.proc(2), Ending::Signal(11)));
        sim.within(ms(100), job.leader(), abort(job.proc(0), 14));
        let failure = failure_within(&mut sim, 2000).unwrap();
        assert!(
            failure.0 == status && failure.1.starts_with(&format!("rank 2 on n2 {what}")),
            "seed {seed}: {failure:?}"
        );
    }
}

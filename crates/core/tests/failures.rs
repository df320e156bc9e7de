//! How jobs end when ranks and nodes fail, and what damaged messages do. A failure names its seed.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::time::Duration;

use bytes::Bytes;

use simulator::*;

/// All but the `absent` nodes connect their one rank, and enter a fence of the whole job.
fn fence_without(sim: &mut Simulator, job: &JobMap, absent: &IdSet) {
    for node in job.nodes.without(absent).iter() {
        sim.after(ms(0), job.address(node), Input::Connected(job.proc(node)));
        sim.within(ms(50), job.address(node), asking(1, arrival(&fence(job, None), "", None)));
    }
}

/// The first failure within `limit`.
fn verdict(sim: &mut Simulator, limit: Duration) -> Option<(u8, String)> {
    while let Some((_, effect)) = sim.next_effect().filter(|_| sim.now <= limit) {
        if let Effect::Fail(Failure { status, note }) = effect {
            return Some((status, note));
        }
    }
    None
}

#[test]
fn a_fence_that_lacks_a_member_ends_the_job_within_two_seconds() {
    for seed in 0..400 {
        let mut sim = Simulator::new(seed, Overlay::parse("kary:2", 20));
        let nodes = sim.rng.u32(3..20);
        let job = sim.start(job(1, IdSet::below(nodes), 1));
        let (gone, when) = (sim.rng.u32(1..nodes), ms(sim.rng.u64(..3000)));
        fence_without(&mut sim, &job, &IdSet::one(gone));
        let exit = |ending| Input::Exited(job.proc(gone), ending);
        let (inputs, status, what) = match seed % 4 {
            0 => (vec![exit(Ending::Signal(11))], 139, "was killed by SIGSEGV before PMIx_Init"),
            1 => (
                vec![Input::Connected(job.proc(gone)), exit(Ending::Code(0))],
                1,
                "exited with code 0 without finalizing (no PMIx_Finalize)",
            ),
            2 => (
                vec![
                    Input::Connected(job.proc(gone)),
                    Input::Finalized(job.proc(gone)),
                    exit(Ending::Code(7)),
                ],
                7,
                "exited with code 7 after PMIx_Finalize",
            ),
            _ => {
                sim.lose(when, &job, gone);
                (vec![], 1, "was lost with its shell or broker")
            }
        };
        inputs.into_iter().for_each(|input| sim.after(when, job.address(gone), input));
        let note =
            format!("rank {gone} on n{gone} {what}; {} ranks were waiting for it", nodes - 1);
        assert_eq!(verdict(&mut sim, when + ms(1500)), Some((status, note)), "seed {seed}");
    }
}

#[test]
fn ranks_that_leave_while_a_fences_result_still_travels_are_no_failure() {
    for seed in 0..200 {
        let mut sim = Simulator::new(seed, Overlay::parse("kary:1", 6));
        sim.max_latency = ms(1500);
        let job = sim.start(job(1, IdSet::below(6), 1));
        fence_without(&mut sim, &job, &IdSet::default());
        let mut released = 0;
        while let Some((at, effect)) = sim.next_effect() {
            match effect {
                Effect::Answer(..) => {
                    sim.after(ms(0), at, Input::Finalized(job.proc(at.node)));
                    sim.after(ms(0), at, Input::Exited(job.proc(at.node), Ending::Code(0)));
                }
                Effect::Fail(Failure { note, .. }) => panic!("seed {seed}: {note}"),
                Effect::Release => released += 1,
                _ => {}
            }
        }
        assert_eq!(released, 6, "seed {seed}");
    }
}

#[test]
fn an_unfinalized_exit_ends_the_job_only_if_another_rank_stays_connected() {
    for (other_finalizes_at, fails) in [(900, false), (1100, true)] {
        let mut sim = Simulator::new(0, Overlay::flat(2));
        let job = sim.start(job(1, IdSet::below(2), 1));
        (0..2)
            .for_each(|rank| sim.after(ms(0), job.address(rank), Input::Connected(job.proc(rank))));
        sim.after(ms(0), job.address(1), Input::Exited(job.proc(1), Ending::Code(0)));
        sim.after(ms(other_finalizes_at), job.leader(), Input::Finalized(job.proc(0)));
        assert_eq!(verdict(&mut sim, ms(1500)).is_some(), fails);
    }
}

#[test]
fn the_warning_about_a_slow_fence_is_single_and_short_for_ten_thousand_nodes() {
    let mut sim = Simulator::new(0, Overlay::parse("kary:32", 10_000));
    sim.options.stall_warning = ms(1000);
    let job = sim.start(job(1, IdSet::below(10_000), 1));
    fence_without(&mut sim, &job, &(0..10_000).filter(|node| node % 3 != 0).collect());
    let mut warnings = Vec::new();
    while let Some((_, effect)) = sim.next_effect().filter(|_| sim.now < ms(3500)) {
        match effect {
            Effect::Log(Level::Warning, text) => warnings.push(text),
            Effect::Fail(Failure { note, .. }) => panic!("{note}"),
            _ => {}
        }
    }
    let [warning, _advice] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(warning.starts_with("a fence has waited 1 s for ranks 1-2,4-5,"), "{warning}");
    assert!(
        warning.contains(",... on n[1-2,4-5,") && warning.contains(",...] (6666 of 10000 ranks")
    );
    assert!(warning.len() < 400, "{warning}");
}

/// Starts a job with traffic of every kind.
fn busy_job(seed: u64) -> Simulator {
    let mut sim = Simulator::new(seed, Overlay::parse("kary:2", 4));
    let other = sim.start(job(2, IdSet::below(2), 1));
    let job =
        sim.start(JobMap { fault_tolerant: seed.is_multiple_of(2), ..job(1, IdSet::below(4), 1) });
    let (source, target) = (Proc { job: job.name, rank: 1 }, Proc { job: job.name, rank: 3 });
    let offer = publish(Proc { job: other.name, rank: 1 }, "port:accept", Persistence::FirstRead);
    sim.after(ms(0), other.address(1), asking(1, offer));
    let apps = vec![App { ranks: IdSet::one(0), ..App::default() }];
    let spawn = spawn(source, apps);
    let survey = Request::Query(Query::ProcTable { job: Some(other.name), this_node_only: false });
    for (ticket, request) in (3..).zip([look_up(source, "port:accept", 1), spawn, survey]) {
        sim.within(ms(300), job.address(1), asking(ticket, request));
    }
    for node in 0..4 {
        let fetch = Request::Fetch { target, key: Some("key".into()), timeout: Some(ms(300)) };
        let inputs = [
            Input::Connected(job.proc(node)),
            asking(1, arrival(&fence(&job, None), "data", Some(ms(400)))),
            asking(2, fetch),
            Input::Raised {
                event: Event { code: -1, source, range: 3, attributes: "attributes".into() },
                beyond_job: true,
            },
            abort(job.proc(node), 1),
            Input::Exited(job.proc(node), Ending::Signal(9)),
        ];
        inputs.into_iter().for_each(|input| sim.within(ms(900), job.address(node), input));
    }
    sim
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..100 {
        let [first, second] = [seed; 2].map(|seed| busy_job(seed).run_for(ms(5000)));
        assert!(first.len() > 50 && first == second, "seed {seed}");
    }
}

/// Set FUZZ_ROUNDS for a longer run.
#[test]
fn damaged_messages_never_crash_a_node() {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(500, |rounds| rounds.parse().unwrap());
    let (mut refused, mut damaged) = (0, 0);
    for seed in 0..rounds {
        let mut sim = busy_job(seed);
        let mut budget = 200;
        while let Some((_, effect)) = sim.next_effect().filter(|_| sim.now < ms(5000)) {
            match effect {
                Effect::Send { to, message } if budget > 0 => {
                    for _ in 0..4 {
                        let bytes = damage(&mut sim.rng, &message);
                        sim.within(ms(20), to[0], Input::Received(bytes));
                        (budget, damaged) = (budget - 1, damaged + 1);
                    }
                }
                Effect::Log(Level::Error, text) if text.starts_with("refused a message") => {
                    refused += 1
                }
                _ => {}
            }
        }
    }
    // Both the decoder and what lies behind it have been exercised.
    assert!(refused > damaged / 10 && refused < damaged * 9 / 10, "{refused} of {damaged}");
}

fn damage(rng: &mut fastrand::Rng, message: &[u8]) -> Bytes {
    let mut bytes = message.to_vec();
    let at = rng.usize(..bytes.len());
    match rng.u8(..5) {
        0 => bytes.truncate(at),
        1 => bytes[at] = rng.u8(..),
        2 => bytes[at] = rng.u8(..12),
        // The largest numbers that fit in 32 and in 64 bits.
        3 => _ = bytes.splice(at..=at, [0xff, 0xff, 0xff, 0xff, 0x0f]),
        _ => _ = bytes.splice(at..=at, [[0xff; 9].as_slice(), &[1]].concat()),
    }
    bytes.into()
}

#[test]
fn an_oversized_message_is_refused() {
    let mut sim = Simulator::new(0, Overlay::flat(2));
    let job = sim.start(job(1, IdSet::below(2), 1));
    let huge = Bytes::from(vec![0; wire::MAX_BYTES + 1]);
    sim.after(ms(0), job.leader(), Input::Received(huge));
    let effects = sim.run_for(ms(0));
    let is_refusal = |effect: &Effect| matches!(effect, Effect::Log(Level::Error, text) if text.contains("limit of 1 GiB"));
    assert!(effects.iter().any(|(_, effect)| is_refusal(effect)), "{effects:?}");
}

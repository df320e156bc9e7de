//! Collectives and direct modex under seeded timings. A failure names its seed.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bytes::Bytes;

use simulator::*;

const SHAPES: [&str; 5] = ["kary:1", "kary:2", "kary:32", "binomial", "mincrit:2"];

/// A simulator whose overlay has 40 brokers, and some of those for a job.
fn scene(seed: u64) -> (Simulator, IdSet) {
    let mut sim = Simulator::new(seed, Overlay::parse(SHAPES[seed as usize % SHAPES.len()], 40));
    let nodes = (0..sim.rng.u32(1..30)).map(|_| sim.rng.u32(0..40)).collect();
    (sim, nodes)
}

fn sorted(data: &[u8]) -> Vec<u8> {
    let mut bytes = data.to_vec();
    bytes.sort();
    bytes
}

#[test]
fn overlapping_fences_each_gather_their_own_members_data() {
    const ROUNDS: u64 = 3;
    for seed in 0..300 {
        let (mut sim, nodes) = scene(seed);
        let job = sim.start(job(1, nodes, 2));
        let some = |_| (0..=job.size() / 2).map(|_| sim.rng.u32(..job.size())).collect();
        let sets: Vec<IdSet> = BTreeSet::from_iter((0..4).map(some)).into_iter().collect();
        // A ticket tells the set and the round, and a node's data its number and the round.
        let byte = |node: u32, ticket: u64| node as u8 + 40 * (ticket % ROUNDS) as u8;
        let enter = |sim: &mut Simulator, at: Address, ticket: u64| {
            let what = fence(&job, Some(&sets[(ticket / ROUNDS) as usize]));
            let request = arrival(&what, vec![byte(at.node, ticket)], None);
            sim.within(ms(30), at, asking(ticket, request));
        };
        let mut owed = 0;
        for (set, ranks) in (0..).zip(&sets) {
            for node in job.nodes_of(ranks).iter() {
                enter(&mut sim, job.address(node), set * ROUNDS);
                owed += ROUNDS;
            }
        }
        let mut contexts = BTreeMap::new();
        while let Some((at, effect)) = sim.next_effect() {
            let Effect::Answer(ticket, answer) = effect else { continue };
            let Ok(Reply::Gathered { data, context }) = answer else {
                panic!("seed {seed}: {answer:?}")
            };
            let data = data.expand().unwrap();
            let nodes = job.nodes_of(&sets[(ticket / ROUNDS) as usize]);
            let expected: Vec<u8> = nodes.iter().map(|node| byte(node, ticket)).collect();
            assert_eq!(sorted(&data), expected, "seed {seed}");
            assert_eq!(*contexts.entry(ticket).or_insert(context), context, "seed {seed}");
            owed -= 1;
            if (ticket + 1) % ROUNDS != 0 {
                enter(&mut sim, at, ticket + 1);
            }
        }
        assert_eq!(owed, 0, "seed {seed}");
        assert_eq!(BTreeSet::from_iter(contexts.values()).len(), contexts.len(), "seed {seed}");
        sim.assert_idle();
    }
}

#[test]
fn nodes_that_time_out_and_retry_stay_in_step() {
    let mut timeouts = 0;
    for seed in 0..500 {
        let (mut sim, nodes) = scene(seed);
        let job = sim.start(job(1, nodes, 1));
        let what = fence(&job, None);
        // Each attempt brings its own ticket as data, so a withdrawn one would show.
        let mut last_ticket = 0u64;
        let mut attempt = |sim: &mut Simulator, at: Address| {
            last_ticket += 1;
            let timeout = (sim.rng.u8(..4) > 0).then(|| ms(sim.rng.u64(1..60)));
            let request = arrival(&what, last_ticket.to_le_bytes().to_vec(), timeout);
            sim.within(ms(40), at, asking(last_ticket, request));
        };
        job.nodes.iter().for_each(|node| attempt(&mut sim, job.address(node)));
        let mut rounds: HashMap<Address, Vec<(u64, Bytes)>> = HashMap::new();
        while let Some((at, effect)) = sim.next_effect() {
            match effect {
                Effect::Answer(ticket, Ok(Reply::Gathered { data, .. })) => {
                    let data = data.expand().unwrap();
                    rounds.entry(at).or_default().push((ticket, data));
                }
                Effect::Answer(_, Err(Refusal::Timeout)) => timeouts += 1,
                _ => continue,
            }
            if rounds.get(&at).map_or(0, Vec::len) < 3 {
                attempt(&mut sim, at);
            }
        }
        assert_eq!(rounds.len(), job.nodes.len() as usize, "seed {seed}");
        for round in 0..3 {
            let succeeded: BTreeSet<u64> = rounds.values().map(|own| own[round].0).collect();
            for own in rounds.values() {
                let tickets =
                    own[round].1.chunks(8).map(|b| u64::from_le_bytes(b.try_into().unwrap()));
                assert_eq!(tickets.collect::<BTreeSet<_>>(), succeeded, "seed {seed}");
            }
        }
        sim.assert_idle();
    }
    assert!(timeouts > 1000, "only {timeouts} attempts timed out");
}

#[test]
fn a_fence_with_a_rank_beyond_the_job_is_refused() {
    let mut sim = Simulator::new(0, Overlay::flat(2));
    let job = sim.start(job(1, IdSet::below(2), 1));
    let request = arrival(&fence(&job, Some(&IdSet::below(3))), "", None);
    sim.after(ms(0), job.leader(), asking(1, request));
    assert!(
        sim.run_for(ms(0)).contains(&(job.leader(), Effect::Answer(1, Err(Refusal::BadParameter))))
    );
}

/// Rank 0 asks rank 1 for `key`, while that commits at the given times, and ends after 10 s.
/// Returns the answer and its time in milliseconds.
fn fetch(
    key: &str,
    timeout: Option<u64>,
    commits: &[(u64, &'static [u8])],
) -> (Result<Reply, Refusal>, u128) {
    let mut sim = Simulator::new(0, Overlay::flat(2));
    let job = sim.start(job(1, IdSet::below(2), 1));
    let target = Proc { job: job.name, rank: 1 };
    let request = Request::Fetch { target, key: Some(key.into()), timeout: timeout.map(ms) };
    sim.after(ms(0), job.leader(), asking(1, request));
    sim.after(ms(10_000), job.address(1), Input::Connected(job.proc(1)));
    sim.after(ms(10_000), job.address(1), Input::Finalized(job.proc(1)));
    sim.after(ms(10_000), job.address(1), Input::Exited(job.proc(1), Ending::Code(0)));
    let mut outcome = None;
    while let Some((at, effect)) = sim.next_effect() {
        match effect {
            Effect::ReadCommitted { proc, ended } => {
                let latest =
                    commits.iter().rfind(|(time, _)| ms(*time) <= sim.now).or(commits.first());
                if latest.is_some() || ended {
                    let delay = latest.map_or(ms(0), |(time, _)| ms(*time).saturating_sub(sim.now));
                    let data = latest.map(|(_, data)| Bytes::from_static(data));
                    sim.after(delay, at, Input::Committed(proc, Committed { data, last: ended }));
                }
            }
            Effect::Answer(_, answer) => {
                assert!(outcome.replace((answer, sim.now.as_millis())).is_none())
            }
            _ => {}
        }
    }
    sim.assert_idle();
    outcome.unwrap()
}

#[test]
fn a_fetch_waits_for_the_commit_that_holds_its_key() {
    let (first, second) = (b"\x12postcard\0", b"\x12postcard\0\x0acard\0");
    let data = |bytes: &'static [u8]| Ok(Reply::Data(Bytes::from_static(bytes)));
    let (answer, time) = fetch("card", None, &[(5000, second)]);
    assert!(answer == data(second) && (5000..5100).contains(&time));
    let (answer, time) = fetch("card", None, &[(0, first), (700, second)]);
    assert!(answer == data(second) && (700..800).contains(&time));
    // libpmix turns data without the key into NOT_FOUND.
    let (answer, time) = fetch("card", None, &[(0, first)]);
    assert!(answer == data(first) && (2000..2100).contains(&time));
}

#[test]
fn a_fetch_ends_with_its_time_or_with_its_target() {
    assert_eq!(fetch("card", Some(1000), &[]), (Err(Refusal::Timeout), 1000));
    let (answer, time) = fetch("card", None, &[]);
    assert!(answer == Err(Refusal::NotFound) && time >= 10_000);
}

#[test]
fn an_event_reaches_every_other_node_once() {
    for seed in 0..100 {
        let (mut sim, nodes) = scene(seed);
        let job = sim.start(job(1, nodes, 1));
        let source = Proc { job: job.name, rank: sim.rng.u32(..job.size()) };
        let origin = job.address_of(source.rank).unwrap();
        sim.after(
            ms(0),
            origin,
            Input::Raised {
                event: Event { code: -1, source, range: 3, attributes: Bytes::new() },
                beyond_job: false,
            },
        );
        let mut reached = vec![origin.node];
        while let Some((at, effect)) = sim.next_effect() {
            reached.extend(matches!(effect, Effect::Notify(_)).then_some(at.node));
        }
        reached.sort();
        assert_eq!(reached, job.nodes.iter().collect::<Vec<_>>(), "seed {seed}");
    }
}

#[test]
fn every_node_is_released_but_none_before_the_last_rank_ends() {
    for seed in 0..100 {
        let (mut sim, nodes) = scene(seed);
        let job = sim.start(job(1, nodes, 2));
        let ends: Vec<_> = (0..job.size()).map(|_| ms(sim.rng.u64(..3000))).collect();
        for (rank, &end) in (0..).zip(&ends) {
            sim.after(
                end,
                job.address_of(rank).unwrap(),
                Input::Exited(job.proc(rank), Ending::Code(0)),
            );
        }
        while let Some((at, effect)) = sim.next_effect() {
            assert!(!matches!(effect, Effect::Fail(_)), "seed {seed}: {effect:?}");
            if effect == Effect::Release {
                assert!(sim.now >= *ends.iter().max().unwrap(), "seed {seed}");
                sim.nodes.remove(&at);
            }
        }
        assert!(sim.nodes.is_empty(), "seed {seed}");
    }
}

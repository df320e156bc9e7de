//! Names and connections between jobs, under seeded message orders. A failure names its seed.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::collections::BTreeMap;
use std::sync::Arc;

use simulator::*;

fn start_jobs(seed: u64, count: u32) -> (Simulator, Vec<Arc<JobMap>>) {
    let mut sim = Simulator::new(seed, Overlay::flat(count));
    let jobs = (0..count).map(|node| sim.start(job(node.into(), IdSet::one(node), 1))).collect();
    (sim, jobs)
}

/// Open MPI's exchanges with one partner: each side publishes one name, and waits for the other's.
fn exchanges(job: &JobMap, accepts: bool) -> Vec<Request> {
    let me = Proc { job: job.name, rank: 0 };
    let pairs = [["port:connect", "port:accept"], ["port:nextcid:send:0", "port:nextcid:recv:0"]];
    let steps = pairs.into_iter().flat_map(|mut keys| {
        keys.rotate_left(accepts.into());
        [publish(me, keys[0], Persistence::FirstRead), look_up(me, keys[1], 1)]
    });
    steps.collect()
}

#[test]
fn clients_that_connect_to_one_port_at_once_are_accepted_in_turn() {
    for seed in 0..300 {
        let (mut sim, jobs) = start_jobs(seed, 4);
        let server = jobs[0].name;
        let mut scripts = BTreeMap::new();
        for job in &jobs {
            let rounds = if job.name == server { 3 } else { 1 };
            let steps = (0..rounds).flat_map(|_| exchanges(job, job.name == server));
            let mut steps = steps.collect::<Vec<_>>().into_iter();
            sim.within(ms(100), job.leader(), asking(0, steps.next().unwrap()));
            scripts.insert(job.leader(), (steps, Vec::new()));
        }
        while let Some((at, effect)) = sim.next_effect().filter(|_| sim.now < ms(20_000)) {
            let Effect::Answer(ticket, answer) = effect else { continue };
            let Ok(Reply::Found(names)) = answer else { panic!("seed {seed}: {answer:?}") };
            let (steps, heard) = scripts.get_mut(&at).unwrap();
            heard.extend(names.iter().map(|name| name.publisher.job));
            if let Some(step) = steps.next() {
                sim.within(ms(5), at, asking(ticket + 1, step));
            }
        }
        let mut served = Vec::new();
        for round in scripts[&server.home].1.chunks(2) {
            assert_eq!(round, [round[0]; 2], "seed {seed}");
            assert_eq!(scripts[&round[0].home].1, [server; 2], "seed {seed}");
            served.push(round[0]);
        }
        served.sort();
        assert_eq!(served, [1, 2, 3].map(|client| jobs[client].name), "seed {seed}");
    }
}

#[test]
fn a_name_for_one_reading_is_not_lost_when_another_job_answers_first() {
    for seed in 0..100 {
        let (mut sim, jobs) = start_jobs(seed, 3);
        let [reader, first, second] = [0, 1, 2].map(|at| Proc { job: jobs[at].name, rank: 0 });
        for writer in [first, second] {
            let request = publish(writer, "task", Persistence::FirstRead);
            sim.after(ms(0), writer.job.home, asking(0, request));
        }
        for turn in 1..=3 {
            let request = asking(turn, look_up(reader, "task", 0));
            sim.after(ms(turn * 100), reader.job.home, request);
        }
        let mut publishers = Vec::new();
        while let Some((_, effect)) = sim.next_effect() {
            if let Effect::Answer(_, Ok(Reply::Found(names))) = effect {
                publishers.extend(names.iter().map(|name| name.publisher));
            }
        }
        publishers.sort();
        assert_eq!(publishers, [first, second], "seed {seed}");
    }
}

#[test]
fn another_jobs_failure_ends_this_one_only_if_their_connect_had_completed() {
    for completes in [true, false] {
        let (mut sim, jobs) = start_jobs(0, 2);
        let mut members = Members::default();
        jobs.iter().for_each(|job| members.add(job.name, None));
        let connect = arrival(&Collective { kind: Kind::Connect, members }, "", Some(ms(500)));
        for job in &jobs[..1 + usize::from(completes)] {
            sim.after(ms(0), job.leader(), Input::Connected(job.proc(0)));
            sim.after(ms(0), job.leader(), asking(1, connect.clone()));
        }
        let ended = Input::JobEnded(jobs[1].id, Failure::of_status(9));
        sim.after(ms(1000), jobs[0].leader(), ended);
        let (mut refusal, mut status) = (None, None);
        while let Some((_, effect)) = sim.next_effect() {
            match effect {
                Effect::Answer(_, answer) => refusal = answer.err(),
                Effect::Fail(Failure { status: given, .. }) => status = Some(given),
                _ => {}
            }
        }
        let expected = if completes { (None, Some(9)) } else { (Some(Refusal::Timeout), None) };
        assert_eq!((refusal, status), expected);
    }
}

fn answers_and_logs(sim: &mut Simulator, milliseconds: u64) -> (Vec<Answer>, String) {
    let (mut answers, mut logs) = (Vec::new(), String::new());
    for (_, effect) in sim.run_for(ms(milliseconds)) {
        match effect {
            Effect::Answer(_, answer) => answers.push(answer),
            Effect::Log(_, text) => logs += &text,
            _ => {}
        }
    }
    (answers, logs)
}

#[test]
fn a_lookup_waits_for_a_silent_job_and_names_it() {
    let (mut sim, jobs) = start_jobs(0, 2);
    sim.nodes.remove(&jobs[1].leader());
    let lookup = look_up(Proc { job: jobs[0].name, rank: 0 }, "name", 0);
    sim.after(ms(0), jobs[0].leader(), asking(1, lookup));
    let (answers, logs) = answers_and_logs(&mut sim, 70_000);
    assert!(
        answers.is_empty() && logs.contains("60 s for job flux-1-1@0 to say"),
        "{answers:?} {logs}"
    );
    sim.end(jobs[1].id, None);
    assert_eq!(answers_and_logs(&mut sim, 2000).0, [Err(Refusal::NotFound)]);
    sim.assert_idle();
}

#[test]
fn a_request_that_names_a_silent_job_keeps_its_time_limit() {
    let (mut sim, jobs) = start_jobs(0, 2);
    sim.nodes.remove(&jobs[1].leader());
    let target = Proc { job: jobs[1].name, rank: 0 };
    let get = Request::Fetch { target, key: None, timeout: Some(ms(2000)) };
    sim.after(ms(0), jobs[0].leader(), asking(1, get));
    let (answers, logs) = answers_and_logs(&mut sim, 2100);
    assert_eq!(answers, [Err(Refusal::Timeout)]);
    assert!(logs.contains("job flux-1-1@0 does not answer"), "{logs}");
    sim.assert_idle();
}

#[test]
fn lookups_that_wait_ask_each_job_once_and_still_hear_of_a_late_name() {
    let (mut sim, jobs) = start_jobs(0, 100);
    let [asker, publisher] = [0, 99].map(|at| Proc { job: jobs[at].name, rank: 0 });
    for ticket in 0..10 {
        let request = asking(ticket, look_up(asker, "name", 1));
        sim.after(ms(ticket * 70), jobs[0].leader(), request);
    }
    sim.run_for(ms(5000));
    let waiting = sim.run_for(ms(30_000));
    assert!(waiting.iter().all(|(_, effect)| *effect == Effect::ListJobs), "{:?}", &waiting[..2]);
    assert!(waiting.len() <= 31, "{} lists", waiting.len());
    let request = publish(publisher, "name", Persistence::Process);
    sim.after(ms(0), jobs[99].leader(), asking(0, request));
    assert_eq!(
        answers_and_logs(&mut sim, 1100).0.iter().filter(|answer| answer.is_ok()).count(),
        11
    );
    sim.assert_idle();
}

#[test]
fn a_large_job_is_described_in_few_bytes_and_mourned_in_one_event() {
    let mut sim = Simulator::new(0, Overlay::parse("kary:32", 1001));
    let jobs =
        [job(1, IdSet::one(0), 1), job(2, IdSet::span(1, 1000), 100)].map(|job| sim.start(job));
    let mut members = Members::default();
    jobs.iter().for_each(|job| members.add(job.name, None));
    let connect = arrival(&Collective { kind: Kind::Connect, members }, "", None);
    for node in sim.nodes.keys().copied().collect::<Vec<_>>() {
        sim.after(ms(0), node, asking(1, connect.clone()));
    }
    assert_eq!(answers_and_logs(&mut sim, 190).0.len(), 1001);
    assert!(sim.loads.values().all(|load| load.largest_message < 100));
    sim.end(2, Failure::of_status(9));
    let effects = sim.run_for(ms(100)).into_iter().map(|(_, effect)| effect);
    let events = effects.filter(|effect| matches!(effect, Effect::Notify(_)));
    assert!(events.eq([Effect::Notify(Notification::JobDeath {
        to: jobs[0].name,
        dead: jobs[1].name,
        size: None
    })]));
}

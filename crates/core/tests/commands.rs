//! `ps`, `stacks` and the watch for hangs at 10,000 nodes, whose hosts are played here.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::sync::Arc;

use flux_pmix_core::inspection::evidence::{Activity, Direction, Doing, Message, Progress};
use flux_pmix_core::inspection::report::{self, Report};

use simulator::*;

const ODD_RANK: u32 = 4321;

fn start(nodes: u32, per_node: u32) -> (Simulator, Arc<JobMap>) {
    let mut sim = Simulator::new(0, Overlay::parse("kary:32", nodes));
    let job = sim.start(job(1, IdSet::below(nodes), per_node));
    sim.run_for(ms(100));
    (sim, job)
}

/// Also returns how long the answer took.
fn ask(sim: &mut Simulator, job: &JobMap, command: Command) -> (Report, Time) {
    let (request, asked) = (Request::Command { command, silent: IdSet::default() }, sim.now);
    sim.after(ms(0), job.leader(), asking(1, request));
    loop {
        match sim.next_effect().unwrap() {
            (node, Effect::Examine { number, command, ranks, mut findings }) => {
                for mut rank in ranks {
                    let call = if rank.proc.rank == ODD_RANK { "MPI_Recv" } else { "MPI_Barrier" };
                    let finding = match command {
                        Command::Stacks(_) => {
                            Finding::Stack(vec![Frame::named("main"), Frame::named(call)])
                        }
                        _ => Finding::State(rank.state),
                    };
                    rank.group.pids.insert(rank.proc.rank, 1000);
                    findings.add(job.name, finding, rank.group);
                }
                sim.after(ms(100), node, Input::Examined(number, findings));
            }
            (_, Effect::Answer(_, Ok(Reply::Report(report)))) => return (report, sim.now - asked),
            _ => {}
        }
    }
}

fn stacks() -> Command {
    Command::Stacks(StackOptions::default())
}

#[test]
fn the_leaders_work_does_not_grow_with_the_ranks() {
    let [few, many] = [1, 10].map(|per_node| {
        let (mut sim, job) = start(10_000, per_node);
        let tree = report::as_tree(&ask(&mut sim, &job, stacks()).0);
        let last = job.size() - 1;
        assert!(
            tree.contains(&format!("0-4320,4322-{last}"))
                && tree.contains("MPI_Recv  <- odd one out"),
            "{tree}"
        );
        assert_eq!(tree.lines().count(), 5);
        sim.assert_idle();
        let load = &sim.loads[&job.leader()];
        // The roll call and the sampling, each down and up.
        assert_eq!(load.messages, 4 * 32);
        load.bytes
    });
    assert!(many < 2 * few && many < 16_000, "{few} and {many} bytes");
}

#[test]
fn a_hundred_thousand_ranks_in_one_state_are_one_line() {
    let (mut sim, job) = start(10_000, 10);
    let table = report::as_table(&ask(&mut sim, &job, Command::Ps { ranks: None }).0);
    let last = table.lines().last().unwrap();
    assert!(
        table.lines().count() == 3 && last.starts_with("0-99999  100000 ") && last.len() < 80,
        "{table}"
    );
}

#[test]
fn silent_nodes_are_named_within_five_seconds_and_those_behind_them_are_shown() {
    for command in [stacks(), Command::Ps { ranks: None }] {
        let (mut sim, job) = start(10_000, 1);
        for broker in [3, 40, 9_999] {
            sim.nodes.remove(&job.address(broker));
        }
        let (report, took) = ask(&mut sim, &job, command);
        assert_eq!(report.silent.unwrap().ranks, "3,40,9999");
        let job = &report.jobs[0];
        let counts = job.stacks.iter().map(|row| row.ranks.count);
        assert_eq!(counts.chain(job.states.iter().map(|row| row.ranks.count)).sum::<u32>(), 9_997);
        assert!(took < ms(5000), "{took:?}");
    }
}

#[test]
fn at_its_time_limit_a_job_prints_its_stacks_and_then_ends() {
    let mut sim = Simulator::new(0, Overlay::flat(3));
    sim.rules.time_limit =
        Some(TimeLimit { after: ms(9000), prints_states: false, prints_stacks: true });
    let job = sim.start(job(1, IdSet::below(3), 1));
    sim.after(ms(0), job.leader(), Input::Tick);
    let mut lines = Vec::new();
    let failure = loop {
        match sim.next_effect().unwrap() {
            (node, Effect::Examine { number, ranks, mut findings, .. }) => {
                findings.add(
                    job.name,
                    Finding::Stack(vec![Frame::named("main")]),
                    ranks[0].group.clone(),
                );
                sim.after(ms(100), node, Input::Examined(number, findings));
            }
            (_, Effect::Log(_, line)) => lines.push(line),
            (_, Effect::Fail(failure)) => break failure,
            _ => {}
        }
    };
    assert!(failure.status == 241 && (ms(9100)..ms(9300)).contains(&sim.now), "{failure:?}");
    assert_eq!(lines.last().unwrap(), "0-2    3      main");
}

/// What a job prints, and when. `bytes` is what the leader has handled by then.
#[derive(Debug)]
struct Printed {
    text: String,
    time: Time,
    bytes: u64,
}

/// Watches a job. `activity` gives what a rank does at a time, and from whom it receives.
fn watch(
    nodes: u32,
    per_node: u32,
    activity: impl Fn(Rank, Time) -> (Doing, Rank),
) -> Vec<Printed> {
    let (mut sim, job) = start(nodes, per_node);
    let (mut printed, mut sampled) = (Vec::new(), IdSet::default());
    let receive = Message { direction: Direction::From, tag: Some(7), communicator: None };
    sim.after(ms(0), job.leader(), Input::Watch);
    // Large jobs take long to simulate.
    let end = ms(if nodes > 1000 { 70_000 } else { 600_000 });
    while let Some((node, effect)) = sim.next_effect().filter(|_| sim.now < end) {
        match effect {
            Effect::Examine { number, command, ranks, mut findings } => {
                for LocalRank { proc, mut group, .. } in ranks {
                    let (doing, sender) = activity(proc.rank, sim.now);
                    let mut add = |finding, group| findings.add(job.name, finding, group);
                    if let Command::Progress { .. } = command {
                        let overall = match doing {
                            Doing::NoLibrary => Progress::NoLibrary,
                            doing if doing.stands_still() => Progress::Stalled,
                            _ => Progress::Moving,
                        };
                        add(Finding::Progress(overall), group.clone());
                        if doing == Doing::Blocked {
                            let is_new = !sampled.contains(proc.rank);
                            add(Finding::Progress(Progress::Quiet { is_new }), group);
                        }
                        continue;
                    }
                    let mut activity = Activity::just(doing);
                    if doing == Doing::Blocked {
                        sampled.insert(proc.rank);
                        group.waits = WaitGraph::of(proc.rank, IdSet::one(sender));
                        activity.messages.push(receive.clone());
                    } else if doing.stands_still() {
                        activity.call = Some(format!("call{sender}"));
                    }
                    add(Finding::Activity(activity), group);
                }
                sim.after(ms(100), node, Input::Examined(number, findings));
            }
            Effect::Print(_, text) => {
                printed.push(Printed { text, time: sim.now, bytes: sim.loads[&job.leader()].bytes })
            }
            Effect::Fail(failure) => panic!("{failure:?}"),
            _ => {}
        }
    }
    printed
}

/// Each rank receives from the next. The odd rank does `odd`.
fn watch_ring(nodes: u32, per_node: u32, odd: Doing) -> Vec<Printed> {
    let size = nodes * per_node;
    watch(nodes, per_node, |rank, _| {
        (if rank == ODD_RANK % size { odd } else { Doing::Blocked }, (rank + 1) % size)
    })
}

#[test]
fn a_deadlock_of_any_size_costs_the_leader_the_same() {
    let [few, many] = [1, 10].map(|per_node| {
        let printed = watch_ring(10_000, per_node, Doing::Blocked);
        let [Printed { text: report, bytes, .. }] = &printed[..] else { panic!("{printed:?}") };
        assert!(report.contains(&format!("all {} ranks wait for each other", 10_000 * per_node)));
        assert_eq!(report.lines().count(), 3, "{report}");
        *bytes
    });
    println!("{few} and {many} bytes");
    assert!(many < 2 * few && many < 24_000, "{few} and {many} bytes");
}

#[test]
fn a_busy_rank_is_named_once_and_one_that_may_go_on_is_not() {
    let printed = watch_ring(40, 2, Doing::OutsideMpi);
    assert!(
        printed.len() == 1 && printed[0].text.contains("wait for rank 1, which is busy"),
        "{printed:?}"
    );
    assert!(watch_ring(40, 2, Doing::Stopped).is_empty());
}

#[test]
fn the_report_on_a_deadlock_waits_for_ranks_that_fall_quiet_later_but_not_for_ever() {
    // Ranks 2 and 3 are found at 20 s. The others are quiet from the first time, and the report is due by the second.
    for (quiet_from, due, who) in [
        (0, 21, "all 4 ranks"),
        (30, 42, "all 4 ranks"),
        (99, 102, "all 4 ranks"),
        (999, 102, "2 ranks"),
    ] {
        let printed = watch(2, 2, |rank, now| {
            let is_quiet = rank >= 2 || now >= ms(1000 * quiet_from);
            (if is_quiet { Doing::Blocked } else { Doing::Communicating }, rank ^ 1)
        });
        let [Printed { text, time, .. }] = &printed[..] else { panic!("{printed:?}") };
        assert!(text.contains(&format!("and {who} wait")) && *time < ms(1000 * due), "{printed:?}");
    }
}

#[test]
fn the_report_on_a_busy_rank_waits_for_later_ones_too_and_none_waits_for_ranks_that_compute() {
    let printed = watch(2, 2, |rank, now| match rank {
        0 => (Doing::OutsideMpi, 0),
        2.. if now < ms(30_000) => (Doing::Communicating, 0),
        _ => (Doing::Blocked, 0),
    });
    assert!(
        printed.len() == 1 && printed[0].text.contains("ranks 1-3 wait for rank 0"),
        "{printed:?}"
    );

    let printed = watch(2, 2, |rank, _| {
        (if rank < 2 { Doing::OutsideMpi } else { Doing::Blocked }, rank ^ 1)
    });
    assert!(
        printed[0].text.contains("2 ranks wait") && printed[0].time < ms(21_000),
        "{printed:?}"
    );
}

#[test]
fn a_stall_of_any_size_costs_the_leader_the_same_and_is_told_once() {
    let [few, many] = [1, 10].map(|per_node| {
        let printed =
            watch(10_000, per_node, |rank, _| (Doing::Stalled, (rank == ODD_RANK).into()));
        let [Printed { text, bytes, .. }] = &printed[..] else { panic!("{printed:?}") };
        let lines: Vec<_> = text.lines().collect();
        let summary = format!(
            "stalled: all {} ranks have been in the same calls for 60 s",
            10_000 * per_node
        );
        assert!(
            lines[0].ends_with(&summary)
                && lines[1].starts_with("  rank 4321 ")
                && lines.len() == 4,
            "{text}"
        );
        *bytes
    });
    println!("{few} and {many} bytes");
    assert!(many < 2 * few && many < 24_000, "{few} and {many} bytes");
}

#[test]
fn a_deadlock_that_the_next_gather_does_not_find_is_not_told() {
    // The first verdict is gathered at 20.1 s, and takes 0.1 s.
    let printed = watch(2, 2, |rank, now| {
        (if now < ms(20_200) { Doing::Blocked } else { Doing::Communicating }, rank ^ 1)
    });
    assert!(printed.is_empty(), "{printed:?}");
}

#[test]
fn a_later_stall_is_told_only_if_it_is_in_other_calls() {
    let printed = watch(2, 2, |_, now| match now.as_secs() / 100 {
        0 | 2 => (Doing::Stalled, 1),
        4 => (Doing::Stalled, 2),
        _ => (Doing::Communicating, 0),
    });
    let [first, second] = &printed[..] else { panic!("{printed:?}") };
    assert!(first.text.contains("call1") && second.text.contains("call2"), "{printed:?}");
    for odd in [Doing::InCallback, Doing::OutsideMpi, Doing::NoLibrary] {
        assert!(
            watch(2, 2, |rank, _| (if rank == 3 { odd } else { Doing::Stalled }, 0)).is_empty()
        );
    }
}

#[test]
fn a_job_without_a_communication_library_sends_no_message() {
    let mut sim = Simulator::new(0, Overlay::flat(3));
    sim.activation = Activation::Standby;
    let (job, mut rounds) = (sim.start(job(1, IdSet::below(3), 1)), 0);
    sim.after(ms(0), job.leader(), Input::Watch);
    while let Some((node, effect)) = sim.next_effect().filter(|_| sim.now < ms(90_000)) {
        let Effect::Examine { number, ranks, mut findings, .. } = effect else {
            panic!("{effect:?}")
        };
        findings.add(job.name, Finding::Progress(Progress::NoLibrary), ranks[0].group.clone());
        sim.after(ms(1), node, Input::Examined(number, findings));
        rounds += 1;
    }
    assert_eq!(rounds, 4);
}

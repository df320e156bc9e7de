//! What the leader gathers along the tree: process tables, and who waits for whom.
#![allow(clippy::unwrap_used)]

mod simulator;

use std::sync::Arc;

use bytes::Bytes;

use simulator::*;

fn start(topo: &str, nodes: u32, per_node: u32) -> (Simulator, Arc<JobMap>) {
    let mut sim = Simulator::new(0, Overlay::parse(topo, nodes));
    let job = sim.start(job(1, IdSet::below(nodes), per_node));
    (sim, job)
}

/// All ranks but the `absent` ones enter a fence of the whole job, within so many milliseconds.
fn enter_fence(sim: &mut Simulator, job: &JobMap, absent: &IdSet, milliseconds: u64) {
    for rank in job.all_ranks().without(absent).iter() {
        let delay = ms(sim.rng.u64(..=milliseconds));
        sim.rank_enters(delay, job, rank, &fence(job, None), Bytes::new());
    }
}

fn warnings(sim: &mut Simulator, milliseconds: u64) -> Vec<String> {
    let effects = sim.run_for(ms(milliseconds)).into_iter();
    let texts = effects.filter_map(|(_, effect)| match effect {
        Effect::Log(Level::Warning, text) | Effect::Fail(Failure { note: text, .. }) => Some(text),
        _ => None,
    });
    texts.filter(|text| !text.ends_with("where the ranks are")).collect()
}

fn proc_table(sim: &mut Simulator, job: &JobMap, asker: u32) -> Answer {
    let query = Request::Query(Query::ProcTable { job: None, this_node_only: false });
    sim.after(ms(0), job.address(asker), asking(1, query));
    loop {
        if let (_, Effect::Answer(_, answer)) = sim.next_effect().unwrap() {
            return answer;
        }
    }
}

#[test]
fn a_slow_start_of_ten_thousand_nodes_costs_the_leader_a_few_messages_for_each_branch() {
    let (mut sim, job) = start("kary:32", 10_000, 2);
    enter_fence(&mut sim, &job, &IdSet::default(), 5000);
    let answers = sim.run_for(ms(7000)).into_iter();
    let answers = answers.filter(|(_, effect)| matches!(effect, Effect::Answer(_, Ok(_))));
    assert_eq!(answers.count(), 10_000);
    // Up, Down and WaitsChanged.
    assert!(sim.loads[&job.leader()].messages <= 3 * 32);
}

#[test]
fn a_process_table_of_ten_thousand_nodes_comes_through_the_tree() {
    let (mut sim, job) = start("kary:32", 10_000, 2);
    let Ok(Reply::Query(QueryResults { proc_table: processes, .. })) =
        proc_table(&mut sim, &job, 777)
    else {
        panic!()
    };
    assert!(processes.iter().map(|row| row.proc.rank).eq(0..20_000));
    assert!(sim.loads.values().all(|load| load.messages <= 2 * 32 + 4));
    sim.assert_idle();
}

#[test]
fn a_process_table_that_would_lack_a_node_is_an_error() {
    let (mut sim, job) = start("kary:2", 15, 1);
    sim.nodes.remove(&job.address(4));
    assert_eq!(proc_table(&mut sim, &job, 0), Err(Refusal::Timeout));
    sim.run_for(ms(30_000));
    sim.assert_idle();
}

#[test]
fn a_stall_warning_names_a_rank_whose_neighbours_wait_inside_libpmix() {
    let (mut sim, job) = start("kary:2", 7, 4);
    enter_fence(&mut sim, &job, &IdSet::one(22), 0);
    let [warning] = &warnings(&mut sim, 200_000)[..] else { panic!() };
    assert!(warning.starts_with("a fence has waited 60 s for rank 22 on n5 "), "{warning}");
    assert!(warning.contains("ranks 0-21,23-27 wait in it"), "{warning}");
}

#[test]
fn it_names_a_silent_node_and_still_hears_from_the_nodes_behind_that() {
    let (mut sim, job) = start("kary:2", 15, 1);
    sim.nodes.remove(&job.address(1));
    enter_fence(&mut sim, &job, &IdSet::one(1), 0);
    let [warning] = &warnings(&mut sim, 200_000)[..] else { panic!() };
    assert!(warning.contains("ranks 0,2-14 wait in it; no answer comes from n1;"), "{warning}");
}

#[test]
fn a_rank_that_never_starts_ends_a_job_whose_ranks_wait_inside_libpmix() {
    let (mut sim, job) = start("kary:2", 1, 4);
    enter_fence(&mut sim, &job, &IdSet::one(3), 0);
    sim.after(ms(500), job.leader(), Input::Exited(job.proc(3), Ending::Code(2)));
    let note = "rank 3 on n0 exited with code 2 before PMIx_Init; 3 ranks were waiting for it";
    assert_eq!(warnings(&mut sim, 2000), [note]);
}

//! What a process is doing, from one snapshot of its threads.

use anyhow::{Context, Result};
use flux_pmix_core::inspection::evidence::{Activity, Doing};
use flux_pmix_core::notation::IdSet;
use flux_pmix_inspect::questions::Sample;
use xxhash_rust::xxh3::Xxh3;

use crate::blocked;
use crate::call::ActiveCall;
use crate::requests::Reading;
use crate::stack::Stack;

/// The calls with which a program asks whether it may go on.
const POLLS: [&str; 9] = [
    "MPI_Test",
    "MPI_Testall",
    "MPI_Testany",
    "MPI_Testsome",
    "MPI_Iprobe",
    "MPI_Improbe",
    "MPI_Request_get_status",
    "MPI_Win_test",
    "MPI_Parrived",
];

/// A loop that polls often has these too, and they do not communicate.
const CLOCKS: [&str; 2] = ["MPI_Wtime", "MPI_Wtick"];

/// `stacks` has the main thread's first. With `requests`, which come with the size of the job, the process
/// may be shown to be blocked.
pub fn sample(
    stacks: &[Stack],
    requests: Option<(Reading, u32)>,
    with_place: bool,
) -> Result<Sample> {
    let (main, others) = stacks.split_first().context("it has no thread")?;
    let (mut calls, mut outside) = (Vec::new(), Vec::new());
    for stack in [main].into_iter().chain(others.iter().filter(|stack| stack.is_of_program())) {
        match ActiveCall::of(stack).filter(|call| !CLOCKS.contains(&call.name.as_str())) {
            Some(call) => calls.push(call),
            None => outside.push(stack),
        }
    }
    let callback = outside.iter().filter(|stack| stack.entry().is_none()).find_map(|&it| {
        Some((it, it.enclosing_entry().filter(|&entry| entry + 1 < it.steps.len())?))
    });
    let (doing, shown, call) = match (callback, calls.first()) {
        (Some((stack, entry)), _) => (Doing::InCallback, stack, Some(stack.call_name(entry))),
        (None, Some(call)) => {
            let polls = calls.iter().any(|call| POLLS.contains(&call.name.as_str()));
            (if polls { Doing::Polling } else { Doing::InMpi }, call.stack, Some(call.name.clone()))
        }
        (None, None) => (Doing::OutsideMpi, main, None),
    };
    let (mut path, mut frames) = (Xxh3::new(), Xxh3::new());
    for call in &calls {
        call.callers().iter().for_each(|step| path.update(&step.address.to_ne_bytes()));
        call.words_of_callers.iter().for_each(|word| frames.update(&word.to_ne_bytes()));
    }
    let mut sample = Sample {
        activity: Activity {
            call,
            place: with_place.then(|| shown.place()).flatten(),
            ..Activity::just(doing)
        },
        needs: IdSet::default(),
        calls: calls
            .iter()
            .map(|call| (call.stack.snapshot.thread, call.callers()[0].return_address()))
            .collect(),
        other_threads: outside.iter().map(|stack| stack.snapshot.thread).collect(),
        path_digest: path.digest(),
        frames_digest: frames.digest(),
    };
    // With `MPI_THREAD_MULTIPLE`, a thread outside MPI may yet send what the others wait for.
    if let (Doing::InMpi, Some((Reading { library, requests }, size))) = (doing, requests)
        && (outside.is_empty() || !library.is_thread_multiple())
        && let Ok(wait) = blocked::wait_of(&calls, &library, &requests, size)
    {
        (sample.activity.doing, sample.activity.messages, sample.needs) =
            (wait.doing, wait.messages, wait.needs);
    }
    sample.activity.root =
        calls.first().filter(|_| with_place && callback.is_none()).and_then(ActiveCall::root);
    Ok(sample)
}

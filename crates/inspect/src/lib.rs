//! Inspects the processes of local ranks. Any of this may block, so the caller runs it on a thread of its
//! own.
//!
//! The shell copies a thread's registers and stack, because Linux's Yama module lets only an ancestor trace
//! a process. A helper process, `flux-pmix unwind`, turns the copies into calls, and reads MPI's requests,
//! because reading programs and their debugging data is slow, and may crash.

pub mod crash;
pub mod frames;
pub mod hang;
mod memory;
pub mod processes;
mod snapshot;
mod unwinder;

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use flux_pmix_core::inspection::{
    Finding, Findings, Frame, LocalRank, RankGroup, RankState, SAMPLING_LIMIT, StackOptions,
};

use memory::Forbidden;
use processes::MpiProcesses;
use snapshot::CpuUsage;
pub use snapshot::Snapshot;
use unwinder::Unwinder;
pub use unwinder::{Counters, Question, Sample, next_question};

/// Held while ranks are sampled, because a thread can have only one tracer.
static SAMPLING: Mutex<()> = Mutex::new(());

/// Adds the ranks' states, with the ids of their MPI processes.
pub fn add_states(findings: &mut Findings, ranks: Vec<LocalRank>) {
    let processes = MpiProcesses::default();
    for LocalRank { proc, pid, state, mut group, .. } in ranks {
        group.pids.extend(pid.map(|pid| (proc.rank, processes.of(pid))));
        findings.add(proc.job, Finding::State(state), group);
    }
}

/// Adds each rank's stack, or the reason that it has none.
pub fn add_stacks(
    findings: &mut Findings,
    ranks: Vec<LocalRank>,
    options: &StackOptions,
    program: Result<PathBuf>,
) {
    let deadline = Instant::now() + SAMPLING_LIMIT;
    let _turn = SAMPLING.lock().unwrap_or_else(PoisonError::into_inner);
    let mut unwinder = Unwinder::new(program, deadline);
    for (LocalRank { proc, pid, state, group, .. }, usage) in with_mpi_processes(ranks) {
        let stacks = match (pid, state) {
            (Some(pid), _) => stacks_of(pid, usage, options, &mut unwinder),
            (None, RankState::Ended(how)) => Err(anyhow!("it {how}")),
            (None, _) => Err(anyhow!("it has not been started")),
        };
        match stacks {
            Ok(stacks) => stacks
                .into_iter()
                .for_each(|frames| findings.add(proc.job, Finding::Stack(frames), group.clone())),
            Err(error) => {
                // If tracing is forbidden, the state that /proc shows stands in for the stack.
                if let Some(view) =
                    pid.filter(|_| error.is::<Forbidden>()).and_then(memory::state_from_proc)
                {
                    findings.add(proc.job, Finding::Stack(vec![Frame::named(view)]), group.clone());
                }
                findings.add(proc.job, Finding::Unsampled(format!("{error:#}")), group)
            }
        }
    }
}

/// Prepares ranks for sampling: replaces each pid by that of the MPI process, drops what the group says of
/// waits in PMIx, and reads the main thread's CPU usage. That is read for all ranks first, so that the
/// times for which `snapshot::take` must watch them overlap.
fn with_mpi_processes(ranks: Vec<LocalRank>) -> Vec<(LocalRank, Option<CpuUsage>)> {
    let processes = MpiProcesses::default();
    let prepared = ranks.into_iter().map(|rank| {
        let (pid, RankGroup { ranks, brokers, .. }) =
            (rank.pid.map(|pid| processes.of(pid)), rank.group);
        let group = RankGroup { ranks, brokers, ..RankGroup::default() };
        (LocalRank { pid, group, ..rank }, pid.and_then(|pid| CpuUsage::of(pid, pid)))
    });
    prepared.collect()
}

/// All threads of a process but the main one, each with its CPU usage.
fn other_threads(pid: i32) -> Vec<(i32, Option<CpuUsage>)> {
    let others = processes::threads_of(pid).into_iter().filter(|&thread| thread != pid);
    others.map(|thread| (thread, CpuUsage::of(pid, thread))).collect()
}

fn stacks_of(
    pid: i32,
    usage: Option<CpuUsage>,
    options: &StackOptions,
    unwinder: &mut Unwinder,
) -> Result<Vec<Vec<Frame>>> {
    anyhow::ensure!(Instant::now() < unwinder.deadline, "sampling on its node took too long");
    let (memory, full_depth) = (memory::open(pid)?, options.full_depth);
    let others = if options.all_threads { other_threads(pid) } else { Vec::new() };
    let (mut threads, mut unread) = (vec![snapshot::take(pid, pid, &memory, usage)?], Vec::new());
    for (thread, usage) in others.into_iter().take_while(|_| Instant::now() < unwinder.deadline) {
        match snapshot::take(pid, thread, &memory, usage) {
            Ok(snapshot) => threads.push(snapshot),
            Err(error) => unread.push(Err(format!("{error:#}"))),
        }
    }
    let stacks: Vec<Result<Vec<Frame>, String>> =
        unwinder.ask(&Question::Stacks { pid, threads, full_depth }, &memory)?;
    let mut stacks = stacks.into_iter().chain(unread);
    let main = stacks.next().context("it has no thread")?.map_err(anyhow::Error::msg)?;
    if !options.all_threads {
        return Ok(vec![main]);
    }
    let under = |title, frames| [vec![Frame::named(title)], frames].concat();
    let others = stacks.map(|stack| {
        stack.unwrap_or_else(|cause| vec![Frame::named(format!("(no stack: {cause})"))])
    });
    Ok([under("(main thread)", main)]
        .into_iter()
        .chain(others.map(|frames| under("(other threads)", frames)))
        .collect())
}

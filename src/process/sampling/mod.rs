//! Looks at the processes of local ranks. All of it may block, so it runs on a thread of its own.
//!
//! The shell copies a thread's registers and stack, because Yama lets only an ancestor trace a
//! process. A helper process, `flux-pmix unwind`, turns the copies into calls: reading programs and
//! their debugging data is slow, and may crash.

pub mod processes;
mod snapshot;
mod unwinder;

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::model::{Finding, Findings, Frame, LocalRank, RankState, SAMPLING_LIMIT, StackOptions};
use processes::ProcessTree;
pub use snapshot::Snapshot;
use unwinder::Unwinder;
pub use unwinder::{FromUnwinder, ToUnwinder};

/// A thread can have only one tracer.
static SAMPLING: Mutex<()> = Mutex::new(());

/// Adds the ranks' states, with the ids of their MPI processes.
pub fn add_states(findings: &mut Findings, ranks: Vec<LocalRank>) {
    let tree = ProcessTree::read();
    for LocalRank { proc, pid, state, mut group } in ranks {
        group.pids.extend(pid.map(|pid| (proc.rank, tree.mpi_process(pid))));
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
    let (tree, mut unwinder) = (ProcessTree::read(), Unwinder::new(program, deadline));
    for LocalRank { proc, pid, state, mut group } in ranks {
        (group.needs, group.needs_jobs, group.longest_wait) = Default::default();
        let stacks = match (pid, state) {
            (Some(pid), _) => stacks_of(tree.mpi_process(pid), options, &mut unwinder, deadline),
            (None, RankState::Ended(how)) => Err(anyhow::anyhow!("it {how}")),
            (None, _) => Err(anyhow::anyhow!("it has not been started")),
        };
        match stacks {
            Ok(stacks) => stacks
                .into_iter()
                .for_each(|frames| findings.add(proc.job, Finding::Stack(frames), group.clone())),
            Err(error) => findings.add(proc.job, Finding::Unsampled(format!("{error:#}")), group),
        }
    }
}

fn stacks_of(
    pid: i32,
    options: &StackOptions,
    unwinder: &mut Unwinder,
    deadline: Instant,
) -> Result<Vec<Vec<Frame>>> {
    ensure!(Instant::now() < deadline, "its node ran out of time");
    unwinder.start()?;
    let mut stack_of = |thread| unwinder.unwind(snapshot::take(pid, thread)?, options.full_depth);
    let main = stack_of(pid)?;
    if !options.all_threads {
        return Ok(vec![main]);
    }
    let under = |title, frames| [vec![Frame::named(title)], frames].concat();
    let mut stacks = vec![under("(main thread)", main)];
    for thread in processes::threads_of(pid).into_iter().filter(|&thread| thread != pid) {
        let frames = stack_of(thread)
            .unwrap_or_else(|error| vec![Frame::named(format!("(no stack: {error:#})"))]);
        stacks.push(under("(other threads)", frames));
    }
    Ok(stacks)
}

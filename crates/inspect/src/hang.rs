//! A node's part in finding a hang: whether its ranks' message counters move, and what those ranks do
//! whose counters stand still.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use flux_pmix_core::inspection::hang::{Activity, Doing, Sign};
use flux_pmix_core::inspection::{Finding, Findings, LocalRank, RankState, SAMPLING_LIMIT};
use flux_pmix_core::notation::IdSet;

use crate::memory::{self, Forbidden};
use crate::processes::Status;
use crate::snapshot::{self, CpuUsage};
use crate::unwinder::{Counters, Question, Sample, Unwinder};
use crate::{SAMPLING, other_threads, with_mpi_processes};

/// The counters of each MPI process, by pid, as the last call of [`add_signs`] has read them.
static LAST_COUNTERS: Mutex<BTreeMap<i32, LastCounters>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
struct LastCounters {
    counters: Counters,
    /// When the counters were first seen to have this value.
    since: Instant,
    has_been_sampled: bool,
}

/// One of the two samples of a rank, with what is needed to compare them.
struct Observation {
    /// The rank's counters before and after its threads were sampled.
    counters: [Counters; 2],
    sample: Sample,
    is_stopped: bool,
    /// The CPU usage of the main thread, or `None` if that sleeps.
    usage: Option<CpuUsage>,
}

fn counters_of(pid: i32, memory: &File, unwinder: &mut Unwinder) -> Result<Counters> {
    unwinder.ask(&Question::Counters { pid }, memory)
}

/// Adds for each rank whether its message counters have stood still for `quiet_for`. No rank is stopped.
pub fn add_signs(
    findings: &mut Findings,
    ranks: Vec<LocalRank>,
    quiet_for: Duration,
    program: Result<PathBuf>,
) {
    let mut unwinder = Unwinder::new(program, Instant::now() + SAMPLING_LIMIT);
    let mut seen = LAST_COUNTERS.lock().unwrap_or_else(PoisonError::into_inner);
    let before = std::mem::take(&mut *seen);
    for (LocalRank { proc, pid, state, group, .. }, _) in with_mpi_processes(ranks) {
        let read = |pid| Ok((pid, counters_of(pid, &memory::open(pid)?, &mut unwinder)?));
        let is_starting = matches!(state, RankState::NotConnected | RankState::Held);
        let finding = match pid.filter(|_| !is_starting).map::<Result<_>, _>(read) {
            None if is_starting => Finding::Sign(Sign::Moving),
            None | Some(Ok((_, Counters::UnknownLibrary))) => Finding::Sign(Sign::Unreadable),
            Some(Ok((pid, counters @ Counters::Read { .. }))) => {
                let fresh =
                    LastCounters { counters, since: Instant::now(), has_been_sampled: false };
                let known = before
                    .get(&pid)
                    .copied()
                    .filter(|known| known.counters == counters)
                    .unwrap_or(fresh);
                seen.insert(pid, known);
                let quiet = Sign::Quiet { is_new: !known.has_been_sampled };
                Finding::Sign(if known.since.elapsed() >= quiet_for { quiet } else { Sign::Moving })
            }
            Some(Err(error)) if error.is::<Forbidden>() => Finding::Unsampled(format!("{error:#}")),
            Some(Ok((_, Counters::Changing)) | Err(_)) => Finding::Sign(Sign::Moving),
        };
        findings.add(proc.job, finding, group);
    }
}

/// Adds what each rank is doing, from two samples that are `gap` apart. With `quiet_for`, a rank whose
/// counters have changed within that time is not sampled.
pub fn add_activities(
    findings: &mut Findings,
    ranks: Vec<LocalRank>,
    gap: Duration,
    quiet_for: Option<Duration>,
    program: Result<PathBuf>,
) {
    let deadline = Instant::now() + SAMPLING_LIMIT;
    let _turn = SAMPLING.lock().unwrap_or_else(PoisonError::into_inner);
    let (mut unwinder, mut sampled) = (Unwinder::new(program, deadline), Vec::new());
    for (rank, usage) in with_mpi_processes(ranks) {
        let doing = match (rank.pid, &rank.state) {
            (_, RankState::Ended(_)) => Doing::Ended,
            (None, _) => Doing::OutsideMpi,
            (Some(pid), state) => match quiet_for.map(|time| mark_sampled_if_quiet(pid, time)) {
                Some(None) if *state != RankState::NotConnected => Doing::Communicating,
                quiet => {
                    let first = observe(pid, rank.size, usage, &mut unwinder);
                    sampled.push((pid, quiet.flatten(), first, rank));
                    continue;
                }
            },
        };
        findings.add(rank.proc.job, Finding::Activity(Activity::just(doing)), rank.group);
    }
    if !sampled.is_empty() {
        thread::sleep(gap);
    }
    for (pid, watched, first, LocalRank { proc, size, mut group, .. }) in sampled {
        let observations = first.and_then(|first| {
            let second = observe(pid, size, first.usage, &mut unwinder)?;
            Ok((first, second))
        });
        let (first, second) = match observations {
            Ok(observations) => observations,
            Err(error) => {
                let view = error.is::<Forbidden>().then(|| memory::state_from_proc(pid)).flatten();
                let cause = view.map_or(format!("{error:#}"), |view| format!("{view} {error:#}"));
                findings.add(proc.job, Finding::Unsampled(cause), group);
                continue;
            }
        };
        let is_unknown = second.counters[1] == Counters::UnknownLibrary;
        let (activity, needs) = compare(watched, first, second);
        if is_unknown && activity.doing == Doing::InMpi {
            let cause = "the messages of its MPI cannot be read; that takes Open MPI 5 with its debugging types, over ob1 or UCX";
            findings.add(proc.job, Finding::Unsampled(cause.into()), group.clone());
        }
        if activity.doing == Doing::Blocked {
            (group.peers, group.needs) = ([(proc.rank, needs.clone())].into(), needs);
        }
        findings.add(proc.job, Finding::Activity(activity), group);
    }
}

/// If the counters of a process have stood still for `time`, notes that it is being sampled, and returns
/// them.
fn mark_sampled_if_quiet(pid: i32, time: Duration) -> Option<Counters> {
    let mut seen = LAST_COUNTERS.lock().unwrap_or_else(PoisonError::into_inner);
    let seen = seen.get_mut(&pid).filter(|seen| seen.since.elapsed() >= time)?;
    seen.has_been_sampled = true;
    Some(seen.counters)
}

fn observe(
    pid: i32,
    size: u32,
    usage: Option<CpuUsage>,
    unwinder: &mut Unwinder,
) -> Result<Observation> {
    let memory = memory::open(pid)?;
    let before = counters_of(pid, &memory, unwinder)?;
    let others = if matches!(before, Counters::Read { has_threads: true, .. }) {
        other_threads(pid)
    } else {
        Vec::new()
    };
    let is_stopped = Status::of(pid).is_some_and(|status| status.is_stopped());
    let mut threads = Vec::new();
    for (thread, usage) in [(pid, usage)].into_iter().chain(others) {
        ensure!(Instant::now() < unwinder.deadline, "sampling on its node took too long");
        threads.push(snapshot::take(pid, thread, &memory, usage)?);
    }
    let usage = CpuUsage::of(pid, pid).filter(|_| !threads[0].registers.is_empty());
    let sample = unwinder.ask(&Question::Sample { pid, threads, size }, &memory)?;
    Ok(Observation {
        counters: [before, counters_of(pid, &memory, unwinder)?],
        sample,
        is_stopped,
        usage,
    })
}

/// The activity that two observations show, and the ranks that it needs. A rank is blocked only if its
/// counters and samples are unchanged, and it has had the CPU in between to notice a message.
fn compare(
    watched: Option<Counters>,
    first: Observation,
    second: Observation,
) -> (Activity, IdSet) {
    let counters = watched.into_iter().chain(first.counters).chain(second.counters);
    let are_still = counters.clone().all(|it| it == second.counters[1]);
    let is_starved =
        first.usage.zip(second.usage).is_some_and(|(before, after)| after.is_idle_since(&before));
    let is_same = first.sample == second.sample;
    let Sample { mut activity, needs, .. } = second.sample;
    activity.doing = match activity.doing {
        _ if first.is_stopped || second.is_stopped => Doing::Stopped,
        _ if !are_still => return (Activity::just(Doing::Communicating), IdSet::default()),
        Doing::Blocked | Doing::Finalizing if !is_same || is_starved => Doing::InMpi,
        Doing::OutsideMpi if first.sample.activity.doing != Doing::OutsideMpi => Doing::InMpi,
        doing => doing,
    };
    if activity.doing != Doing::Blocked {
        activity.messages.clear();
    }
    (activity, needs)
}

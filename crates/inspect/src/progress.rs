//! A node's part in a round of the watch: which of its ranks stand still.
//!
//! Open MPI's message counters are cheap to read, so all are. A stall takes all ranks, so their stacks are
//! sampled only until one of them is seen to move. In a healthy job, that is one rank of a node, or none.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use flux_pmix_core::inspection::evidence::{Doing, Progress};
use flux_pmix_core::inspection::{Finding, Findings, LocalRank, RankGroup, RankState};
use xxhash_rust::xxh3::xxh3_64;

use crate::helper::Helper;
use crate::look::Detail;
use crate::members::Member;
use crate::memory::{self, Obstacle};
use crate::perf_event::HAS_BREAKPOINTS;
use crate::processes::Stat;
use crate::questions::Counters;
use crate::sampler::{Sampler, Tracked};
use crate::snapshot::{pointers_if_asleep, without_signature};
use crate::stay::{Change, Stay};
use crate::usage::Usage;

/// How much of the base of a stack is compared, where a sample would stop the thread.
const STACK_BASE_BYTES: usize = 64 << 10;

pub fn add_progress(
    sampler: &mut Sampler,
    findings: &mut Findings,
    ranks: Vec<LocalRank>,
    quiet_for: Duration,
) {
    let began = Instant::now();
    let is_live = |rank: &LocalRank| !matches!(rank.state, RankState::Ended(_));
    let ranks: Vec<_> = ranks.into_iter().filter(is_live).collect();
    let mut pids: Vec<_> = ranks.iter().filter_map(|rank| rank.pid).collect();
    pids.sort();
    sampler.ranks.retain(|pid, _| pids.binary_search(pid).is_ok());
    let mut error = None;
    for LocalRank { pid, state, .. } in &ranks {
        if let Some(pid) = pid.filter(|pid| sampler.ranks.get(pid).is_none_or(Vec::is_empty))
            && sampler.rescan(pid)
            && sampler.ranks[&pid].is_empty()
            && *state != RankState::NotConnected
        {
            error = error.or(Some(memory::forbidden(pid)).filter(anyhow::Error::is::<Obstacle>));
        }
    }
    // PMIx has its own warning about ranks that wait in `MPI_Init`.
    let is_starting = |rank: &LocalRank| {
        matches!(rank.state, RankState::Held | RankState::Waiting { is_start_up: true, .. })
    };
    let looked_at = sampler.read_counters().and_then(|()| {
        let has_moved = |tracked: &Tracked| tracked.has_counters() && tracked.quiet_since >= began;
        let may_stall =
            sampler.ranks.values().all(|it| !it.is_empty() && !it.iter().any(has_moved));
        if may_stall && !ranks.iter().any(is_starting) {
            look_until_one_moves(sampler, pids)
        } else {
            Ok(Vec::new())
        }
    });
    let looked_at = looked_at.map_err(|failure| error = Some(failure)).unwrap_or_default();
    let obstacle = error.filter(anyhow::Error::is::<Obstacle>);
    for LocalRank { proc, pid, group, .. } in ranks {
        let members =
            pid.and_then(|pid| sampler.ranks.get_mut(&pid)).map_or(&mut [][..], Vec::as_mut_slice);
        members
            .iter_mut()
            .filter(|it| !looked_at.contains(&it.member.pid))
            .for_each(|it| it.stay = None);
        let group = RankGroup { ranks: group.ranks, ..RankGroup::default() };
        let found = match &obstacle {
            Some(obstacle) => vec![Finding::Unsampled(obstacle.to_string())],
            None => progress_of(members, quiet_for).map(Finding::Progress).collect(),
        };
        found.into_iter().for_each(|finding| findings.add(proc.job, finding, group.clone()));
    }
}

fn progress_of(members: &[Tracked], quiet_for: Duration) -> impl Iterator<Item = Progress> {
    let any = |matches: &dyn Fn(&Tracked) -> bool| members.iter().any(matches);
    let overall = match members {
        [] => Progress::NoLibrary,
        _ if any(&|it| !it.is_stalled_for(quiet_for)) => Progress::Moving,
        _ => Progress::Stalled,
    };
    let quiet = match members {
        [only @ Tracked { counters: Counters::Read { has_pending_requests: true, .. }, .. }] => {
            only.is_quiet_for(quiet_for)
                .then_some(Progress::Quiet { is_new: !only.has_been_examined })
        }
        _ => None,
    };
    let is_sampled = any(&|it| it.has_counters() || it.stay.is_some());
    let is_unreadable = members.len() > 1 || any(&|it| it.counters == Counters::Unreadable);
    let others = [
        quiet,
        is_sampled.then_some(Progress::Sampled),
        is_unreadable.then_some(Progress::UnreadableRequests),
    ];
    [overall].into_iter().chain(others.into_iter().flatten())
}

/// Looks at the members of the ranks with these `pids`, and returns the pids of those that it has sampled.
fn look_until_one_moves(sampler: &mut Sampler, mut pids: Vec<i32>) -> Result<Vec<i32>> {
    pids.sort_by_key(|&pid| pid != sampler.sentinel);
    let mut looked_at = Vec::new();
    for pid in pids {
        sampler.sentinel = pid;
        sampler.rescan(pid);
        for tracked in sampler.ranks.get_mut(&pid).into_iter().flatten() {
            if tracked.member.is_stopped() || is_seen_to_work(tracked)? {
                return Ok(looked_at);
            }
            // The first must have stood still for a round before the others are worth a sample.
            let is_first = looked_at.is_empty() && !tracked.has_counters();
            looked_at.push(tracked.member.pid);
            if !may_stand_still(tracked, &mut sampler.helper, is_first)? {
                return Ok(looked_at);
            }
        }
    }
    Ok(looked_at)
}

fn may_stand_still(
    tracked: &mut Tracked,
    helper: &mut Helper,
    needs_history: bool,
) -> Result<bool> {
    let may_poll = tracked.stay.as_ref().is_some_and(|stay| stay.last.doing() == Doing::Polling);
    Ok(match tracked.look(helper, Detail { may_poll, ..Detail::default() })? {
        Change::None => true,
        Change::Unknown => !needs_history && tracked.stay.as_ref().is_some_and(Stay::is_in_call),
        Change::Returned | Change::Busy => false,
    })
}

/// Whether /proc shows, without a sample, that a process has not stood still since the last round.
fn is_seen_to_work(tracked: &mut Tracked) -> Result<bool> {
    let (pid, libraries) = (tracked.member.pid, &tracked.member.libraries);
    if libraries.has_torch && !libraries.has_mpi {
        // The calls of torch.distributed sleep, and a sample of a process with PyTorch is costly.
        let (earlier, now) = (tracked.usage, Usage::of(pid, pid));
        tracked.usage = now;
        return Ok(now.zip(earlier).is_some_and(|(now, earlier)| !now.is_idle_since(&earlier)));
    }
    if *HAS_BREAKPOINTS || tracked.has_counters() || pointers_if_asleep(pid, pid)?.is_some() {
        return Ok(false);
    }
    // A sample may have to stop the thread, so it is taken only if the thread seems to stand still.
    let digest = digest_of_callers(&tracked.member);
    Ok(std::mem::replace(&mut tracked.stack_digest, digest) != digest)
}

/// A hash of the main thread's stack, from its base to the first address within a communication library. In
/// a thread that stays in one call, that part belongs to the callers, and does not change.
fn digest_of_callers(&Member { pid, ref libraries, .. }: &Member) -> Option<u64> {
    let (base, mut bytes) = (Stat::of_thread(pid, pid)?.stack_base, vec![0; STACK_BASE_BYTES]);
    let start = base.checked_sub(STACK_BASE_BYTES as u64)?;
    memory::open(pid).ok()?.read_exact_at(&mut bytes, start).ok()?;
    let is_in_library = |word: &[u8; 8]| {
        libraries
            .interfaces
            .iter()
            .any(|code| code.contains(&without_signature(u64::from_ne_bytes(*word))))
    };
    let entry = bytes.as_chunks().0.iter().rposition(is_in_library).map_or(0, |index| index + 1);
    Some(xxh3_64(&bytes[8 * entry..]))
}

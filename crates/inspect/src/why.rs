//! A node's part in a verdict: what its ranks are doing, from two looks at each.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flux_pmix_core::inspection::evidence::{Activity, Doing};
use flux_pmix_core::inspection::{Finding, Findings, LocalRank, RankGroup, RankState, WaitGraph};
use flux_pmix_core::notation::IdSet;

use crate::look::{Detail, ThreadState};
use crate::memory::{self, HAS_ENDED, Obstacle};
use crate::questions::Sample;
use crate::sampler::{Sampler, Tracked};
use crate::stay::Change;

/// A process between its two looks.
struct Subject {
    rank: LocalRank,
    pid: i32,
    detail: Detail,
    first: Result<(Sample, Option<ThreadState>)>,
    change: Result<Change>,
}

/// The looks are `gap` apart. With `quiet_for`, a process that has moved within that time is not sampled.
pub fn add_activities(
    sampler: &mut Sampler,
    findings: &mut Findings,
    ranks: Vec<LocalRank>,
    gap: Duration,
    quiet_for: Option<Duration>,
) {
    let pids = ranks.iter().filter_map(|rank| rank.pid);
    let hidden: Vec<_> = pids.filter(|&pid| sampler.rescan(pid)).collect();
    // If this fails, so does each look, with the same cause.
    let mut has_counters = sampler.read_counters().is_ok();
    let (began, mut subjects) = (Instant::now(), Vec::new());
    for mut rank in ranks {
        rank.group = RankGroup {
            ranks: rank.group.ranks,
            brokers: rank.group.brokers,
            ..RankGroup::default()
        };
        let mut add = |finding| findings.add(rank.proc.job, finding, rank.group.clone());
        let just = |doing| Finding::Activity(Activity::just(doing));
        let members = rank
            .pid
            .and_then(|pid| sampler.ranks.get_mut(&pid))
            .map_or(&mut [][..], Vec::as_mut_slice);
        match (&rank.state, rank.pid) {
            (RankState::Ended(_), _) => add(just(Doing::Ended)),
            (RankState::Held, _) => add(just(Doing::Stopped)),
            (_, Some(pid)) if members.is_empty() && hidden.contains(&pid) => {
                add(unsampled(pid, &memory::forbidden(pid)))
            }
            _ if members.is_empty() => add(just(Doing::NoLibrary)),
            _ => {
                let is_only = members.len() == 1;
                for tracked in members {
                    if quiet_for.is_some_and(|time| {
                        !tracked.is_quiet_for(time) && !tracked.is_stalled_for(time)
                    }) {
                        add(just(Doing::Communicating));
                        continue;
                    }
                    tracked.has_been_examined |= quiet_for.is_some();
                    let identity =
                        (is_only && tracked.has_counters()).then_some((rank.proc.rank, rank.size));
                    let (pid, detail) = (
                        tracked.member.pid,
                        Detail { identity, with_place: false, may_poll: true },
                    );
                    let first = tracked
                        .look(&mut sampler.helper, detail)
                        .and_then(|_| last_sample(tracked));
                    subjects.push(Subject {
                        rank: rank.clone(),
                        pid,
                        detail,
                        first,
                        change: Ok(Change::Unknown),
                    });
                }
            }
        }
    }
    if !subjects.is_empty() {
        thread::sleep(gap);
    }
    for Subject { pid, detail, change, first, .. } in &mut subjects {
        if let (Some(tracked), Ok((sample, _))) = (find(&mut sampler.ranks, *pid), first) {
            let has_polled = sample.activity.doing == Doing::Polling;
            *change = tracked.look(
                &mut sampler.helper,
                Detail { with_place: true, may_poll: has_polled, ..*detail },
            );
        }
    }
    has_counters &= sampler.read_counters().is_ok();
    for Subject { rank: LocalRank { proc, mut group, .. }, pid, first, change, .. } in subjects {
        let judged = first.and_then(|first| {
            let tracked = find(&mut sampler.ranks, pid).context(HAS_ENDED)?;
            group.workers = tracked.member.worker.into_iter().collect();
            let are_counters_still = has_counters && tracked.quiet_since < began;
            judge(tracked, first, change?, are_counters_still, quiet_for.unwrap_or(gap))
        });
        let finding = judged.map_or_else(
            |error| unsampled(pid, &error),
            |(activity, needs)| {
                if activity.doing == Doing::Blocked {
                    group.waits = WaitGraph::of(proc.rank, needs);
                }
                Finding::Activity(activity)
            },
        );
        findings.add(proc.job, finding, group);
    }
}

fn find(ranks: &mut BTreeMap<i32, Vec<Tracked>>, pid: i32) -> Option<&mut Tracked> {
    ranks.values_mut().flatten().find(|tracked| tracked.member.pid == pid)
}

/// The last look's sample, and the state of the first thread that it has found in a call.
fn last_sample(tracked: &Tracked) -> Result<(Sample, Option<ThreadState>)> {
    let look = &tracked.stay.as_ref().context(HAS_ENDED)?.last;
    let caller = look.sample.calls.first().and_then(|&(thread, _)| look.thread(thread));
    Ok((look.sample.clone(), caller.copied()))
}

/// Where there can be no sample, the state that /proc shows stands in for it.
fn unsampled(pid: i32, error: &anyhow::Error) -> Finding {
    let view = error.is::<Obstacle>().then(|| memory::state_from_proc(pid)).flatten();
    Finding::Unsampled(view.map_or(format!("{error:#}"), |view| format!("{view} {error:#}")))
}

/// The activity that two looks show, and the ranks that it needs. A process is blocked only if its counters
/// and samples are unchanged, and it has had the CPU in between to notice a message.
fn judge(
    tracked: &Tracked,
    (first, first_caller): (Sample, Option<ThreadState>),
    change: Change,
    are_counters_still: bool,
    time: Duration,
) -> Result<(Activity, IdSet)> {
    let (Sample { mut activity, needs, .. }, caller) = last_sample(tracked)?;
    let is_starved = first_caller.zip(caller).is_none_or(|(before, after)| {
        !after.is_asleep && after.usage.is_starved_since(&before.usage)
    });
    let is_same_wait = (first.activity.doing, &first.activity.messages, &first.needs)
        == (activity.doing, &activity.messages, &needs);
    let stalled = tracked.stay.as_ref().and_then(|stay| stay.stalled_for(time));
    activity.doing = match (activity.doing, change) {
        _ if tracked.member.is_stopped() => Doing::Stopped,
        _ if tracked.has_counters() && !are_counters_still => Doing::Communicating,
        (Doing::InCallback, _) => Doing::InCallback,
        (_, Change::Returned) => Doing::Communicating,
        (Doing::OutsideMpi, _) => Doing::OutsideMpi,
        (_, Change::Unknown) => Doing::InMpi,
        (doing @ (Doing::Blocked | Doing::Finalizing), _)
            if is_same_wait && are_counters_still && !is_starved =>
        {
            doing
        }
        _ => stalled.unwrap_or(Doing::InMpi),
    };
    Ok(match activity.doing {
        Doing::Communicating => (Activity::just(Doing::Communicating), IdSet::default()),
        Doing::Blocked => (activity, needs),
        _ => (Activity { messages: Vec::new(), ..activity }, IdSet::default()),
    })
}

//! A node's part in `flux pmix stacks`.

use anyhow::{Context, Result, anyhow};
use flux_pmix_core::inspection::{
    Finding, Findings, Frame, LocalRank, RankGroup, RankState, StackOptions,
};

use crate::helper::Helper;
use crate::members::Member;
use crate::memory::{self, Obstacle};
use crate::questions::Question;
use crate::sampler::Sampler;
use crate::target::Target;
use crate::usage::Usage;

/// Adds the stack of each member of each rank, or the reason that it has none.
pub fn add_stacks(
    sampler: &mut Sampler,
    findings: &mut Findings,
    ranks: Vec<LocalRank>,
    options: &StackOptions,
) {
    // The usage of all is read first, so that the times for which `snapshot::take` may have to watch them
    // overlap.
    let mut processes = Vec::new();
    for LocalRank { proc, pid, state, group, .. } in ranks {
        let group =
            RankGroup { ranks: group.ranks, brokers: group.brokers, ..RankGroup::default() };
        let family = pid.map(|pid| sampler.scanner.family_of(pid));
        let communicates = family
            .as_ref()
            .is_some_and(|it| !it.members.is_empty() || state != RankState::NotConnected);
        match (family, state) {
            _ if options.only_communicating && !communicates => {}
            (Some(family), _) => processes.extend(family.shown().into_iter().map(|member| {
                (proc.job, group.clone(), Usage::of(member.pid, member.pid), member)
            })),
            (None, RankState::Ended(how)) => {
                findings.add(proc.job, Finding::Unsampled(format!("it {how}")), group)
            }
            (None, _) => {
                findings.add(proc.job, Finding::Unsampled("it has not been started".into()), group)
            }
        }
    }
    for (job, group, usage, member) in processes {
        let mut add = |finding| findings.add(job, finding, group.clone());
        match stacks_of(&member, usage, options, &mut sampler.helper) {
            Ok(stacks) => stacks.into_iter().map(Finding::Stack).for_each(add),
            Err(error) => {
                // Where there can be no sample, the state that /proc shows stands in for the stack.
                let view = error.is::<Obstacle>().then(|| memory::state_from_proc(member.pid));
                view.flatten()
                    .into_iter()
                    .for_each(|view| add(Finding::Stack(vec![Frame::named(view)])));
                add(Finding::Unsampled(format!("{error:#}")))
            }
        }
    }
}

fn stacks_of(
    member: &Member,
    usage: Option<Usage>,
    options: &StackOptions,
    helper: &mut Helper,
) -> Result<Vec<Vec<Frame>>> {
    let (mut target, full_depth) = (Target::open(member, helper, true)?, options.full_depth);
    let others = if options.all_threads { target.other_threads() } else { Vec::new() };
    let (mut threads, mut unread) = (vec![target.snapshot(member.pid, usage)?], Vec::new());
    for (thread, usage) in others {
        match target.snapshot(thread, Some(usage)) {
            Ok(snapshot) => threads.push(snapshot),
            Err(error) => unread.push(Err(format!("{error:#}"))),
        }
    }
    let stacks: Vec<Result<Vec<Frame>, String>> =
        helper.ask(&Question::Stacks { threads, full_depth })?;
    let mut stacks = stacks.into_iter().chain(unread);
    let main = stacks.next().context("it has no thread")?.map_err(|cause| anyhow!(cause))?;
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

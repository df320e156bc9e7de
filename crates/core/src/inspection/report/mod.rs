//! The report on a command's findings. `--json` prints the [`Report`] itself, and all text is made from it.

mod call_tree;
mod data;
mod state_table;
mod why;

use std::collections::{BTreeMap, BTreeSet};

use super::command::{Command, Finding, Findings, RankGroup, RankState, Relation};
use super::evidence::{Activity, Doing};
use super::verdict::Evidence;
use crate::job::{BrokerRank, JobId, JobMap, Namespace};
use crate::notation::{IdSet, hostlist};
pub use call_tree::{as_dot, as_tree};
pub use data::*;
pub use state_table::as_table;
pub use why::{as_alert, as_why};

impl Report {
    /// `silent` are the broker ranks of the nodes that gave no answer.
    pub fn new(own: &JobMap, mut findings: Findings, silent: &IdSet, command: &Command) -> Self {
        let only = if let Command::Ps { ranks } = command { ranks.as_ref() } else { None };
        let hosts = |brokers: &IdSet| {
            hostlist::compress(brokers.iter().map(|broker| own.host_at(BrokerRank(broker))))
        };
        let ranks = |ranks: &IdSet, brokers: &IdSet| Ranks {
            ranks: ranks.to_string(),
            count: ranks.len(),
            hosts: hosts(brokers),
        };
        find_start_up(own, &mut findings);
        let mut jobs = BTreeMap::new();
        let place = Some((own.id, own.size(), hosts(&own.nodes)));
        jobs.insert(own.name, job_report(own.name, Relation::Own, place));
        for (name, job) in findings.related {
            jobs.entry(name).or_insert_with(|| job_report(name, job.relation, job.place));
        }
        let mut activities = BTreeMap::<_, Vec<(Activity, RankGroup)>>::new();
        let mut unsampled = BTreeMap::<_, IdSet>::new();
        for ((name, finding), group) in findings.groups {
            let shown = only.map_or(group.ranks.clone(), |only| only.intersection(&group.ranks));
            if shown.is_empty() {
                continue;
            }
            let brokers =
                if name == own.name { own.nodes_of(&shown) } else { group.brokers.clone() };
            let ranks = ranks(&shown, &brokers);
            let job = jobs.entry(name).or_insert_with(|| job_report(name, Relation::Spawned, None));
            match finding {
                Finding::State(state) => job.states.push(state_row(ranks, state, group)),
                Finding::Stack(frames) => job.stacks.push(StackRow { ranks, frames }),
                Finding::Unsampled(cause) => {
                    unsampled.entry(name).or_default().insert_all(&shown);
                    job.unsampled.push(UnsampledRow { ranks, cause })
                }
                Finding::Released => job.reached = Some(ranks),
                Finding::Activity(activity) => {
                    activities.entry(name).or_default().push((activity, group))
                }
                Finding::Progress(_) => {}
            }
        }
        let goes_on =
            |(it, _): &(Activity, _)| it.doing != Doing::Ended && !it.doing.stands_still();
        for (name, job) in &mut jobs {
            let Command::Why { gap, quiet_for } = command else { break };
            let ranks_in = |some: &IdSet, group: &RankGroup| {
                ranks(
                    some,
                    &if *name == own.name { own.nodes_of(some) } else { group.brokers.clone() },
                )
            };
            let mut relatives = activities.iter().filter(|&(other, _)| other != name);
            let evidence = Evidence {
                groups: activities.get(name).map_or(&[], Vec::as_slice),
                unsampled: unsampled.remove(name).unwrap_or_default(),
                // A child's size is not known if its parent's node is silent. The largest size is then
                // assumed, which adds ranks of which nothing is known.
                size: job.size.unwrap_or(IdSet::MAX),
                is_fault_tolerant: own.fault_tolerant,
                has_busy_relative: relatives.any(|(_, groups)| groups.iter().any(goes_on)),
            };
            if !(evidence.groups.is_empty() && evidence.unsampled.is_empty()) {
                why::judge(job, &evidence, quiet_for.unwrap_or(*gap), ranks_in);
            }
        }
        let mut silent_ranks = IdSet::default();
        silent.iter().for_each(|broker| silent_ranks.insert_all(&own.ranks_at(BrokerRank(broker))));
        let mut jobs: Vec<_> = jobs.into_values().collect();
        jobs.sort_by_key(|job| job.relation);
        let of_silence = (matches!(command, Command::Why { .. }) && !silent.is_empty())
            .then_some(VerdictName::Unknown);
        let verdict = jobs.iter().map(|job| job.verdict).max().flatten().max(of_silence);
        Self { jobs, verdict, silent: (!silent.is_empty()).then(|| ranks(&silent_ranks, silent)) }
    }
}

/// Moves ranks from `Running` to `StartUp` if others wait for them in a fence of start-up: they have
/// connected, but have not come that far.
fn find_start_up(own: &JobMap, findings: &mut Findings) {
    let mut late = IdSet::default();
    for ((job, finding), group) in &findings.groups {
        if *job == own.name
            && matches!(finding, Finding::State(RankState::Waiting { is_start_up: true, .. }))
        {
            late.insert_all(&group.needs);
        }
    }
    let Some(running) = findings.groups.get_mut(&(own.name, Finding::State(RankState::Running)))
    else {
        return;
    };
    let ranks = running.ranks.intersection(&late);
    running.ranks.remove_all(&ranks);
    let pids = running.pids.extract_if(.., |&rank, _| ranks.contains(rank)).collect();
    let group = RankGroup { ranks, pids, ..RankGroup::default() };
    findings.add(own.name, Finding::State(RankState::StartUp), group);
}

fn job_report(
    name: Namespace,
    relation: Relation,
    place: Option<(JobId, u32, String)>,
) -> JobReport {
    JobReport {
        namespace: name.to_string(),
        relation,
        id: place.as_ref().map(|(id, ..)| id.to_string()),
        size: place.as_ref().map(|&(_, size, _)| size),
        hosts: place.map(|(.., hosts)| hosts),
        states: Vec::new(),
        stacks: Vec::new(),
        unsampled: Vec::new(),
        reached: None,
        activities: Vec::new(),
        verdict: None,
        summary: None,
    }
}

fn state_row(ranks: Ranks, state: RankState, group: RankGroup) -> StateRow {
    let (mut waiting, mut ending) = (None, None);
    let state = match state {
        RankState::NotConnected => "not connected",
        RankState::Held => "held",
        RankState::StartUp => "in start-up",
        RankState::Running => "running",
        RankState::Finalized => "finalized",
        RankState::Ended(how) => {
            ending = Some(how);
            "ended"
        }
        RankState::Waiting { call, is_get, .. } => {
            let missing = if is_get { group.needs } else { group.needs.without(&group.ranks) };
            let jobs: BTreeSet<_> = group.needs_jobs.iter().map(Namespace::to_string).collect();
            waiting = Some(Waiting {
                call,
                for_ranks: missing.to_string(),
                for_jobs: jobs.into_iter().collect(),
                seconds: group.longest_wait.as_secs_f64(),
            });
            "waiting"
        }
    };
    let pids = group.pids.into_iter().map(|(rank, pid)| ProcessId { rank, pid }).collect();
    StateRow { ranks, state: state.to_owned(), waiting, ending, pids }
}

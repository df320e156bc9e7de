//! The leader's picture of who waits for whom, and its warning when that takes long.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Time;
use super::message::{Blocked, Key};
use crate::job::{IdSet, JobMap, Kind, Namespace, Rank, hostlist};

/// A list in a message is cut after about this many characters.
const LIST_LIMIT: usize = 100;

#[derive(Default)]
pub struct Board {
    /// Each node's latest report, and when it came.
    reports: BTreeMap<u32, (Time, BTreeMap<Key, Blocked>)>,
}

/// One collective, or all gets, over all nodes.
#[derive(Default)]
pub struct Stall {
    /// `None` for gets.
    pub kind: Option<Kind>,
    pub members: IdSet,
    pub waiting: IdSet,
    pub nodes: Vec<u32>,
    pub age: Duration,
    other_jobs: Vec<Namespace>,
}

impl Board {
    pub fn update(&mut self, now: Time, node: u32, blocked: BTreeMap<Key, Blocked>) {
        match blocked.is_empty() {
            true => self.reports.remove(&node),
            false => self.reports.insert(node, (now, blocked)),
        };
    }

    pub fn stalls(&self, now: Time) -> BTreeMap<Key, Stall> {
        let mut stalls = BTreeMap::<Key, Stall>::new();
        for (&node, (heard, report)) in &self.reports {
            for (&key, blocked) in report {
                let stall = stalls.entry(key).or_default();
                // All nodes name the same members for a collective.
                if stall.nodes.is_empty() || blocked.kind.is_none() {
                    (stall.kind, stall.other_jobs) =
                        (blocked.kind.clone(), blocked.other_jobs.clone());
                    stall.members.insert_all(&blocked.members);
                }
                stall.waiting.insert_all(&blocked.waiting);
                stall.nodes.push(node);
                stall.age = stall.age.max(blocked.age.saturating_add(now - *heard));
            }
        }
        stalls
    }

    /// The ranks that wait in something that needs `rank`.
    pub fn waiting_for(&self, rank: Rank) -> IdSet {
        let mut waiting = IdSet::default();
        let all = self.reports.values().flat_map(|(_, report)| report.values());
        all.filter(|blocked| blocked.members.contains(rank))
            .for_each(|blocked| waiting.insert_all(&blocked.waiting));
        waiting.remove(rank);
        waiting
    }
}

impl Stall {
    pub fn warning(&self, job: &JobMap, excused: &IdSet) -> String {
        let (what, missing) = match &self.kind {
            Some(kind) => (kind.to_string(), self.members.without(&self.waiting).without(excused)),
            None => ("a get".to_owned(), self.members.clone()),
        };
        let start = format!("{what} has waited {} s for", self.age.as_secs_f64().round());
        let end = "the job goes on (see pmix.stall-warning)";
        if missing.is_empty() {
            let jobs = self.other_jobs.iter().map(|job| format!("job {job}")).collect::<Vec<_>>();
            let others = if jobs.is_empty() {
                "messages between nodes".to_owned()
            } else {
                shortened(jobs.join(","))
            };
            return format!("{start} {others}; {end}");
        }
        let nodes = job.layout.nodes_of(&missing);
        let hosts = hostlist::compress(nodes.iter().map(|node| job.host(node)));
        let noun = if missing.len() == 1 { "rank" } else { "ranks" };
        let counts = format!(
            "{} of {} ranks, on {} of {} nodes",
            missing.len(),
            job.size(),
            nodes.len(),
            job.hosts.len()
        );
        format!(
            "{start} {noun} {} on {} ({counts}); {end}",
            shortened(missing.to_string()),
            shortened(hosts)
        )
    }
}

fn shortened(mut list: String) -> String {
    let cut = list.match_indices(',').map(|(at, _)| at).find(|&at| at >= LIST_LIMIT);
    if let Some(cut) = cut {
        list.truncate(cut);
        let in_brackets = list.rfind('[') > list.rfind(']');
        list += if in_brackets { ",...]" } else { ",..." };
    }
    list
}

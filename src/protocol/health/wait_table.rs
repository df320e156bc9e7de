//! The leader's picture of who waits for whom, and its warning when that takes long.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Time;
use super::message::{Blocked, Key};
use crate::job::{IdSet, JobMap, Kind, Namespace, Rank, Stage, hostlist};

/// A list in a message is cut after about this many characters.
const LIST_LIMIT: usize = 70;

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
    stage: Option<Stage>,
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
                stall.stage = stall.stage.max(blocked.stage);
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
        let missing = match self.kind {
            Some(_) => self.members.without(&self.waiting).without(excused),
            None => self.members.clone(),
        };
        let awaited = if !missing.is_empty() {
            let (nodes, size) = (job.layout.nodes_of(&missing).len(), job.size());
            let counts = format!(
                "{} of {size} ranks, on {nodes} of {} nodes",
                missing.len(),
                job.hosts.len()
            );
            format!("{} ({counts})", ranks_and_hosts(job, &missing))
        } else if self.other_jobs.is_empty() {
            "messages between nodes".to_owned()
        } else {
            let jobs = self.other_jobs.iter().map(|job| format!("job {job}"));
            shortened(jobs.collect::<Vec<_>>().join(","))
        };
        let (subject, seconds) = (self.subject(), self.age.as_secs_f64().round());
        let verb = if self.waiting.len() == 1 { "waits" } else { "wait" };
        let waiting = shortened(ranks(&self.waiting));
        format!(
            "{subject} has waited {seconds} s for {awaited}; {waiting} {verb} in it; the job goes on (see pmix.stall-warning)"
        )
    }

    /// What the ranks wait in, as an MPI user knows it.
    fn subject(&self) -> &'static str {
        match (&self.kind, self.stage) {
            (_, Some(Stage::StartUp)) => "start-up (MPI_Init)",
            (_, Some(Stage::Finalize)) => "MPI_Finalize",
            (None, _) => "a get (of a rank's address or other data)",
            (Some(Kind::Connect), _) => {
                "a connect (MPI_Comm_spawn, MPI_Comm_connect or MPI_Comm_accept)"
            }
            (Some(Kind::Group(_)), _) => "a group construction (MPI_Comm_create_from_group)",
            (Some(Kind::Fence), _) if self.other_jobs.is_empty() => "a fence",
            (Some(Kind::Fence), _) => "a fence with another job (MPI_Comm_disconnect)",
            (Some(Kind::Disconnect), _) => "a disconnect",
        }
    }
}

fn ranks(ranks: &IdSet) -> String {
    format!("{} {ranks}", if ranks.len() == 1 { "rank" } else { "ranks" })
}

fn ranks_and_hosts(job: &JobMap, which: &IdSet) -> String {
    let hosts = hostlist::compress(job.layout.nodes_of(which).iter().map(|node| job.host(node)));
    format!("{} on {}", shortened(ranks(which)), shortened(hosts))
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

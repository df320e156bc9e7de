//! The commands that a user or a tool sends to all nodes of a job, and what the nodes find. Equal findings
//! are merged, so their size depends on how many different things the ranks do, and not on how many ranks
//! there are.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::evidence::{Activity, Progress};
use super::frame::Frame;
use super::wait_graph::WaitGraph;
use crate::job::{JobId, Namespace, Proc, Rank};
use crate::notation::IdSet;

/// How long a node may take to sample its ranks.
pub const SAMPLING_LIMIT: Duration = Duration::from_secs(25);

/// How many process ids a group keeps, unless ranks were asked for by number.
const SAMPLE_PIDS: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Only shows which nodes answer.
    RollCall,
    /// Lists the ranks' states. With `ranks`, it lists only those, and all of their process ids.
    Ps {
        ranks: Option<IdSet>,
    },
    Stacks(StackOptions),
    /// Ends `pmix.hold`.
    Release,
    /// Asks for the URI of the PMIx server on `host`, or else of the server that has got the command.
    ServerUri {
        host: Option<String>,
    },
    /// A round of the watch: finds the ranks that have stood still for `quiet_for`.
    Progress {
        quiet_for: Duration,
    },
    /// Samples ranks twice, `gap` apart, to find what they do. With `quiet_for`, it samples only the ranks
    /// that have stood still for that long.
    Why {
        gap: Duration,
        quiet_for: Option<Duration>,
    },
}

impl Command {
    /// What `flux pmix why` asks.
    pub const WHY: Self = Self::Why { gap: Duration::from_secs(2), quiet_for: None };

    /// Whether the command reads the ranks' memory, which may take a node up to [`SAMPLING_LIMIT`].
    pub fn reads_ranks(&self) -> bool {
        matches!(self, Self::Stacks(_) | Self::Progress { .. } | Self::Why { .. })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StackOptions {
    pub ranks: Option<IdSet>,
    pub all_threads: bool,
    /// Whether to keep the frames inside the MPI library, and those that lead to `main`.
    pub full_depth: bool,
    /// Whether to leave out the ranks that have neither loaded a communication library nor used PMIx.
    pub only_communicating: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RankState {
    NotConnected,
    Held,
    StartUp,
    /// In a PMIx call. `key` tells apart the collectives that have the same `call`.
    Waiting {
        call: String,
        key: u128,
        is_start_up: bool,
        is_get: bool,
    },
    Running,
    Finalized,
    /// With the way that it has ended, in words.
    Ended(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Finding {
    State(RankState),
    /// The outermost call first.
    Stack(Vec<Frame>),
    /// There is no stack, for this reason.
    Unsampled(String),
    /// The ranks were held, and have been released.
    Released,
    Progress(Progress),
    Activity(Activity),
}

/// The ranks of one job that share a [`Finding`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankGroup {
    pub ranks: IdSet,
    pub brokers: IdSet,
    pub pids: BTreeMap<Rank, i32>,
    /// If the ranks wait in PMIx: the living ranks of this job, and the other jobs, that they wait for.
    pub needs: IdSet,
    pub needs_jobs: BTreeSet<Namespace>,
    pub longest_wait: Duration,
    /// If the ranks are blocked in MPI: whom each waits for.
    pub waits: WaitGraph,
    /// If the ranks are launchers such as torchrun: their own numbers for the processes that are meant.
    pub workers: IdSet,
}

impl RankGroup {
    pub fn of(rank: Rank, broker: u32) -> Self {
        Self { ranks: IdSet::one(rank), brokers: IdSet::one(broker), ..Self::default() }
    }

    fn merge(&mut self, other: Self) {
        self.ranks.insert_all(&other.ranks);
        self.brokers.insert_all(&other.brokers);
        self.pids.extend(other.pids);
        self.needs.insert_all(&other.needs);
        self.needs_jobs.extend(other.needs_jobs);
        self.waits.merge(other.waits);
        self.workers.insert_all(&other.workers);
        self.longest_wait = self.longest_wait.max(other.longest_wait);
    }
}

/// A rank as its own node knows it.
#[derive(Clone, Debug, PartialEq)]
pub struct LocalRank {
    pub proc: Proc,
    /// The number of ranks in its job.
    pub size: u32,
    /// `None` unless its process runs.
    pub pid: Option<i32>,
    pub state: RankState,
    /// A group that holds only this rank, to be merged into the findings.
    pub group: RankGroup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Relation {
    Own,
    Spawned,
    Connected,
}

/// A job that local ranks have spawned or connected to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RelatedJob {
    pub relation: Relation,
    /// Once it has started: the id of the host's job that it runs in, its size, and its host list.
    pub place: Option<(JobId, u32, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    pub groups: BTreeMap<(Namespace, Finding), RankGroup>,
    pub related: BTreeMap<Namespace, RelatedJob>,
    pub server_uri: Option<String>,
    pub keeps_all_pids: bool,
}

impl Findings {
    pub fn add(&mut self, job: Namespace, finding: Finding, group: RankGroup) {
        let ours = self.groups.entry((job, finding)).or_default();
        ours.merge(group);
        while !self.keeps_all_pids && ours.pids.len() > SAMPLE_PIDS {
            ours.pids.pop_last();
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.keeps_all_pids |= other.keeps_all_pids;
        for ((job, finding), group) in other.groups {
            self.add(job, finding, group);
        }
        for (name, job) in other.related {
            self.relate(name, job);
        }
        self.server_uri = self.server_uri.take().or(other.server_uri);
    }

    /// Records a related job. A child counts as spawned, even if some nodes have only connected to it.
    pub fn relate(&mut self, name: Namespace, job: RelatedJob) {
        let ours = self.related.entry(name).or_insert_with(|| job.clone());
        ours.relation = ours.relation.min(job.relation);
        ours.place = ours.place.take().or(job.place);
    }
}

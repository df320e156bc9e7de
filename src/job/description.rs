//! All that a host tells a node about its job.

use std::ffi::CStr;
use std::path::PathBuf;
use std::sync::Arc;

use super::app::{App, Variables};
use super::idset::IdSet;
use super::map::JobMap;
use super::names::{Address, BrokerRank, NodeIndex, Proc, Rank};
use super::options::Options;

#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    /// The CPUs that the node's ranks inherit.
    pub cpus: IdSet,
    /// The shell option `cpu-affinity`.
    pub option: String,
}

/// A job as one of its nodes sees it.
pub struct Job {
    pub map: Arc<JobMap>,
    /// This node's index in the job.
    pub index: u32,
    /// The id that the user knows the job by.
    pub label: String,
    pub apps: Vec<App>,
    /// If a rank of another job spawned this one: that rank, and its node.
    pub parent: Option<(Proc, Address)>,
    pub universe_size: u32,
    pub options: Options,
    /// What the ranks inherit from the user.
    pub variables: Variables,
    /// Private to this node of this job. The host removes it.
    pub tmpdir: PathBuf,
    /// Like `tmpdir`, but in memory.
    pub shm_dir: PathBuf,
    /// The machine as hwloc XML, if the host has that already.
    pub topology: Option<String>,
    pub binding: Binding,
    pub oversubscribed: bool,
    /// Variables of the host's for ranks whose user has not set them, and string keys for all.
    pub host_defaults: Vec<(&'static str, String)>,
    pub host_keys: Vec<(&'static CStr, String)>,
}

impl Job {
    pub fn address(&self) -> Address {
        self.map.address_at(self.map.broker_of(self.node()).unwrap_or(BrokerRank(0)))
    }

    pub(crate) fn node(&self) -> NodeIndex {
        NodeIndex(self.index)
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.index == 0
    }

    pub fn host(&self) -> &str {
        self.map.host_name(self.node())
    }

    pub fn local_ranks(&self) -> IdSet {
        self.map.ranks_of(self.node())
    }

    /// Whether ranks get keys about each rank on other nodes.
    pub(crate) fn has_remote_keys(&self) -> bool {
        self.map.size() <= self.options.remote_keys_limit || self.map.nodes.len() == 1
    }

    pub fn app_of(&self, rank: Rank) -> Option<(u32, &App)> {
        App::of(&self.apps, rank)
    }

    /// Holds the ranks' own directories.
    pub fn namespace_dir(&self) -> PathBuf {
        self.tmpdir.join("pmix")
    }

    pub fn rank_dir(&self, rank: Rank) -> PathBuf {
        self.namespace_dir().join(rank.to_string())
    }
}

//! Plain data about a job: its layout, options, and what its ranks may ask.
#![forbid(unsafe_code)]

pub mod activation;
#[path = "../launch/binding.rs"]
pub mod binding;
#[path = "publish.rs"]
pub mod directory;
#[path = "../launch/environment.rs"]
pub mod environment;
pub mod hostlist;
mod idset;
mod layout;
#[path = "../launch/multi_prog.rs"]
pub mod multi_prog;
mod names;
pub mod options;
mod request;
pub mod spawn;

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use idset::IdSet;
pub use layout::Layout;
pub use names::{Address, JobId, Namespace, Proc, Rank};
pub use options::Options;
pub use request::*;
pub use spawn::Failure;

/// Environment variables by name.
pub type Variables = BTreeMap<String, String>;

/// Where a job's ranks are. It is the same on every node, and all that another job needs to know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobMap {
    pub id: JobId,
    pub name: Namespace,
    pub layout: Layout,
    /// The host's numbers for the job's nodes. The nth lowest is the layout's node n.
    pub nodes: IdSet,
    /// A distinct name for each node, in the layout's order.
    pub hosts: Vec<String>,
    /// Whether the job goes on when ranks die.
    pub fault_tolerant: bool,
}

impl JobMap {
    pub fn size(&self) -> u32 {
        self.layout.size()
    }

    pub fn all_ranks(&self) -> IdSet {
        IdSet::below(self.size())
    }

    pub fn address(&self, node: u32) -> Address {
        Address { job: self.id, node }
    }

    /// The first node, which decides how the job ends.
    pub fn leader(&self) -> Address {
        self.address(self.nodes.first().unwrap_or(0))
    }

    pub fn address_of(&self, rank: Rank) -> Option<Address> {
        Some(self.address(self.nodes.nth(self.layout.node_of(rank)?)?))
    }

    /// The ranks on the node that the host numbers `node`.
    pub fn ranks_on(&self, node: u32) -> IdSet {
        let index = self.nodes.position(node);
        index.map(|index| self.layout.ranks_on(index)).unwrap_or_default()
    }

    /// The host's numbers for the nodes that hold any of `ranks`.
    pub fn nodes_of(&self, ranks: &IdSet) -> IdSet {
        if *ranks == self.all_ranks() {
            return self.nodes.clone();
        }
        let indexes = self.layout.nodes_of(ranks);
        indexes.iter().filter_map(|index| self.nodes.nth(index)).collect()
    }

    pub fn host(&self, index: u32) -> &str {
        self.hosts.get(index as usize).map_or("?", String::as_str)
    }

    pub fn host_of(&self, rank: Rank) -> &str {
        self.layout.node_of(rank).map_or("?", |index| self.host(index))
    }
}

/// One program of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct App {
    pub ranks: IdSet,
    pub argv: Vec<String>,
    pub cwd: String,
    /// What a spawned program gets beyond the job's environment.
    pub variables: Variables,
}

impl App {
    /// The rank's program and its number.
    pub fn of(apps: &[Self], rank: Rank) -> Option<(u32, &Self)> {
        (0..).zip(apps).find(|(_, app)| app.ranks.contains(rank))
    }
}

/// A job as one of its nodes sees it.
pub struct Job {
    pub map: Arc<JobMap>,
    /// This node's place in the layout.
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
    pub binding: binding::Binding,
    pub oversubscribed: bool,
    /// Variables of the host's for ranks whose user has not set them, and string keys for all.
    pub host_defaults: Vec<(&'static str, String)>,
    pub host_keys: Vec<(&'static CStr, String)>,
}

impl Job {
    pub fn address(&self) -> Address {
        self.map.address(self.map.nodes.nth(self.index).unwrap_or(0))
    }

    pub fn host(&self) -> &str {
        self.map.host(self.index)
    }

    pub fn local_ranks(&self) -> IdSet {
        self.map.layout.ranks_on(self.index)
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

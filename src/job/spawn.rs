//! The jobs of `PMIx_Spawn`.

use serde::{Deserialize, Serialize};

use super::app::App;
use super::hostfile::HostSlots;
use super::map::JobMap;
use super::mapping::Mapping;
use super::names::{Address, Namespace, Proc, Rank};
pub use super::process::Failure;

/// What a rank asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Spawn {
    pub parent: Proc,
    pub apps: Vec<App>,
    /// Where they may run. Empty for anywhere.
    pub hosts: Vec<String>,
}

/// What a rank asks for besides.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Directives {
    /// One for each program.
    pub mappings: Vec<Mapping>,
    /// The host files that have yet to be read into those.
    pub host_files: Vec<HostFile>,
    /// `PMIX_NOTIFY_COMPLETION`.
    pub notify_completion: bool,
    /// The hints that are not implemented.
    pub ignored: Vec<String>,
}

#[doc(hidden)]
#[derive(Clone, Debug, PartialEq)]
pub struct HostFile {
    pub program: usize,
    pub path: String,
    /// Whether it is an `add-hostfile`.
    pub adds: bool,
}

/// The rank of the host's own job that a spawned job descends from, and whose output it shares.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputOwner {
    pub node: Address,
    pub rank: Rank,
}

/// A spawned job that runs inside its parent's allocation, served by the same PMIx servers.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InsideJob {
    pub map: std::sync::Arc<JobMap>,
    pub origin: Origin,
    pub mappings: Vec<Mapping>,
    pub output: OutputOwner,
}

/// A spawned job that the host is to run as a job of its own.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq)]
pub struct SeparateJob {
    pub origin: Origin,
    pub mappings: Vec<Mapping>,
    pub output: OutputOwner,
}

/// What a spawned job knows of its making.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub name: Namespace,
    pub parent: Proc,
    /// The parent's node, which waits for the job and takes its output.
    pub spawner: Address,
    pub apps: Vec<App>,
}

/// What the host reports of a job that it was asked to spawn.
#[derive(Debug, Serialize, Deserialize)]
pub enum ChildEvent {
    /// It has its resources.
    Placed,
    /// It is over, or never began, and its output has been passed on.
    Ended(Option<Failure>),
}

impl Origin {
    pub fn size(&self) -> u32 {
        self.apps.iter().map(|app| app.ranks.len()).fold(0, u32::saturating_add)
    }
}

impl Spawn {
    /// The start of the names by which Open MPI's parent and children find each other.
    pub fn port(&self) -> Option<String> {
        self.apps.first()?.variables.get("OMPI_PARENT_PORT").cloned()
    }
}

/// The released way to say where a child runs is one list of hosts for all of its programs.
impl Directives {
    pub(crate) fn of_hosts(spawn: &Spawn) -> Self {
        let hosts = spawn.hosts.iter().map(|name| HostSlots { name: name.clone(), slots: None });
        let mapping = Mapping { hosts: hosts.collect(), ..Mapping::default() };
        Self { mappings: vec![mapping; spawn.apps.len()], ..Self::default() }
    }
}

impl SeparateJob {
    pub(crate) fn host_names(&self) -> Vec<String> {
        let hosts = self.mappings.iter().flat_map(|mapping| mapping.hosts.iter().cloned());
        super::hostfile::merged(hosts.collect()).into_iter().map(|host| host.name).collect()
    }
}

//! The jobs of `PMIx_Spawn`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::app::App;
use super::ending::Failure;
use super::ids::{Address, Endpoint, Namespace, Proc, Rank};

/// The arguments of a rank's `PMIx_Spawn`.
#[derive(Clone, Debug, PartialEq)]
pub struct Spawn {
    pub parent: Proc,
    pub apps: Vec<App>,
    /// The host files that have yet to be read into the programs' mappings.
    pub host_files: Vec<HostFile>,
    /// The hints that are not implemented.
    pub ignored: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostFile {
    pub program: usize,
    pub path: String,
    /// Whether it is an `add-hostfile`.
    pub adds: bool,
}

/// A spawned job that has been named. It may run on the allocation's cores, or as a job of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Child {
    pub origin: Origin,
    pub apps: Vec<App>,
}

/// A spawned job's name, and what it knows of its parent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub name: Namespace,
    pub parent: Proc,
    /// The parent's node, which waits for the job.
    pub spawner: Address,
    pub output: OutputOwner,
    /// The parent's libpmix, for a child that has servers of its own.
    pub library: Option<PathBuf>,
}

/// The rank of the host's own job that a spawned job descends from, and whose output it shares.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputOwner {
    pub node: Address,
    pub rank: Rank,
}

/// What the host reports of a job that it was asked to spawn.
#[derive(Debug, Serialize, Deserialize)]
pub enum ChildEvent {
    /// The job has been given its resources.
    Placed,
    /// The job is over, or never began, and its output has been passed on.
    Ended(Option<Failure>),
}

impl Spawn {
    /// Open MPI's parent port: the prefix of the published names by which parent and children find each
    /// other.
    pub fn port(&self) -> Option<String> {
        self.apps.first()?.variables.get("OMPI_PARENT_PORT").cloned()
    }
}

impl Origin {
    /// The parent's job on the parent's node.
    pub fn spawning_endpoint(&self) -> Endpoint {
        Endpoint::at(self.spawner, self.parent.job.index)
    }
}

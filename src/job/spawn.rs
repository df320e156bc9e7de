//! The jobs of `PMIx_Spawn`.

use serde::{Deserialize, Serialize};

use super::app::App;
use super::names::{Address, Namespace, Proc};
pub use super::process::Failure;

/// What a rank asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Spawn {
    pub parent: Proc,
    pub apps: Vec<App>,
    /// Where they may run. Empty for anywhere.
    pub hosts: Vec<String>,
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

//! The shell option by which a job of our own making learns what its jobspec cannot say.

use std::ffi::CStr;

use flux_pmix_core::job::{App, Origin, Rules};
use flux_pmix_core::notation::IdSet;
use serde::{Deserialize, Serialize};

use super::bypass::Ownership;
use super::forwarding::Forwarding;
use super::resource_set::CoreSets;
use crate::transfer::preload::Preload;

pub const OPTION: &CStr = c"pmix-plan";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    pub apps: Vec<App>,
    pub rules: Rules,
    /// For a spawned job.
    pub origin: Option<Origin>,
    /// The cores of the jobs that it descends from, which its own children cannot wait for.
    pub held: CoreSets,
    /// The rest is for a job of mpiexec's and its descendants.
    pub forwarding: Option<Forwarding>,
    pub umask: Option<u32>,
    /// Unless they wait for the scheduler.
    pub ownership: Option<Ownership>,
    pub bindings: Vec<NodeBindings>,
    pub preloads: Vec<Preload>,
}

/// The CPUs on some nodes that are alike.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeBindings {
    pub brokers: IdSet,
    /// All that mpiexec has there.
    pub all: IdSet,
    /// Those of each local rank. Empty if the ranks are not bound.
    pub of_ranks: Vec<IdSet>,
}

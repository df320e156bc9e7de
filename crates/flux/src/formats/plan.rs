//! The shell option `pmix-plan`. It tells a job that mpiexec or a spawn has submitted what the rest
//! of its jobspec cannot express.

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
    /// The cores held by this job's ancestors. Its own children cannot wait for those to come free.
    pub held: CoreSets,
    /// This and the fields below are for a job of mpiexec's and its descendants.
    pub forwarding: Option<Forwarding>,
    pub umask: Option<u32>,
    /// `None` if these jobs wait for the scheduler.
    pub ownership: Option<Ownership>,
    pub bindings: Vec<NodeBindings>,
    pub preloads: Vec<Preload>,
}

/// The CPUs on some nodes that are alike.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeBindings {
    pub brokers: IdSet,
    /// All CPUs that mpiexec may use on each of these nodes.
    pub all: IdSet,
    /// The CPUs of each local rank. Empty if the ranks are not bound.
    pub of_ranks: Vec<IdSet>,
}

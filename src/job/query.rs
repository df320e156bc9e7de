//! The questions and results of `PMIx_Query_info`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::idset::IdSet;
use super::map::JobMap;
use super::names::{Namespace, Proc};
use super::process::Ending;

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Query {
    /// The running jobs that this node knows.
    Namespaces,
    /// Those, and the processes of one.
    ProcTable(ProcTableQuery),
    /// Where the ranks of one job are, or else those of this job and the ones connected to it.
    JobMaps(Option<Namespace>),
}

impl Query {
    pub(crate) fn job(self) -> Option<Namespace> {
        match self {
            Self::Namespaces => None,
            Self::ProcTable(ProcTableQuery { job, .. }) | Self::JobMaps(job) => job,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProcTableQuery {
    /// `None` for this job.
    pub job: Option<Namespace>,
    pub this_node_only: bool,
}

/// What a [`Query`] did not ask for is empty.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueryResults {
    pub namespaces: Vec<Namespace>,
    /// The ranks of each process set of the first of those.
    pub psets: BTreeMap<String, IdSet>,
    /// The command line of its first program.
    pub command_line: String,
    pub proc_table: Vec<ProcInfo>,
    pub job_maps: Vec<Arc<JobMap>>,
}

/// A row of the process table: a `pmix_proc_info_t`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcInfo {
    pub proc: Proc,
    pub host: String,
    pub program: String,
    pub pid: i32,
    pub connected: bool,
    pub ending: Option<Ending>,
}

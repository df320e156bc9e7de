//! The questions and results of `PMIx_Query_info`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::job::{Ending, Namespace, Proc};
use crate::notation::IdSet;

/// Where a `job` may be left out, it is the client's own.
#[derive(Clone, Debug, PartialEq)]
pub enum Query {
    /// The running jobs that the client's knows, and its own process sets.
    Namespaces,
    /// Those, and the processes of one.
    ProcTable {
        job: Option<Namespace>,
        this_node_only: bool,
    },
    JobSize(Option<Namespace>),
    /// The nodes of one job, or else of all that descend from the one that the user has started.
    Nodes(Option<Namespace>),
    /// The same for the ranks on one node.
    Peers {
        job: Option<Namespace>,
        host: String,
    },
}

impl Query {
    pub fn job(&self) -> Option<Namespace> {
        match *self {
            Self::Namespaces => None,
            Self::ProcTable { job, .. }
            | Self::JobSize(job)
            | Self::Nodes(job)
            | Self::Peers { job, .. } => job,
        }
    }
}

/// What a [`Query`] did not ask for is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueryResults {
    pub namespaces: Vec<Namespace>,
    /// The ranks of each process set of the first of those.
    pub psets: BTreeMap<String, IdSet>,
    /// The command line of its first program.
    pub command_line: String,
    pub proc_table: Vec<ProcInfo>,
    pub job_size: u32,
    pub nodes: Vec<String>,
    pub peers: Vec<Proc>,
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

//! The questions and results of `PMIx_Query_info`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::job::{Ending, Namespace, Proc};
use crate::notation::IdSet;

/// A `job` of `None` means the client's own job, except in `Nodes` and `Peers`.
#[derive(Clone, Debug, PartialEq)]
pub enum Query {
    /// The running jobs that the client's job knows of, and the process sets of the client's job.
    Namespaces,
    /// The processes of one job, in addition to the results of `Namespaces`.
    ProcTable {
        job: Option<Namespace>,
        this_node_only: bool,
    },
    JobSize(Option<Namespace>),
    /// The nodes of `job`, or with `None` those of the job that the user has started and all its
    /// descendants.
    Nodes(Option<Namespace>),
    /// The ranks on `host`, of the same jobs as for `Nodes`.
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

/// `proc_table`, `nodes` and `peers` are empty unless the [`Query`] has asked for them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct QueryResults {
    pub namespaces: Vec<Namespace>,
    /// The ranks of each process set of the client's job, which is the first of `namespaces`.
    pub psets: BTreeMap<String, IdSet>,
    /// The command line of the first program of the client's job.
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

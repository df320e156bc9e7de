//! The calls that a client waits in, and the replies or refusals that end them.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::publish::{NameRequest, Published};
use super::query::{Query, QueryResults};
use crate::exchange::{Collective, Members, Packed};
use crate::inspection::Command;
use crate::inspection::report::Report;
use crate::job::{Namespace, Proc, Spawn};
use crate::notation::IdSet;

/// Who makes a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    Rank(Proc),
    /// A debugger or the like, which belongs to no job.
    Tool,
    /// The user, through a command that the host offers, such as `flux pmix ps`.
    User,
    /// libpmix asks once for all the local ranks that wait in one collective, or for one rank's data.
    Server,
}

impl Client {
    /// The rank that asks. Any other client is refused, for the calls that only ranks may make.
    pub fn rank(self) -> Result<Proc, Refusal> {
        if let Self::Rank(proc) = self { Ok(proc) } else { Err(Refusal::NotSupported) }
    }
}

/// A call that a client waits in.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// `PMIx_Fence`, `PMIx_Connect`, `PMIx_Disconnect` or `PMIx_Group_construct`. This node's members
    /// have arrived, bringing `data`. If it `lacks_member`, libpmix has gone ahead without a lost one.
    Collective { what: Collective, data: Bytes, timeout: Option<Duration>, lacks_member: bool },
    /// `PMIx_Get` of the data that a rank on another node has committed. It waits until the data holds
    /// `key`.
    Fetch { target: Proc, key: Option<String>, timeout: Option<Duration> },
    /// `PMIx_Get` of a job-level key of another job.
    JobInfo { job: Namespace, timeout: Option<Duration> },
    /// `PMIx_Publish`, `PMIx_Lookup` or `PMIx_Unpublish`.
    Names(NameRequest),
    /// `PMIx_Spawn`.
    Spawn(Spawn),
    /// `PMIx_Query_info`, `PMIx_Resolve_nodes` or `PMIx_Resolve_peers`.
    Query(Query),
    /// `PMIx_Job_control`. If `targets` is empty, the client's whole job is signalled.
    Signal { targets: Members, signal: i32 },
    /// `PMIx_Abort`.
    Abort { code: i32, message: String },
    /// A command of a user or a tool, for all nodes but those with the `silent` broker ranks.
    Command { command: Command, silent: IdSet },
}

impl Request {
    /// The jobs whose layout must be known before the request can be served.
    pub fn jobs(&self) -> Vec<Namespace> {
        match self {
            Self::Collective { what: Collective { members, .. }, .. }
            | Self::Signal { targets: members, .. } => members.jobs().collect(),
            Self::Fetch { target: Proc { job, .. }, .. } | Self::JobInfo { job, .. } => vec![*job],
            Self::Query(query) => Vec::from_iter(query.job()),
            Self::Names(_) | Self::Spawn(_) | Self::Abort { .. } | Self::Command { .. } => {
                Vec::new()
            }
        }
    }
}

pub type Answer = Result<Reply, Refusal>;

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Done,
    Data(Bytes),
    Found(Vec<Published>),
    Spawned(Namespace),
    Query(QueryResults),
    ServerUri(String),
    Report(Report),
    /// The outcome of a collective: the data of all members, and a `context` id that no other has had.
    Gathered {
        data: Packed,
        context: u64,
    },
}

/// Why a request was not met.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Refusal {
    BadParameter,
    CannotStart,
    Exists,
    NotFound,
    NotSupported,
    Timeout,
    /// A process or job that it needed has ended.
    Unreachable,
}

/// What a local rank has committed for ranks on other nodes.
#[derive(Debug)]
pub struct Committed {
    pub data: Option<Bytes>,
    /// Whether the rank had ended before this was read, so that it will commit no more.
    pub last: bool,
}

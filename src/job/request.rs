//! What ranks ask of their node, and the answers, free of libpmix's types.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::collective::Collective;
use super::command::{Command, Findings};
use super::idset::IdSet;
use super::names::{Namespace, Proc};
use super::publish::{NameRequest, Published};
use super::query::{ProcInfo, ProcTableQuery, Query, QueryResults};
use super::spawn::{Directives, Spawn};

/// A PMIx call that a rank or a tool waits in.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// `PMIx_Fence`, `PMIx_Connect`, `PMIx_Disconnect` or `PMIx_Group_construct`. All of this
    /// node's members have arrived, bringing `data`.
    Collective { what: Collective, data: Bytes, timeout: Option<Duration> },
    /// `PMIx_Get` of what a rank on another node has committed, once that holds `key`.
    Fetch { target: Proc, key: Option<String>, timeout: Option<Duration> },
    /// `PMIx_Get` of a key of another job as a whole.
    #[doc(hidden)]
    JobInfo { job: Namespace, timeout: Option<Duration> },
    /// `PMIx_Publish`, `PMIx_Lookup` or `PMIx_Unpublish`.
    Names(NameRequest),
    /// The released form of [`Self::DirectedSpawn`].
    Spawn(Spawn),
    /// `PMIx_Spawn`.
    #[doc(hidden)]
    DirectedSpawn(Spawn, Directives),
    /// `PMIx_Query_info`, `PMIx_Resolve_nodes` or `PMIx_Resolve_peers`.
    #[doc(hidden)]
    Query(Query),
    /// A user's command or `PMIx_Job_control`. The nodes with the `silent` broker ranks are left out.
    #[doc(hidden)]
    Command { command: Command, silent: IdSet },
    /// The released form of [`Self::JobInfo`].
    Introduce(Namespace),
    /// The released form of [`Self::Query`], which [`Reply::Survey`] answers.
    Survey(Option<ProcTableQuery>),
}

impl Request {
    /// The jobs whose layout is needed to meet it.
    pub fn jobs(&self) -> Vec<Namespace> {
        match self {
            Self::Collective { what, .. } => what.members.jobs().collect(),
            Self::Fetch { target: Proc { job, .. }, .. }
            | Self::JobInfo { job, .. }
            | Self::Introduce(job) => vec![*job],
            Self::Query(query) => Vec::from_iter(query.job()),
            Self::Survey(table) => Vec::from_iter(table.and_then(|table| table.job)),
            Self::Command { .. } | Self::Names(_) | Self::Spawn(_) | Self::DirectedSpawn(..) => {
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
    #[doc(hidden)]
    Query(QueryResults),
    /// With the broker ranks of the nodes that gave no answer.
    #[doc(hidden)]
    Findings(Box<Findings>, IdSet),
    Survey {
        jobs: Vec<Namespace>,
        processes: Vec<ProcInfo>,
    },
    /// The outcome of a collective: everyone's data, and a number that no other has had.
    Gathered {
        data: Bytes,
        context: u64,
    },
    /// The same within the protocol, which joins the pieces as it hands the reply out.
    #[doc(hidden)]
    GatheredInPieces {
        pieces: Vec<Bytes>,
        context: u64,
    },
}

impl Reply {
    pub(crate) fn joined(self) -> Self {
        let Self::GatheredInPieces { pieces, context } = self else { return self };
        let data = if let [whole] = &pieces[..] { whole.clone() } else { pieces.concat().into() };
        Self::Gathered { data, context }
    }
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
    /// The rank had ended before this was read, so there will be no more.
    pub last: bool,
}

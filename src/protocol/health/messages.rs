//! The messages between nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Ticket;
use super::family::Kinship;
use super::fate::Fates;
use super::names::Naming;
use super::peers::Peer;
use crate::job::directory::Process;
use crate::job::{Event, Failure, IdSet, Kind, Namespace, Rank, Refusal, Stage};

/// The digest of a [`crate::job::Collective`].
pub type Key = u128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    Collective(Key, Step),
    Fetch(Fetch),
    Fetched(Ticket, Result<Bytes, Refusal>),
    Report(Report),
    /// With `relay`, the receiver passes it on along the job's tree.
    Notice {
        notice: Notice,
        relay: bool,
    },
    /// From the leader: this member of the collective is gone.
    Doubt(Key, Rank),
    /// From the supervisor to its own node: all ranks are gone, and then all spawned jobs too.
    RanksOver,
    AllDone,
    /// Tell the sender about this job, now and whenever that changes.
    Describe(Namespace),
    /// Likewise but once, to the home of a spawned job.
    Locate(Namespace),
    Described(Namespace, Option<Peer>),
    Kinship(Kinship),
    Naming(Naming),
    /// Asks for a node's part of the process table.
    Count(Ticket),
    Counted(Ticket, Vec<Process>),
}

/// A move in a collective. `round` counts its completions where the tree may change, and `view`
/// is a digest of the nodes that the sender takes to be in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// The sender and all below it have arrived.
    Up {
        round: u64,
        view: u64,
        data: Bytes,
    },
    /// Everyone has arrived.
    Down {
        round: u64,
        next_round: u64,
        context: u64,
        data: Bytes,
    },
    /// The sender wants its `Up` back. A `Down` that crosses this wins.
    Retract,
    Retracted {
        view: u64,
    },
    /// The tree changed under the sender, which may have missed the `Down`.
    Ask {
        round: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fetch {
    pub ticket: Ticket,
    pub rank: Rank,
    pub key: Option<String>,
    pub timeout: Option<Duration>,
}

/// From any node to its leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    Abort {
        rank: Rank,
        status: u8,
    },
    /// These ranks are gone. With `all`, none of the sender's is left.
    Fates {
        fates: Fates,
        all: bool,
    },
    /// Nor is any job that they spawned.
    Done,
    /// Another job's failure ends this one, `at_once` or by deciding its status.
    Failed {
        failure: Failure,
        at_once: bool,
    },
    /// A rank that had dropped its connection has made a new one.
    Returned(Rank),
    /// All that the sender's ranks have been waiting for a while.
    Blocked(BTreeMap<Key, Blocked>),
    /// The job cannot end well without this rank, which is gone.
    Stuck(Rank),
}

/// Some ranks' wait for others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Blocked {
    /// `None` for gets, whose targets are then the members.
    pub kind: Option<Kind>,
    pub stage: Option<Stage>,
    pub members: IdSet,
    pub other_jobs: Vec<Namespace>,
    pub waiting: IdSet,
    pub age: Duration,
}

/// For all nodes of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    Event(Event),
    /// This rank left without finalizing a second ago. Is any still connected?
    RollCall(Rank),
    /// A fault-tolerant job goes on without these ranks.
    Dead(IdSet),
    /// All nodes are done.
    Finished,
}

impl Message {
    /// The ranks' data, if it is a message that carries any.
    pub fn payload(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Collective(_, Step::Up { data, .. } | Step::Down { data, .. })
            | Self::Fetched(_, Ok(data)) => Some(data),
            _ => None,
        }
    }
}

impl From<Report> for Message {
    fn from(report: Report) -> Self {
        Self::Report(report)
    }
}

//! The messages between nodes.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Ticket;
use crate::job::{Event, Rank, Refusal};

/// The digest of a [`crate::job::Collective`].
pub type Key = u128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    Collective(Key, Step),
    Fetch(Fetch),
    Fetched(Ticket, Result<Bytes, Refusal>),
    Report(Report),
    Notice(Notice),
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
    /// A rank that aborted has ended, so its output is complete.
    Aborted,
    /// All of the sender's ranks have ended.
    Done,
}

/// For all nodes of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    Event(Event),
    /// All nodes are done.
    Finished,
}

impl From<Report> for Message {
    fn from(report: Report) -> Self {
        Self::Report(report)
    }
}

impl From<Notice> for Message {
    fn from(notice: Notice) -> Self {
        Self::Notice(notice)
    }
}

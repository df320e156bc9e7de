//! What ranks are doing when no message moves.

use serde::{Deserialize, Serialize};

use super::frame::Frame;

/// What can be told of a rank from its message counters alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sign {
    /// Or it is starting, or has not been watched for long enough.
    Moving,
    /// Its counters stand still. It `is_new` until its stack has been looked at.
    Quiet { is_new: bool },
    /// Its MPI has no counters that we know.
    Unreadable,
}

/// From two samples of a rank. Ranks that do the same merge, whichever peers they have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Activity {
    pub doing: Doing,
    /// The MPI function that it is in, and the innermost call of the program's own.
    pub call: Option<String>,
    pub place: Option<Frame>,
    /// The first few that it is blocked on.
    pub messages: Vec<Message>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Doing {
    /// Nothing but one of the ranks that its group `needs` can make it go on.
    Blocked,
    /// It waits in `MPI_Finalize`, and will send no more.
    Finalizing,
    Ended,
    /// In MPI, and not known to be blocked: it may move data, or wait for a file, a thread or another job.
    InMpi,
    OutsideMpi,
    /// By a signal or a debugger.
    Stopped,
    /// Its counters move.
    Communicating,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Message {
    pub direction: Direction,
    /// `None` for any tag, or one that is not known.
    pub tag: Option<i32>,
    pub communicator: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    From,
    FromAny,
    To,
    /// Its peer is not known.
    Unknown,
    /// It is one of a collective's own.
    Collective,
}

impl Activity {
    pub fn just(doing: Doing) -> Self {
        Self { doing, call: None, place: None, messages: Vec::new() }
    }

    /// A server that waits for any client is not kept waiting by one.
    pub fn names_its_peers(&self) -> bool {
        let is_vague = |message: &Message| {
            matches!(message.direction, Direction::FromAny | Direction::Unknown)
        };
        self.doing == Doing::Blocked && !self.messages.iter().any(is_vague)
    }
}

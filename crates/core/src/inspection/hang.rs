//! What ranks are doing when no message moves.

use serde::{Deserialize, Serialize};

use super::frame::Frame;

/// Whether a rank makes progress, judged by its message counters alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sign {
    /// The counters change, or the rank is still starting, or it has not been watched for long enough.
    Moving,
    /// The counters do not change. `is_new` holds until the rank's stack has been sampled.
    Quiet { is_new: bool },
    /// The rank's MPI library has no counters that we can read.
    Unreadable,
}

/// What a rank is doing, judged by two samples. The peers are kept in the `RankGroup`, so that ranks which
/// do the same with different peers are merged.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Activity {
    pub doing: Doing,
    /// The MPI function that the rank is in.
    pub call: Option<String>,
    /// The innermost call in the program's own code.
    pub place: Option<Frame>,
    /// The first few messages that the rank is blocked on.
    pub messages: Vec<Message>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Doing {
    /// Blocked in MPI: only one of the ranks in its group's `needs` can release it.
    Blocked,
    /// It waits in `MPI_Finalize`, and will send no more.
    Finalizing,
    Ended,
    /// In MPI, and not known to be blocked: it may move data, or wait for a file, a thread or another job.
    InMpi,
    OutsideMpi,
    /// Stopped by a signal or a debugger.
    Stopped,
    /// Its message counters change.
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
    /// A message that MPI uses inside a collective.
    Collective,
}

impl Activity {
    pub fn just(doing: Doing) -> Self {
        Self { doing, call: None, place: None, messages: Vec::new() }
    }

    /// Whether the rank is blocked on specific peers only. A rank that receives from any source, as a
    /// server does, is not held up by any one client.
    pub fn names_its_peers(&self) -> bool {
        let is_vague = |message: &Message| {
            matches!(message.direction, Direction::FromAny | Direction::Unknown)
        };
        self.doing == Doing::Blocked && !self.messages.iter().any(is_vague)
    }
}

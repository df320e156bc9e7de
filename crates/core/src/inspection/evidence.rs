//! What the samples of a rank show. The verdict on a job is made from this alone.

use serde::{Deserialize, Serialize};

use super::frame::Frame;

/// What a round of the watch shows of a rank's progress. Each live rank has one of the first three, and
/// may have some of the others too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Progress {
    /// None of its processes has loaded a communication library.
    NoLibrary,
    /// It is not known to have stayed in a call for all of `pmix.stall-warning`.
    Moving,
    Stalled,
    /// Its stack or its message counters have been read in this round.
    Sampled,
    /// It has pending requests, and its message counters have stood still for that time. `is_new` holds
    /// until the requests have been matched to its stack.
    Quiet {
        is_new: bool,
    },
    /// Its library's requests cannot be read, so it can never be shown to be in a deadlock.
    UnreadableRequests,
}

/// What a rank is doing, judged by two samples. Its peers are kept in the `WaitGraph`, so that ranks which
/// do the same with different peers can share a line of the report.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Activity {
    pub doing: Doing,
    /// The public name of the library's function that the rank is in.
    pub call: Option<String>,
    /// The innermost call in the user's own code.
    pub place: Option<Frame>,
    /// The first few messages that the rank is blocked on.
    pub messages: Vec<Message>,
    /// The root that the program has given to a collective.
    pub root: Option<u32>,
}

/// "MPI" stands for any communication library here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Doing {
    /// Only a message of one of its peers in the `WaitGraph` can end its call.
    Blocked,
    /// It waits in `MPI_Finalize`, and will send no more.
    Finalizing,
    Ended,
    /// Its call has not returned. What that waits for is not known.
    Stalled,
    /// Each sample has found it in the same call with the same callers, but the kernel gives no way to
    /// show that the call has not returned in between.
    SeemsStalled,
    /// It makes one call such as `MPI_Test` over and over, with no sign of progress.
    Polling,
    /// In a call that it may just have entered, or while it moves data or another thread works.
    InMpi,
    /// It runs the program's own code within a call: an operator, or a handler of errors or signals.
    InCallback,
    OutsideMpi,
    /// It has loaded no communication library.
    NoLibrary,
    /// Stopped by a signal, a debugger or `pmix.hold`.
    Stopped,
    /// Its message counters change, or its calls return.
    Communicating,
}

impl Doing {
    /// Whether the rank has stayed in its call.
    pub fn stands_still(self) -> bool {
        use Doing::*;
        matches!(self, Blocked | Finalizing | Stalled | SeemsStalled | Polling)
    }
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
        Self { doing, call: None, place: None, messages: Vec::new(), root: None }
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

//! What the shell asks its helper, `flux-pmix unwind`, and what that answers.

use std::path::PathBuf;

use flux_pmix_core::inspection::evidence::Activity;
use flux_pmix_core::job::Rank;
use flux_pmix_core::notation::IdSet;
use serde::{Deserialize, Serialize};

use crate::snapshot::Snapshot;

/// The helper sends this first, and then why it cannot work, if there is a reason. Raise it with any change
/// to a released question or answer: the package may be upgraded under a running job.
pub const VERSION: u32 = 1;

/// The answer is the value that the variant names, or an error text.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// Names the process that the next five questions are about. This and `Follow` come with a descriptor of
    /// its memory, which Yama lets only an ancestor open.
    Open { pid: i32 },
    /// Whether Python's frames can be read. Finding them takes too long to keep a thread stopped for it.
    FindInterpreter,
    /// A thread's frames in Python, the outermost first.
    Script { thread: i32 },
    /// For each thread, its frames with the outermost first, or why there are none.
    Stacks { threads: Vec<Snapshot>, full_depth: bool },
    /// A [`Sample`]. The main thread comes first. Requests are matched to calls only if the process is this
    /// rank of an `MPI_COMM_WORLD` of this size.
    Sample { threads: Vec<Snapshot>, identity: Option<(Rank, u32)>, with_place: bool },
    /// The user's frame in the thread that is in `PMIx_Abort`, if there is one.
    Abort { threads: Vec<Snapshot> },
    /// Has the helper keep a process's memory for `Counters`.
    Follow { pid: i32 },
    /// The [`Counters`] of each process, or `None` if it is not followed, or has ended or run another
    /// program. The helper stops following all others.
    Counters { pids: Vec<i32> },
    /// The frames, with the innermost first, of the `trace` that Open MPI has written at a crash. Relative
    /// paths in the trace are searched for in `directories`.
    Crash { trace: String, directories: Vec<PathBuf> },
}

/// A process's message counters, as the helper has read them from its MPI library.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Counters {
    /// `digest` changes whenever a message moves.
    Read {
        digest: u64,
        has_pending_requests: bool,
    },
    /// MPI has not been initialized, or is changing what was being read.
    Changing,
    Unreadable,
}

/// What a process is doing at one moment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// `doing` is one of `Blocked`, `Finalizing`, `Polling`, `InMpi`, `InCallback` and `OutsideMpi`.
    pub activity: Activity,
    /// The ranks that could release it.
    pub needs: IdSet,
    /// The program's threads that are in a call, each with the address that the call returns to.
    pub calls: Vec<(i32, u64)>,
    /// The program's other threads.
    pub other_threads: Vec<i32>,
    /// A hash of the return addresses that lead to the calls.
    pub path_digest: u64,
    /// A hash of the callers' stack frames and saved registers, which a loop's counter would change.
    pub frames_digest: u64,
}

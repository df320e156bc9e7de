//! What the protocol has its node do. Each effect carries all that is needed to do it.

use std::sync::Arc;

use bytes::Bytes;

use crate::input::Ticket;
use crate::inspection::{Command, Findings, LocalRank, Record};
use crate::job::{
    Address, Child, Failure, JobId, JobMap, JobSpec, Level, Namespace, OutputOwner, Proc,
};
use crate::requests::{Answer, Notification};

#[derive(Debug, PartialEq)]
pub enum Effect {
    Send {
        to: Vec<Address>,
        message: Bytes,
    },
    Answer(Ticket, Answer),
    Log(Level, String),
    /// Add a line to a rank's standard error.
    Print(OutputOwner, String),
    /// Add where this local rank has called abort, as that abort is why the job ends.
    PrintAbortPlace(Proc),
    /// Add an entry with this text to the job's eventlog, if the host keeps one.
    Record(Record, String),

    /// Sign a child that a local rank has spawned, and that is to start on the nodes of this map. It
    /// leads to `Input::Signed`.
    Sign(Box<Child>, Arc<JobMap>),
    /// Register a spawned job and start its local ranks, if this signature is valid. It leads to
    /// `Input::Launched`.
    AddJob(Arc<JobSpec>, String),
    /// Drop a job that `AddJob` has added, and that has now ended on all of its nodes.
    RemoveJob(Namespace),
    /// Make a job with no rank here known to libpmix. There is no map if the job does not exist.
    Register(Namespace, Option<Arc<JobMap>>),
    /// A job from `Register` is over, so libpmix need not keep its keys for long.
    Retire(Namespace),
    /// Read what a local rank has committed. Unless it has `ended`, wait for its first commit.
    ReadCommitted {
        proc: Proc,
        ended: bool,
    },
    /// Find out what the local ranks of a job are waiting for.
    ReadWaits(Namespace),
    Notify(Notification),
    /// Send a signal to local ranks, and to what they have started.
    Signal {
        pids: Vec<i32>,
        signal: i32,
    },
    /// Add to `findings` what a command asks about local ranks. It leads to `Input::Examined`.
    Examine {
        number: u64,
        command: Command,
        ranks: Vec<LocalRank>,
        findings: Box<Findings>,
    },

    /// Have the host run a child as a job of its own. It leads to `Input::Child`.
    Submit(Box<Child>),
    /// Have the host kill a child that it runs as a job of its own.
    Cancel(Namespace),
    /// Take back a submitted child that has no cores yet. It must not start, and its end is not reported.
    Withdraw(Namespace),
    /// Report with `Input::JobEnded` when this job fails or ends, at once if it already has.
    Watch(JobId),
    /// Find the leaders of the user's other jobs.
    ListJobs,
    /// Find out whether a node exists, and its wire format. It leads to `Input::Probed`, unless the node
    /// is merely silent.
    Probe(Address),
    /// The host's job uses PMIx, so other nodes may need this one until `Release`.
    Engage,
    /// End the host's job, and with it the allocation, if it uses PMIx.
    Fail(Failure),
    /// End the host's job even if it does not use PMIx, as one of its options asks.
    Terminate(Failure),
    /// No other node needs this one any more.
    Release,
}

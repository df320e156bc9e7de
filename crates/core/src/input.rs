//! All that can happen to a node, as libpmix, the host and other nodes report it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::exchange::{Collective, Kind, Wait};
use crate::inspection::Findings;
use crate::job::{
    Address, BrokerRank, Child, ChildEvent, Ending, Failure, JobId, JobMap, Namespace, Proc,
};
use crate::requests::{Client, Committed, Event, Request};

/// Time since the node started.
pub type Time = Duration;

/// The caller's number for a request, which comes back with the answer.
pub type Ticket = u64;

#[derive(Debug)]
pub enum Input {
    Tick,
    Received(Bytes),
    Request(Ticket, Client, Request),

    /// The server has started, with the libpmix of this major version and path.
    Serving(u8, PathBuf),
    /// A rank of the host's job has connected, and the server cannot start.
    CannotServe(Namespace, Failure),
    /// All of the job's local ranks have been started.
    Launched(Namespace),
    /// A rank's process has been started, with this process id.
    Forked(Proc, i32),
    Connected(Proc),
    /// A digest of the command line with which a rank has connected.
    Arguments(Proc, u64),
    /// Another MPI process has tried to connect as a rank that is connected, and has been refused.
    SecondProcess(Proc),
    Finalized(Proc),
    /// A rank's connection has ended without `PMIx_Finalize`, with the kind of collective that it was in.
    Dropped(Proc, Option<Kind>),
    Exited(Proc, Ending),
    /// The result of `Effect::ReadCommitted`.
    Committed(Proc, Committed),
    /// Some rank of the job has begun to wait.
    Waiting(Namespace),
    /// The result of `Effect::ReadWaits`.
    Waits(Namespace, Vec<Wait>),
    /// The job cannot go on at this node.
    Broken(Namespace, Failure),
    /// A connect or disconnect of several jobs has succeeded.
    Completed(Collective),
    /// A local rank raised an event for ranks beyond this node.
    Raised {
        event: Event,
        beyond_job: bool,
    },
    /// A line for the log about an event that a local rank has raised.
    Notified(String),

    /// The result of `Effect::Sign`: the spawned job and its map, and the signature or why there is none.
    Signed(Box<Child>, Arc<JobMap>, Result<String, Failure>),
    /// A result of `Effect::Submit`.
    Child(Namespace, ChildEvent),
    /// The result of `Effect::Watch`.
    JobEnded(JobId, Option<Failure>),
    /// The result of `Effect::ListJobs`, or why there is none.
    JobsListed(Result<Vec<Address>, String>),
    /// The result of `Effect::Probe`: the node's wire format, or `None` if it is not there.
    Probed(Address, Option<u8>),
    /// The result of the `Effect::Examine` with this number.
    Examined(u64, Box<Findings>),
    /// The node on this broker is gone. Only the leader is told.
    NodeLost(BrokerRank),
    /// The host is sending a signal to the ranks that it runs. It `terminates` the job if that has
    /// been cancelled, or has run out of time.
    Signal {
        signal: i32,
        terminates: bool,
    },
    /// The host will end the job this long from now, if ever.
    TimeLeft(Option<Duration>),
    /// Starts the watch for hangs, once the host's ranks have been started.
    Watch,
    /// A tool or the user ends `pmix.hold`.
    ReleaseHeld,
}

//! The events that ranks raise with `PMIx_Notify_event`, and those that they are given.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::job::{Ending, Failure, Namespace, Proc};

/// An event that a rank raised for others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub code: i32,
    pub source: Proc,
    /// The `pmix_data_range_t`, for libpmix to apply on each node.
    pub range: u8,
    /// The attributes, packed by libpmix.
    pub attributes: Bytes,
}

/// An event for a node's own ranks.
#[derive(Debug, PartialEq)]
pub enum Notification {
    /// One that a rank on another node has raised.
    Raised(Event),
    /// Tells the ranks of job `to` that a rank has died.
    Death { to: Namespace, dead: Proc, ending: Option<Ending> },
    /// Tells the ranks of job `to` that all ranks of job `dead` have died. If `size` is given, the dead
    /// ranks are listed one by one.
    JobDeath { to: Namespace, dead: Namespace, size: Option<u32> },
    /// `PMIX_EVENT_JOB_END` of a spawned job.
    JobEnd(Namespace, Option<Failure>),
    /// Releases ranks that wait for a debugger in `PMIx_Init`.
    DebuggerRelease(Vec<Proc>),
}

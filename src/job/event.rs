//! The events of `PMIx_Notify_event`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::names::Proc;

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

/// How far an event travels. On each node that it reaches, libpmix applies its exact range.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Route {
    /// To no rank: it is only logged.
    Host,
    /// To the ranks of the node that raised it, which libpmix does by itself.
    Node,
    Job,
    /// To the job, and to those that the raising node's ranks have connected to.
    ConnectedJobs,
}

//! Plain data about a job, its notations, and what its ranks may ask. No file is read here.
#![forbid(unsafe_code)]

pub mod activation;
mod allocation;
mod app;
mod collective;
#[doc(hidden)]
pub mod command;
mod description;
mod event;
pub(crate) mod hardware;
#[doc(hidden)]
pub mod hostfile;
pub mod hostlist;
mod idset;
mod layout;
mod map;
#[doc(hidden)]
pub mod mapping;
mod names;
pub mod options;
mod process;
pub(crate) mod publish;
pub(crate) mod query;
#[doc(hidden)]
pub mod report;
mod request;
pub mod spawn;

#[doc(hidden)]
pub use allocation::Allocation;
pub use app::{App, Variables};
pub use collective::{Awaited, Collective, Kind, Members, Stage, Wait};
pub use description::{Binding, Job};
pub use event::Event;
pub(crate) use event::Route;
pub use idset::IdSet;
pub use layout::Layout;
pub use map::JobMap;
pub use names::{Address, JobId, Namespace, Proc, Rank};
pub(crate) use names::{BrokerRank, Endpoint, JobKey, NodeIndex};
pub use options::Options;
#[doc(hidden)]
pub use options::{Policies, SpawnMode};
pub use process::{Ending, Failure, Level, Stream};
pub use query::ProcTableQuery as Table;
pub use request::{Answer, Committed, Refusal, Reply, Request};

/// The paths under which the types of `PMIx_Publish` and of the process table were released.
pub mod directory {
    pub use super::publish::{Lookup, NameRequest, Persistence, Published, Scope};
    pub use super::query::ProcInfo as Process;
}

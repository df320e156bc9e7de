//! Plain data about a job, its notations, and what its ranks may ask. No file is read here.
#![forbid(unsafe_code)]

pub mod activation;
mod app;
mod collective;
mod description;
mod event;
pub mod hostlist;
mod idset;
mod layout;
mod map;
mod names;
pub mod options;
mod process;
pub(crate) mod publish;
pub(crate) mod query;
mod request;
pub mod spawn;

pub use app::{App, Variables};
pub use collective::{Awaited, Collective, Kind, Members, Stage, Wait};
pub use description::{Binding, Job};
pub use event::Event;
pub(crate) use event::Route;
pub use idset::IdSet;
pub use layout::Layout;
pub use map::JobMap;
pub use names::{Address, JobId, Namespace, Proc, Rank};
pub(crate) use names::{BrokerRank, NodeIndex};
pub use options::Options;
pub use process::{Ending, Failure, Level, Stream};
pub use query::ProcTableQuery as Table;
pub use request::{Answer, Committed, Refusal, Reply, Request};

/// The paths under which the types of `PMIx_Publish` and of the process table were released.
pub mod directory {
    pub use super::publish::{Lookup, NameRequest, Persistence, Published, Scope};
    pub use super::query::ProcInfo as Process;
}

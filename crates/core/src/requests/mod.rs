//! What ranks ask of their node, and the answers, free of libpmix's types.

mod event;
pub mod publish;
pub mod query;
mod request;

pub use event::{Event, Notification};
pub use publish::{Lookup, NameRequest, Persistence, Published, Scope};
pub use query::{ProcInfo, Query, QueryResults};
pub use request::{Answer, Client, Committed, Refusal, Reply, Request};

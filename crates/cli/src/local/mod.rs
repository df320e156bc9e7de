//! The host for one machine without Flux.
//!
//! The launcher starts one process for each pretend node and passes messages between them over
//! socket pairs. Each node process runs a [`flux_pmix_server::node::Node`] and that node's ranks.

mod host;
mod launcher;
mod link;
mod node_process;
mod output;
mod process;
mod ranks;
mod topology;

pub use launcher::{Launch, launch};
pub use link::Settings;
pub use node_process::serve;
pub use topology::topology;

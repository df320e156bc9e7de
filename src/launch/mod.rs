//! What a rank is started with: its node, program, environment, CPUs and scratch directories.
#![forbid(unsafe_code)]

pub mod binding;
pub mod cores;
pub mod environment;
pub mod frames;
pub mod multi_prog;
pub mod placement;
pub mod plan;
pub mod resource_request;
pub mod resource_set;
pub mod scratch;
mod spawned;
pub(crate) mod terminal;

pub use spawned::search_directory_too;

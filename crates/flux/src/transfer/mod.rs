//! What travels between a job's nodes and the launcher that the user has started.

pub mod output;
pub mod preload;

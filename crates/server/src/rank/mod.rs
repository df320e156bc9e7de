//! A rank's process: what it is started with, and what ties it to its node.

pub mod binding;
pub mod client;
pub mod cpus;
pub mod environment;
pub mod job_dir;
pub mod lifeline;
pub mod limits;
pub mod oom_killer;
pub mod redirection;
pub mod spawned;
pub mod terminal;

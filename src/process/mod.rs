//! A rank's process: what it is started with, what ties it to its node, and looking into it.

pub mod client;
pub mod cpus;
pub mod environment;
pub mod frames;
pub mod job_dir;
pub mod lifeline;
pub mod limits;
pub mod node_lock;
pub mod output;
pub mod output_writer;
pub mod preload;
pub mod redirection;
pub mod sampling;
pub mod spawned;
pub mod terminal;

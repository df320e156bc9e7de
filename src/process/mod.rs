//! A rank's process: what it is started with, what ties it to its node, and looking into it.

pub mod client;
pub mod cpus;
pub mod environment;
pub mod frames;
pub mod lifeline;
pub mod line_buffering;
pub mod sampling;
pub mod scratch;
pub mod setxid;
pub mod shm_dir;
pub mod spawned;
pub mod terminal;

//! What a rank is started with: its program, environment, CPUs and scratch directories.
#![forbid(unsafe_code)]

pub mod binding;
pub mod environment;
pub mod multi_prog;
pub mod scratch;
mod spawned;

//! The other Flux jobs that a shell deals with: those that it spawns, and those that its ranks connect to.

pub mod children;
pub mod discovery;
pub mod eventlog;
pub mod jobspec;
pub mod watches;

//! The other Flux jobs that a shell deals with: its children, and those that its ranks meet.

pub mod children;
pub mod discovery;
pub mod eventlog;
pub mod jobspec;
pub mod watches;

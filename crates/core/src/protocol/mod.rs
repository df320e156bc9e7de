//! What the nodes of a job say to each other, and all that a node decides.
//!
//! A node is a table of jobs (`job_table`). `job` is what it does for each of them, and `allocation`
//! what it does once for all. Both consist of features, each of which owns its requests, messages,
//! timers and state. `engine` is what every feature stands on.
//!
//! Nothing here does I/O or reads a clock. The caller passes each `Input` to [`Protocol::handle`]
//! with the time, carries out what [`Protocol::poll_effect`] gives, and passes `Input::Tick` once
//! [`Protocol::deadline`] has come. Messages between two nodes must arrive in the order sent. The
//! same inputs always give the same effects, in the same order.

mod allocation;
mod early_messages;
mod engine;
#[cfg(test)]
mod golden_bytes;
mod job;
mod job_table;
mod late_children;
mod messages;

pub use engine::{Effect, wire};
pub use job_table::Protocol;

//! What the nodes of a job say to each other, and all that a node decides.
//!
//! A node keeps a table of jobs (`job_table`). `job` has what a node does for each of its jobs, and
//! `allocation` what it does once for all of them. Both are made of features, such as collectives or
//! spawning. A feature owns its requests, messages, timers and state. `engine` has what the features
//! share: their context, the wire format, timers, and gathering along the tree. A node of a job that gets
//! no PMIx is a `bystander`, which has the feature of inspection alone.
//!
//! Nothing here does I/O or reads a clock. The caller passes each `Input` to [`Protocol::handle`]
//! with the time, carries out what [`Protocol::poll_effect`] gives, and passes `Input::Tick` once
//! [`Protocol::deadline`] has come. Messages between two nodes must arrive in the order sent. The
//! same inputs always give the same effects, in the same order.

mod allocation;
mod bystander;
mod early_messages;
mod engine;
#[cfg(test)]
mod golden_bytes;
mod job;
mod job_table;
mod late_children;
mod messages;

pub use bystander::Bystander;
pub use engine::{Effect, wire};
pub use job_table::Protocol;

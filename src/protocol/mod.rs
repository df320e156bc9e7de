//! What the nodes of a job say to each other.
//!
//! `engine` is what every feature stands on, `tenants` hands each input to its job, `router` hands it
//! to its feature, and the other modules are the features.
//! Each of those owns its requests, messages, timers and state.
//!
//! Nothing here does I/O or reads a clock. The caller passes each [`Input`] to
//! [`Protocol::handle`] with the time, carries out what [`Protocol::poll_effect`] gives, and passes
//! [`Input::Tick`] once [`Protocol::deadline`] has come. Messages between two nodes must arrive
//! in the order sent. The same inputs always give the same effects, in the same order.
#![forbid(unsafe_code)]

mod collective;
mod commands;
mod engine;
mod events;
#[cfg(test)]
mod golden_bytes;
mod health;
mod jobs;
mod modex;
mod publish;
mod query;
mod released;
mod router;
mod tenants;

pub(crate) use commands::SAMPLING_LIMIT;
pub use engine::io::{Config, Effect, Input, Ticket, Time};
pub use engine::overlay::Overlay;
pub use engine::wire;
pub(crate) use health::{ABORT_HOLD, timed_out};
pub use tenants::Protocol;

pub use crate::job::spawn::ChildEvent;

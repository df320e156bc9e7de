//! What all features share. Nothing here imports a feature.

pub mod context;
pub mod deadlines;
pub mod effect;
pub mod gather;
pub mod wire;

pub use context::{Change, Context, EventId, JobState, Neighbours, Notice};
pub use deadlines::Deadlines;
pub use effect::Effect;
pub use gather::{Ask, Gather, Gatherable, Gathered, Number, Partial, Patience, Round};

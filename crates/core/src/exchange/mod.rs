//! PMIx's collectives, and the data that they carry between nodes.

mod collective;
pub mod contribution;
mod packed;

pub use collective::{Awaited, Collective, Kind, Members, Stage, Wait};
pub use packed::Packed;

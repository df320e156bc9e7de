//! Which node each rank runs on, as spawn and `mpiexec` ask for it. No file is read here.
#![forbid(unsafe_code)]

pub mod hostfile;
mod policies;
mod ranks;

pub use policies::Unimplemented;
pub use ranks::{Candidate, Directory, Placement, Program, place};

//! The node and the CPUs that each rank runs on, as spawn and `mpiexec` ask for it. No file is read here.

mod candidates;
pub mod hostfile;
mod numbering;
mod policies;
pub mod rankfile;
mod ranks;
mod shares;

pub use candidates::{Candidate, Directory};
pub use ranks::{Placement, Program, UsedNode, default_count, place};
pub use shares::Shortage;

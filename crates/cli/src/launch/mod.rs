//! What every launcher does for the user's terminal, whether Flux or the local host runs the ranks.

pub mod inherited;
pub mod output_writer;
pub mod signals;
pub mod supervisor;

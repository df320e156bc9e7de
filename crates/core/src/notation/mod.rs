//! Sets of numbers and lists of hosts, written as Flux writes them.

pub mod hostlist;
mod idset;
mod number;

pub use idset::IdSet;

//! One node's hardware, and which of its CPUs each rank runs on.

mod binding;
mod core_map;
mod cores;
mod topology;

pub use core_map::{CoreMap, LocalPlacement};
pub use cores::{Binding, Cores, union};
pub use topology::Machine;

//! What the plugins and the command share of Flux: the binding, its formats, and how mpiexec's jobs use it.

pub mod api;
pub mod formats;
pub mod node_lock;
pub mod transfer;

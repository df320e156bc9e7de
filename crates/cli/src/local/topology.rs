//! This machine's topology, for placing ranks before a node exists.

use anyhow::Result;
use flux_pmix_core::job::Variables;
use flux_pmix_libpmix::{locate, preload_needs_of, without_signals};
use flux_pmix_server::pmix::{Library, Topology};

/// Discovers the topology through hwloc, as mpirun does. The node then need not discover it again.
pub fn topology(environment: &Variables) -> Result<Topology> {
    let choice = locate::choose(None, environment);
    preload_needs_of(&choice.path, environment);
    let library = Library::load(choice)?;
    // A GPU's driver may start a thread, which must not take the signals that are ours to forward.
    without_signals(|| Topology::load(&library.handle, None, drop))?
}

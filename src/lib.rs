//! A flux-shell plugin that embeds an OpenPMIx server. docs/architecture.md is the map.

mod flux;
#[path = "job/mod.rs"]
mod job_data;
#[doc(hidden)]
pub mod launch;
pub mod local;
pub mod node;
pub mod pmix;
pub mod protocol;
#[doc(hidden)]
pub mod sampling;

/// Plain data about a job, and three parts of `launch` under the paths that they were released with.
pub mod job {
    pub use crate::job_data::*;
    pub use crate::launch::{binding, environment, multi_prog};
}

/// The shell's entry point.
///
/// # Safety
/// `plugin` must be a plugin that flux-shell is loading.
#[unsafe(no_mangle)]
unsafe extern "C" fn flux_plugin_init(plugin: *mut flux::Plugin) -> std::ffi::c_int {
    // SAFETY: the caller's promise.
    flux::catch_panic(-1, || unsafe { flux::register(plugin) })
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

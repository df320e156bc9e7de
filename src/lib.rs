//! A flux-shell plugin that embeds an OpenPMIx server. docs/architecture.md is the map.

mod flux;
pub mod job;
pub mod local;
pub mod node;
pub mod pmix;
pub mod protocol;

use flux_pmix_libpmix::panic_fence;

/// The shell's entry point.
///
/// # Safety
/// `plugin` must be a plugin that flux-shell is loading.
#[unsafe(no_mangle)]
unsafe extern "C" fn flux_plugin_init(plugin: *mut flux::Plugin) -> std::ffi::c_int {
    // SAFETY: the caller's promise.
    unsafe { flux::register(plugin) }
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

//! A flux-shell plugin that embeds an OpenPMIx server. docs/architecture.md is the map.
//!
//! What is public is so for the crate's own command, tests and benchmarks, and changes freely.

pub mod cli;
mod flux;
mod local;
pub mod machine;
pub mod model;
pub mod node;
mod placement;
mod pmix;
pub mod process;
pub mod protocol;

/// The shell's entry point.
///
/// # Safety
/// `plugin` must be a plugin that flux-shell is loading.
#[unsafe(no_mangle)]
unsafe extern "C" fn flux_plugin_init(plugin: *mut flux::api::Plugin) -> std::ffi::c_int {
    // SAFETY: the caller's promise.
    flux::api::log::catch_panic(-1, || unsafe { flux::shell::register(plugin) })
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

//! A flux-shell plugin that embeds an OpenPMIx server. docs/architecture.md is the map.

mod flux;
pub mod job;
pub mod local;
pub mod node;
pub mod pmix;
pub mod protocol;

use std::panic::{self, AssertUnwindSafe};

/// The shell's entry point.
///
/// # Safety
/// `plugin` must be a plugin that flux-shell is loading.
#[unsafe(no_mangle)]
unsafe extern "C" fn flux_plugin_init(plugin: *mut flux::Plugin) -> std::ffi::c_int {
    // SAFETY: the caller's promise.
    unsafe { flux::register(plugin) }
}

/// Every call from C goes through this, so that no panic unwinds into it.
fn panic_fence<T>(body: impl FnOnce() -> T) -> anyhow::Result<T> {
    panic::catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        anyhow::anyhow!("internal error in flux-pmix: {text}")
    })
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

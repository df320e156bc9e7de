//! A flux-shell plugin that embeds an OpenPMIx server. docs/architecture.md is the map.

mod jobs;
mod mailbox;
mod output;
mod shell;

use flux_pmix_flux::api;

/// The shell's entry point.
///
/// # Safety
/// `plugin` must be a plugin that flux-shell is loading.
#[unsafe(no_mangle)]
unsafe extern "C" fn flux_plugin_init(plugin: *mut api::Plugin) -> std::ffi::c_int {
    // SAFETY: the caller's promise.
    api::log::catch_panic(-1, || unsafe { shell::register(plugin) })
}

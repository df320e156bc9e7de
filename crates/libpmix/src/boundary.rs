//! Helpers for the boundary with C: strings, environment variables, signal masks and panics.

use std::env;
use std::ffi::{CStr, OsString, c_char};
use std::panic::{self, AssertUnwindSafe};

use anyhow::Result;
use nix::sys::signal::{SigSet, SigmaskHow};

/// # Safety
/// `text` is null or a C string.
pub unsafe fn owned_text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Whether a variable points at another launcher's server or describes a process of its job.
pub fn is_outer_contact(name: &str) -> bool {
    const NAMES: [&str; 15] = [
        "PMIX_BFROP_BUFFER_TYPE",
        "PMIX_GDS_MODULE",
        "PMIX_HOSTNAME",
        "PMIX_ID",
        "PMIX_KEEPALIVE_PIPE",
        "PMIX_NAMESPACE",
        "PMIX_NODEID",
        "PMIX_PARAM_FILE_PASSED",
        "PMIX_PTL_MODULE",
        "PMIX_RANK",
        "PMIX_SECURITY_MODE",
        "PMIX_SYSTEM_TMPDIR",
        "PMIX_VERSION",
        "PRTE_LAUNCHED",
        "OMPI_PARENT_PORT",
    ];
    const PREFIXES: [&str; 3] = ["PMIX_SERVER_", "PMIX_DSTORE_", "PMIX_LAUNCHER_"];
    NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Runs `start` with all signals blocked. Threads inherit the mask, so none that `start` creates can take a
/// signal meant for the host.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> Result<T> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let started = start();
    mask.thread_set_mask()?;
    Ok(started)
}

/// Runs `work` with variables of this process set, or for `None` unset, and then puts them back.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn with_variables<T>(
    variables: impl IntoIterator<Item = (OsString, Option<OsString>)>,
    work: impl FnOnce() -> T,
) -> T {
    let swap = |(name, value): (OsString, Option<OsString>)| {
        let before = env::var_os(&name);
        // SAFETY: the caller's promise.
        unsafe { value.map_or_else(|| env::remove_var(&name), |value| env::set_var(&name, value)) };
        (name, before)
    };
    let saved: Vec<_> = variables.into_iter().map(swap).collect();
    let result = work();
    saved.into_iter().rev().for_each(|entry| drop(swap(entry)));
    result
}

/// A C string in a fixed array, cut to fit.
pub fn fixed<const N: usize>(text: &[u8]) -> [c_char; N] {
    let mut array = [0; N];
    array.iter_mut().zip(text).take(N - 1).for_each(|(slot, &byte)| *slot = byte as c_char);
    array
}

/// Every call from C goes through this, so that no panic unwinds into it.
pub fn catch_panic<T>(body: impl FnOnce() -> T) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        anyhow::anyhow!("internal error in flux-pmix: {text}")
    })
}

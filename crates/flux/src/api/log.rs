//! The shell's log, and the panic guard around every call from Flux. Text is passed as the argument
//! of a `%s`, and never as the format.

use std::ffi::c_int;

use super::call::{NAME, c_text};
use super::sys::*;

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum LogLevel {
    Error = ABI_SHELL_ERROR,
    Warn = ABI_SHELL_WARN,
    Notice = ABI_SHELL_NOTICE,
    Debug = ABI_SHELL_DEBUG,
}

pub fn log(level: LogLevel, text: &str) {
    let (file, text) = (c"flux-pmix".as_ptr(), c_text(text));
    // SAFETY: all are C strings, and the format takes exactly one.
    unsafe { flux_shell_log(NAME.as_ptr(), level as c_int, file, 0, c"%s".as_ptr(), text.as_ptr()) }
}

/// Fails the job with this message and exits the shell, by way of the exit handlers.
pub fn die(text: &str) {
    let (file, text) = (c"flux-pmix".as_ptr(), c_text(text));
    // SAFETY: all are C strings, and the format takes exactly one.
    unsafe { flux_shell_fatal(NAME.as_ptr(), file, 0, 0, 1, c"%s".as_ptr(), text.as_ptr()) }
}

/// Runs the body of a callback. A panic fails the job with its message.
pub fn catch_panic<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    flux_pmix_libpmix::catch_panic(body).unwrap_or_else(|panic| {
        die(&panic.to_string());
        on_panic
    })
}

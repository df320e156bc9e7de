//! The conventions of a call into Flux: errno, C strings, and JSON that the caller frees.

use std::ffi::{CStr, CString, c_char, c_int};
use std::{io, ptr};

use anyhow::{Context, Result};
use serde_json::Value;

/// The plugin's name, in the shell and in its log.
pub const NAME: &CStr = c"pmix";

/// Turns the -1 and errno of a failed `call` into an error.
pub fn check(call: &'static str, status: c_int) -> Result<c_int> {
    if status < 0 { Err(io::Error::last_os_error()).context(call) } else { Ok(status) }
}

pub fn non_null<T>(call: &'static str, pointer: *mut T) -> Result<*mut T> {
    check(call, if pointer.is_null() { -1 } else { 0 }).map(|_| pointer)
}

/// A NUL would cut the text short, so it is replaced.
pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// # Safety
/// `get` must store null or a C string from malloc, which is then freed here.
pub unsafe fn take_json(
    call: &'static str,
    get: impl FnOnce(*mut *mut c_char) -> c_int,
) -> Result<Value> {
    let mut text = ptr::null_mut();
    check(call, get(&mut text))?;
    if text.is_null() {
        return Ok(Value::Null);
    }
    // SAFETY: the caller's promise.
    unsafe {
        let value = serde_json::from_slice(CStr::from_ptr(text).to_bytes()).context(call);
        libc::free(text.cast());
        value
    }
}

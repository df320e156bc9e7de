//! The conventions of a call into Flux: errno, C strings, and JSON that the caller frees.

use std::ffi::{CStr, CString, c_char, c_int};
use std::{io, ptr};

use anyhow::{Context, Result};
use serde_json::Value;

/// The plugin's name, in the shell and in its log.
pub const NAME: &CStr = c"pmix";

/// What a function of Flux's returns: -1 or null if it has failed, with errno set.
pub trait Outcome: Copy {
    fn has_failed(self) -> bool;

    fn or_errno(self, call: &'static str) -> Result<Self> {
        if self.has_failed() { Err(io::Error::last_os_error()).context(call) } else { Ok(self) }
    }
}

impl Outcome for c_int {
    fn has_failed(self) -> bool {
        self < 0
    }
}

impl<T> Outcome for *mut T {
    fn has_failed(self) -> bool {
        self.is_null()
    }
}

/// Calls a function that the shell exports, or one of `flux()`, and turns its failure into an error
/// that names the function.
macro_rules! checked {
    ($library:ident().$name:ident $arguments:tt) => {
        super::call::Outcome::or_errno(($library().$name) $arguments, stringify!($name))
    };
    ($name:ident $arguments:tt) => {
        super::call::Outcome::or_errno($name $arguments, stringify!($name))
    };
}
pub(super) use checked;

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
    get(&mut text).or_errno(call)?;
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

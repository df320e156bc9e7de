//! Signatures of flux-security (RFC 39), which libflux-core links wherever an instance has guests.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use anyhow::{Context, Error, Result, anyhow, ensure};
use flux_pmix_libpmix::{Handle, functions, owned_text};

use super::call::c_text;

functions!(Api {
    fn flux_security_create(c_int) -> *mut c_void;
    fn flux_security_configure(*mut c_void, *const c_char) -> c_int;
    fn flux_security_last_error(*mut c_void) -> *const c_char;
    fn flux_security_destroy(*mut c_void);
    fn flux_sign_wrap(*mut c_void, *const c_void, c_int, *const c_char, c_int) -> *const c_char;
    fn flux_sign_unwrap_anymech(
        *mut c_void, *const c_char, *mut *const c_void, *mut c_int, *mut *const c_char, *mut i64, c_int
    ) -> c_int;
});

/// Anyone can make a signature of this mechanism in any user's name.
const NO_MECHANISM: &CStr = c"none";

/// flux-security with the site's configuration, which only root can change.
pub struct Security {
    api: Api,
    context: *mut c_void,
}

impl Security {
    pub fn open() -> Result<Self> {
        let api = Api::find(&Handle::this()).context("Flux was built without flux-security")?;
        // SAFETY: the call takes only flags, and there are none.
        let context = unsafe { (api.flux_security_create)(0) };
        ensure!(!context.is_null(), "cannot start flux-security");
        let security = Self { api, context };
        // SAFETY: the context is valid, and a null pattern stands for the installed configuration.
        let status = unsafe { (security.api.flux_security_configure)(context, ptr::null()) };
        if status < 0 { Err(security.last_error()) } else { Ok(security) }
    }

    /// The payload with this user's signature, by the site's default mechanism.
    pub fn sign(&self, payload: &[u8]) -> Result<String> {
        let (start, length) = (payload.as_ptr().cast(), payload.len().try_into()?);
        // SAFETY: the context is valid, reads the payload during the call, and lends a C string or null.
        unsafe {
            owned_text((self.api.flux_sign_wrap)(self.context, start, length, ptr::null(), 0))
        }
        .ok_or_else(|| self.last_error())
    }

    /// The user who has made a signature, and the payload.
    pub fn verify(&self, signed: &str) -> Result<(i64, Vec<u8>)> {
        let (mut start, mut length, mut mechanism, mut user) = (ptr::null(), 0, ptr::null(), -1);
        let (unwrap, signed) = (self.api.flux_sign_unwrap_anymech, c_text(signed));
        // SAFETY: the context is valid. On success it lends the mechanism's name and the payload until
        // its next use, and the payload is copied at once.
        unsafe {
            let text = signed.as_ptr();
            if unwrap(self.context, text, &mut start, &mut length, &mut mechanism, &mut user, 0) < 0
            {
                return Err(self.last_error());
            }
            ensure!(
                CStr::from_ptr(mechanism) != NO_MECHANISM,
                "the signing mechanism none is not accepted"
            );
            ensure!(length > 0, "the signature has no payload");
            Ok((user, std::slice::from_raw_parts(start.cast(), length as usize).to_vec()))
        }
    }

    fn last_error(&self) -> Error {
        // SAFETY: the context is valid, and lends a C string or null.
        let text = unsafe { owned_text((self.api.flux_security_last_error)(self.context)) };
        anyhow!("flux-security: {}", text.unwrap_or_default())
    }
}

impl Drop for Security {
    fn drop(&mut self) {
        // SAFETY: we own the context, and nothing that it has lent is still in use.
        unsafe { (self.api.flux_security_destroy)(self.context) }
    }
}

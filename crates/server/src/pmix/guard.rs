//! The panic guard around every call from libpmix, and the way to wake the host's own thread.

use std::sync::{Mutex, PoisonError};

/// Called on any thread when there are upcalls to collect.
pub type Waker = Box<dyn Fn() + Send>;

static WAKER: Mutex<Option<Waker>> = Mutex::new(None);

/// The first panic that the host has yet to hear of.
static PANIC: Mutex<Option<String>> = Mutex::new(None);

pub fn set_waker(waker: Option<Waker>) {
    *WAKER.lock().unwrap_or_else(PoisonError::into_inner) = waker;
}

pub fn wake() {
    if let Some(wake) = WAKER.lock().unwrap_or_else(PoisonError::into_inner).as_ref() {
        wake();
    }
}

/// Runs the body of a callback. A panic fails the job with its message, and C gets `on_panic`.
pub fn catch_panic<T>(on_panic: T, body: impl FnOnce() -> T) -> T {
    flux_pmix_libpmix::catch_panic(body).unwrap_or_else(|panic| {
        PANIC.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(panic.to_string());
        wake();
        on_panic
    })
}

pub fn take_panic() -> Option<String> {
    PANIC.lock().unwrap_or_else(PoisonError::into_inner).take()
}

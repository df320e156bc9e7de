//! Watchers in the shell's reactor.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::Result;

use super::broker::Broker;
use super::call::checked;
use super::log::catch_panic;
use super::sys::*;

/// Calls back until it is dropped.
pub struct Watcher(*mut flux_watcher_t);

/// Calls back once for each time that it is set.
pub struct Timer(Watcher);

unsafe extern "C" fn on_ready(
    _: *mut flux_reactor_t,
    _: *mut flux_watcher_t,
    _: c_int,
    callback: *mut c_void,
) {
    // SAFETY: the argument is the function that the watcher was made with.
    catch_panic((), || unsafe { std::mem::transmute::<*mut c_void, fn()>(callback)() })
}

impl Watcher {
    pub fn while_readable(broker: Broker, descriptor: &impl AsFd, callback: fn()) -> Result<Self> {
        let (descriptor, events) = (descriptor.as_fd().as_raw_fd(), ABI_POLLIN as c_int);
        let (reactor, argument) = (broker.reactor(), callback as _);
        // SAFETY: the broker's reactor is valid, and only hands the argument back.
        unsafe {
            checked!(flux_fd_watcher_create(reactor, descriptor, events, Some(on_ready), argument))
        }
        .map(Self::started)
    }

    /// The shell's own watcher of the signal is called as well.
    pub fn on_signal(broker: Broker, signal: c_int, callback: fn()) -> Result<Self> {
        let (reactor, argument) = (broker.reactor(), callback as _);
        // SAFETY: the broker's reactor is valid, and only hands the argument back.
        unsafe { checked!(flux_signal_watcher_create(reactor, signal, Some(on_ready), argument)) }
            .map(Self::started)
    }

    fn started(watcher: *mut flux_watcher_t) -> Self {
        // SAFETY: both callers have just created the watcher.
        unsafe { flux_watcher_start(watcher) };
        Self(watcher)
    }
}

impl Timer {
    pub fn new(broker: Broker, callback: fn()) -> Result<Self> {
        let (reactor, argument) = (broker.reactor(), callback as _);
        // SAFETY: the broker's reactor is valid, and only hands the argument back.
        unsafe { checked!(flux_timer_watcher_create(reactor, 0.0, 0.0, Some(on_ready), argument)) }
            .map(|watcher| Self(Watcher(watcher)))
    }

    /// Flux counts the delay from the start of the reactor's current iteration, so the callback may
    /// come early.
    pub fn set(&self, delay: Duration) {
        let Self(Watcher(watcher)) = *self;
        // SAFETY: the watcher is a valid timer, and is stopped while it is changed.
        unsafe {
            flux_watcher_stop(watcher);
            flux_timer_watcher_reset(watcher, delay.as_secs_f64(), 0.0);
            flux_watcher_start(watcher);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // SAFETY: we own the watcher, and drop it before the shell destroys its reactor.
        unsafe { flux_watcher_destroy(self.0) }
    }
}

//! The libevent events through which libpmix watches its sockets.

use std::ffi::{c_int, c_short, c_void};
use std::sync::OnceLock;

use anyhow::Result;
use flux_pmix_libpmix::functions;

use super::{got, with_hook};
use crate::pmix::Library;

const EV_READ: c_short = 0x02;

functions!(pub Libevent {
    fn event_assign(*mut c_void, *mut c_void, c_int, c_short, *mut c_void, *mut c_void) -> c_int;
    fn event_del(*mut c_void) -> c_int;
    fn event_active(*mut c_void, c_int, c_short);
});

static LIBEVENT: OnceLock<Libevent> = OnceLock::new();

impl Libevent {
    /// Must come before the server starts.
    pub fn hook(library: &Library) -> Result<()> {
        let found = Self::find(&library.handle)?;
        let original = LIBEVENT.get_or_init(|| found).event_assign as _;
        let redirect =
            got::Redirect { name: c"event_assign", original, replacement: event_assign as _ };
        // SAFETY: the library stays loaded and has no thread yet. The signature is libevent's.
        unsafe { got::redirect(library.api.PMIx_server_setup_fork as _, &[redirect]) }
    }
}

/// An event of a connection. It is part of libpmix's record of the peer, which is freed only after
/// the descriptor has been closed, and we forget the event at that close.
pub struct Event(*mut c_void);

// SAFETY: libpmix turns libevent's locking on, so any thread may use an event.
unsafe impl Send for Event {}

impl Event {
    /// Keeps libpmix from being called for the socket.
    pub fn suspend(&self) {
        if let Some(libevent) = LIBEVENT.get() {
            // SAFETY: the event is valid, as the type says, and may be deleted any number of times.
            unsafe { (libevent.event_del)(self.0) };
        }
    }

    /// Has libpmix read the socket once, before it next looks at any other.
    pub fn trigger_read(&self) {
        if let Some(libevent) = LIBEVENT.get() {
            // SAFETY: the event is valid, as the type says, and need not be pending.
            unsafe { (libevent.event_active)(self.0, EV_READ.into(), 1) };
        }
    }
}

unsafe extern "C" fn event_assign(
    event: *mut c_void,
    base: *mut c_void,
    descriptor: c_int,
    kinds: c_short,
    callback: *mut c_void,
    argument: *mut c_void,
) -> c_int {
    let Some(libevent) = LIBEVENT.get() else { return -1 };
    // Most events only move work to libpmix's thread, and have no descriptor.
    if descriptor >= 0 {
        with_hook(|hook| hook.observer.watched(descriptor, Event(event), kinds & EV_READ != 0));
    }
    // SAFETY: these are the arguments that libpmix meant for event_assign.
    unsafe { (libevent.event_assign)(event, base, descriptor, kinds, callback, argument) }
}

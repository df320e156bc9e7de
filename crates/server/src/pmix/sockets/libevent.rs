//! The libevent events through which libpmix watches its sockets.

use std::ffi::{c_int, c_short, c_void};
use std::sync::OnceLock;

use anyhow::Result;
use flux_pmix_libpmix::functions;

use crate::pmix::library::Library;

pub const EV_READ: c_short = 0x02;

pub type Function = unsafe extern "C" fn(c_int, c_short, *mut c_void);

/// What libevent calls when an event comes.
#[derive(Clone, Copy)]
pub struct Callback {
    pub function: Function,
    pub argument: *mut c_void,
}

// SAFETY: we never look behind the pointer, and hand it back only on libpmix's own thread.
unsafe impl Send for Callback {}

functions!(pub Libevent {
    fn event_assign(*mut c_void, *mut c_void, c_int, c_short, Function, *mut c_void) -> c_int;
    fn event_add(*mut c_void, *const libc::timeval) -> c_int;
    fn event_del(*mut c_void) -> c_int;
    fn event_active(*mut c_void, c_int, c_short);
});

static LIBEVENT: OnceLock<Libevent> = OnceLock::new();

impl Libevent {
    /// The libevent that libpmix links.
    pub fn of(library: &Library) -> Result<&'static Self> {
        let found = Self::find(&library.handle)?;
        Ok(LIBEVENT.get_or_init(|| found))
    }

    pub fn found() -> Option<&'static Self> {
        LIBEVENT.get()
    }
}

/// The event of a connection, or the timer of a collective. libpmix frees the first only after it
/// has closed the descriptor, and the second after it has deleted the event. We forget them then.
#[derive(PartialEq)]
pub struct Event(*mut c_void);

// SAFETY: libpmix turns libevent's locking on, so any thread may use an event.
unsafe impl Send for Event {}

impl Event {
    /// # Safety
    /// `event` is libpmix's, and is not used after its descriptor is closed or its timer deleted.
    pub unsafe fn new(event: *mut c_void) -> Self {
        Self(event)
    }

    /// Keeps libpmix from being called for the event.
    pub fn suspend(&self) {
        if let Some(libevent) = LIBEVENT.get() {
            // SAFETY: the event is valid, as the type says, and may be deleted any number of times.
            unsafe { (libevent.event_del)(self.0) };
        }
    }

    /// Makes a timer that has just expired expire again, after all that libevent has queued.
    pub fn postpone(&self) {
        if let Some(libevent) = LIBEVENT.get() {
            // SAFETY: the event is valid, as the type says, and the delay is copied.
            unsafe { (libevent.event_add)(self.0, &libc::timeval { tv_sec: 0, tv_usec: 1 }) };
        }
    }

    /// Makes libpmix read the socket once, before it next looks at any other.
    pub fn trigger_read(&self) {
        if let Some(libevent) = LIBEVENT.get() {
            // SAFETY: the event is valid, as the type says, and need not be pending.
            unsafe { (libevent.event_active)(self.0, EV_READ.into(), 1) };
        }
    }
}

//! Tells that a rank has been lost when the hook does not observe.
//!
//! libpmix then sees the connection end, and reports later collectives as complete without the
//! rank. Its own event comes a second too late, so the server's open sockets are counted instead.

use std::fs;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::socket::{SockaddrIn, getpeername, getsockname};

use super::observe::Reported;

/// The connections that libpmix has reported, and whose ranks have not finalized.
static CONNECTED: AtomicUsize = AtomicUsize::new(0);

static PORT: OnceLock<u16> = OnceLock::new();

pub fn count(reported: Reported) {
    let change = |count: usize| match reported {
        Reported::Connect(_) => count.checked_add(1),
        Reported::Finalize(_) => count.checked_sub(1),
        Reported::Fence(_) => None,
    };
    let _ = CONNECTED.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change);
}

pub fn note_port(port: u16) {
    PORT.get_or_init(|| port);
}

/// Whether fewer connections are open than ranks have connected and not finalized. Call this on libpmix's
/// own thread, so that no connection can come or go meanwhile.
pub fn some_rank_is_lost() -> bool {
    let (Some(&port), Ok(entries)) = (PORT.get(), fs::read_dir("/proc/self/fd")) else {
        return false;
    };
    let descriptors =
        entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_client = |&descriptor: &i32| {
        getsockname::<SockaddrIn>(descriptor).is_ok_and(|own| own.port() == port)
            && getpeername::<SockaddrIn>(descriptor).is_ok()
    };
    descriptors.filter(is_client).count() < CONNECTED.load(Ordering::Relaxed)
}

//! Events of the kernel's profiling interface that fire once. An ordinary user may open them for the user's
//! own threads, unless `kernel.perf_event_paranoid` is above 2 or a container forbids it.

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::LazyLock;

use nix::errno::Errno;
use perf_event_open_sys::bindings::*;
use perf_event_open_sys::{ioctls, perf_event_open};

/// Whether the kernel gives us events, and the machine has breakpoints. Some hypervisors accept a
/// breakpoint and never fire it, so one is tried on a function of our own.
pub static HAS_BREAKPOINTS: LazyLock<bool> = LazyLock::new(|| {
    #[inline(never)]
    fn target() {
        black_box(());
    }
    let target = black_box(target as fn());
    Breakpoint::open(0, target as usize as u64).is_ok_and(|breakpoint| {
        target();
        breakpoint.has_been_reached()
    })
});

/// Opens an event that counts only outside the kernel, and is off until [`enable_once`].
pub fn open(mut attributes: perf_event_attr, period: u64, thread: i32) -> io::Result<File> {
    attributes.size = PERF_ATTR_SIZE_VER3;
    attributes.__bindgen_anon_1.sample_period = period;
    attributes.set_disabled(1);
    attributes.set_exclude_kernel(1);
    attributes.set_exclude_hv(1);
    // SAFETY: the structure is longer than the size that it states. The descriptor is new, and so ours.
    unsafe {
        let event = perf_event_open(&mut attributes, thread, -1, -1, PERF_FLAG_FD_CLOEXEC.into());
        Ok(File::from_raw_fd(Errno::result(event)?))
    }
}

/// The kernel switches the event off again when it has fired, so it costs the thread nothing after that.
pub fn enable_once(event: &File) -> io::Result<()> {
    // SAFETY: the request takes a number, and touches no memory.
    Ok(Errno::result(unsafe { ioctls::REFRESH(event.as_raw_fd(), 1) }).map(drop)?)
}

/// A hardware breakpoint that only notes that a thread has reached an instruction. It sends no signal.
pub struct Breakpoint(File);

impl Breakpoint {
    /// `None` if there are no breakpoints, or a debugger has taken them all.
    pub fn set(thread: i32, address: u64) -> Option<Self> {
        HAS_BREAKPOINTS.then(|| Self::open(thread, address).ok()).flatten()
    }

    fn open(thread: i32, address: u64) -> io::Result<Self> {
        let mut attributes = perf_event_attr {
            type_: PERF_TYPE_BREAKPOINT,
            bp_type: HW_BREAKPOINT_X,
            ..perf_event_attr::default()
        };
        attributes.__bindgen_anon_3.bp_addr = address;
        attributes.__bindgen_anon_4.bp_len = if cfg!(target_arch = "x86_64") { 8 } else { 4 };
        let event = open(attributes, 1, thread)?;
        enable_once(&event).map(|()| Self(event))
    }

    /// In doubt, it has.
    pub fn has_been_reached(&self) -> bool {
        let mut count = [0; 8];
        (&self.0).read_exact(&mut count).is_err() || count != [0; 8]
    }
}

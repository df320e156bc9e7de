//! Keeps one side effect of having threads from the tasks.
//!
//! With a process's first thread, glibc starts to catch a signal of its own. A task would then get
//! the default action for it where it would otherwise have inherited "ignore".

use std::ptr;
use std::sync::OnceLock;

const SIGSETXID: libc::c_int = 33;

/// Room for the kernel's `struct sigaction` on any architecture.
type Action = [u64; 8];

static BEFORE_THREADS: OnceLock<Action> = OnceLock::new();

pub fn save() {
    let mut action = Action::default();
    if sigaction(ptr::null(), &mut action) {
        BEFORE_THREADS.get_or_init(|| action);
    }
}

/// For a task between fork and exec, where it has no other thread.
pub fn restore() {
    if let Some(action) = BEFORE_THREADS.get() {
        sigaction(action, ptr::null_mut());
    }
}

/// glibc's own function refuses this signal.
fn sigaction(new: *const Action, old: *mut Action) -> bool {
    // SAFETY: each pointer is null or has room for the action, and a new one is the kernel's own.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, SIGSETXID, new, old, size_of::<u64>()) == 0 }
}

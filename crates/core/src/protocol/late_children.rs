//! The children that start on a node just after its ranks have been signalled to end.
//!
//! Their `StartChild` was on its way, and the host sends no other signal before SIGKILL. So they get
//! that one late, when the node's own ranks have ended. Until then, those may have caught the signal,
//! and spawned a child to save their work.

use super::job::health::TERMINATION_GRACE;
use crate::input::Time;
use crate::job::Namespace;

/// Those that have missed one signal.
pub struct LateChildren {
    signal: i32,
    /// A job that lasts beyond this has outlived the signal, and its end will come with another.
    stale_at: Time,
    children: Vec<Namespace>,
}

impl LateChildren {
    pub fn after_signal(now: Time, signal: i32) -> Self {
        Self { signal, stale_at: now.saturating_add(TERMINATION_GRACE), children: Vec::new() }
    }

    pub fn add(&mut self, child: Namespace) {
        self.children.push(child);
    }

    /// A child that is yet to get the signal, and that signal.
    pub fn pop(&mut self, now: Time) -> Option<(Namespace, i32)> {
        self.children.pop().filter(|_| now < self.stale_at).zip(Some(self.signal))
    }
}

//! The children that start on a node just after its ranks have been signalled to end.
//!
//! The `StartChild` of such a child was on its way when the signal came, and the host sends no other
//! signal before SIGKILL. So the child is given the missed signal, but only once the local ranks of the
//! host's job have ended: those may have caught the signal and spawned the child to save their work.

use super::job::health::TERMINATION_GRACE;
use crate::input::Time;
use crate::job::Namespace;

/// The children that have missed one signal.
pub struct LateChildren {
    signal: i32,
    /// When the signal is forgotten. A job that still runs then has survived it, and needs another to
    /// end.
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

//! The children that start on a node just after its ranks have been signalled to end.
//!
//! Their `StartChild` was on its way, and the host sends no other signal before SIGKILL. So they get
//! that one late, once it is certain that the job is ending: ranks may also catch a signal, and then
//! spawn a child to save their work.

use super::job::health::TERMINATION_GRACE;
use crate::model::{Namespace, Time};

#[derive(Default)]
pub struct LateChildren {
    last_signal: Option<LastSignal>,
    is_job_doomed: bool,
}

struct LastSignal {
    signal: i32,
    /// A job that lasts beyond this has outlived the signal, and its end will come with another.
    stale_at: Time,
    missed_by: Vec<Namespace>,
}

impl LateChildren {
    pub fn on_terminating_signal(&mut self, now: Time, signal: i32) {
        let stale_at = now.saturating_add(TERMINATION_GRACE);
        self.last_signal = Some(LastSignal { signal, stale_at, missed_by: Vec::new() });
    }

    pub fn on_launched(&mut self, child: Namespace) {
        self.last_signal.iter_mut().for_each(|last| last.missed_by.push(child));
    }

    pub fn on_doomed(&mut self) {
        self.is_job_doomed = true;
    }

    /// A child that is to get a signal now, and that signal.
    pub fn pop_due(&mut self, now: Time) -> Option<(Namespace, i32)> {
        self.last_signal.take_if(|last| last.stale_at <= now);
        let last = self.last_signal.as_mut().filter(|_| self.is_job_doomed)?;
        Some((last.missed_by.pop()?, last.signal))
    }
}

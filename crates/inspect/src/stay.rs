//! Whether a process has stayed in its calls from one look to the next.
//!
//! Equal stacks do not show that, as a healthy loop of all-reduces looks the same each time. The proof is a
//! breakpoint on the call's return address that is not reached, or a thread that has not woken. Failing
//! both, the sign is that the callers' frames and registers have not changed.

use std::time::{Duration, Instant};

use flux_pmix_core::inspection::evidence::Doing;

use crate::look::Look;
use crate::perf_event::Breakpoint;
use crate::usage::{bytes_of, is_in_futex};

/// A process that reads or writes more than this between two looks moves data, as in a long call of MPI-IO.
const IDLE_BYTES: u64 = 1 << 20;

pub struct Stay {
    pid: i32,
    pub last: Look,
    /// One for each of the sample's `calls`.
    breakpoints: Vec<Option<Breakpoint>>,
    bytes: u64,
    /// Since when nothing else in the process has worked either.
    idle_since: Instant,
    /// Whether there is no proof that the calls have not returned.
    is_unproven: bool,
}

/// How a look differs from the one before.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// The process was in a call, and has left it.
    Returned,
    /// It was in no call, or its callers' frames have changed.
    Unknown,
    /// It is in the same calls, but another thread works, or data moves.
    Busy,
    None,
}

impl Stay {
    pub fn begin(pid: i32, look: Look) -> Self {
        let set = |&(thread, address): &(i32, u64)| {
            (look.doing() != Doing::Polling).then(|| Breakpoint::set(thread, address)).flatten()
        };
        let (breakpoints, bytes) = (look.sample.calls.iter().map(set).collect(), bytes_of(pid));
        Self { pid, last: look, breakpoints, bytes, idle_since: Instant::now(), is_unproven: false }
    }

    pub fn is_in_call(&self) -> bool {
        !matches!(self.last.doing(), Doing::OutsideMpi | Doing::InCallback)
    }

    pub fn update(&mut self, look: Look) -> Change {
        let is_proven = match self.shows_same_calls(&look) {
            Ok(is_proven) => is_proven,
            Err(change) => {
                // The old breakpoints go first, as a thread has only four.
                self.breakpoints.clear();
                *self = Self::begin(self.pid, look);
                return change;
            }
        };
        let bytes = std::mem::replace(&mut self.bytes, bytes_of(self.pid));
        let is_idle = self.bytes.saturating_sub(bytes) <= IDLE_BYTES && self.are_others_idle(&look);
        self.is_unproven |= !is_proven;
        self.last = look;
        if is_idle {
            return Change::None;
        }
        self.idle_since = Instant::now();
        Change::Busy
    }

    /// If the calls seem the same, whether it is proven that they have not returned.
    fn shows_same_calls(&self, look: &Look) -> Result<bool, Change> {
        let (old, new) = (&self.last.sample, &look.sample);
        if !self.is_in_call() || look.doing() == Doing::InCallback {
            return Err(Change::Unknown);
        }
        if !look.is_steady
            || (&old.calls, old.path_digest) != (&new.calls, new.path_digest)
            || self.breakpoints.iter().flatten().any(Breakpoint::has_been_reached)
        {
            return Err(Change::Returned);
        }
        let mut calls = new.calls.iter().zip(&self.breakpoints);
        let is_proven = calls.all(|(&(id, _), it)| it.is_some() || self.has_slept(look, id));
        if is_proven || old.frames_digest == new.frames_digest {
            Ok(is_proven)
        } else {
            Err(Change::Unknown)
        }
    }

    fn has_slept(&self, look: &Look, thread: i32) -> bool {
        let states = self.last.thread(thread).zip(look.thread(thread));
        states.is_some_and(|(old, new)| {
            old.is_asleep && new.is_asleep && new.usage.has_slept_since(&old.usage)
        })
    }

    /// A main thread outside the calls must wait for the others throughout. If it naps, or waits for a
    /// child, it may be the one that works, while another thread only listens.
    fn are_others_idle(&self, look: &Look) -> bool {
        look.sample.other_threads.iter().all(|&id| {
            match self.last.thread(id).zip(look.thread(id)) {
                _ if id == self.pid => self.has_slept(look, id) && is_in_futex(id),
                Some((old, new)) => new.usage.is_idle_since(&old.usage),
                None => false,
            }
        })
    }

    /// In what way the process has stood still for `time`, if it has.
    pub fn stalled_for(&self, time: Duration) -> Option<Doing> {
        (self.is_in_call() && self.idle_since.elapsed() >= time).then_some(
            match self.last.doing() {
                Doing::Polling => Doing::Polling,
                _ if self.is_unproven => Doing::SeemsStalled,
                _ => Doing::Stalled,
            },
        )
    }
}

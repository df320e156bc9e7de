//! The queue from libpmix's thread to the host's own.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::completion::Completion;
use super::guard::{self, Waker};
use crate::job::command::Findings;
use crate::job::{Collective, Committed, Event, Kind, Level, Proc, Rank, Request, Stream};

/// What libpmix has called its host for, or what the hook on its sockets has seen.
pub enum Upcall {
    Connected(Proc),
    Finalized(Proc),
    /// A connection ended without finalizing, during this collective if any.
    Dropped(Rank, Option<Kind>),
    /// Some rank has begun to wait; see [`crate::pmix::Server::waits`].
    Waiting,
    Abort {
        source: Proc,
        code: i32,
        message: String,
        done: Completion,
    },
    Request(Request, Completion),
    /// A collective that libpmix takes for complete here, though a local rank has been lost.
    Incomplete(Request, Completion),
    /// Text that a rank wants in its own output.
    Output {
        source: Proc,
        stream: Stream,
        text: String,
    },
    /// An event for ranks on other nodes.
    Raised {
        event: Event,
        beyond_job: bool,
    },
    /// The result of [`crate::pmix::Server::read_committed`].
    Committed(Rank, Committed),
    Log(Level, String),
    /// A line about an event that a local rank has raised.
    Notified(String),
    /// The server cannot go on, for this reason.
    Broken(String),
    /// One of the above about a rank of the job with this index. A bare one is about the host's own.
    #[doc(hidden)]
    OfJob(u16, Box<Upcall>),
    /// A connect or disconnect of several jobs is over.
    #[doc(hidden)]
    Completed(Collective),
    /// A tool has released the ranks that wait in `PMIx_Init`.
    #[doc(hidden)]
    Released,
    /// From a thread of the node's own, which has carried out the command with this number.
    #[doc(hidden)]
    Executed(u64, Box<Findings>),
}

impl Upcall {
    pub(super) fn of_job(self, index: u16) -> Self {
        Self::OfJob(index, Box::new(self))
    }
}

/// Upcalls carry no pointer of the host's, so this has to be global.
static INBOX: Mutex<Option<VecDeque<Upcall>>> = Mutex::new(None);

fn inbox() -> MutexGuard<'static, Option<VecDeque<Upcall>>> {
    INBOX.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn open(waker: Waker) {
    guard::set_waker(Some(waker));
    *inbox() = Some(VecDeque::new());
}

/// Refuses the upcalls that wait, and all later ones.
pub fn close() {
    let closed = inbox().take();
    guard::set_waker(None);
    drop(closed);
}

pub fn post(upcall: Upcall) {
    if let Some(upcalls) = inbox().as_mut() {
        upcalls.push_back(upcall);
        if upcalls.len() == 1 {
            guard::wake();
        }
    }
}

pub fn log(level: Level, text: String) {
    post(Upcall::Log(level, text));
}

pub fn collect() -> VecDeque<Upcall> {
    let mut upcalls = inbox().as_mut().map(std::mem::take).unwrap_or_default();
    upcalls.extend(guard::take_panic().map(Upcall::Broken));
    upcalls
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_panic_in_a_callback_wakes_the_host_to_fail_the_job_with_its_message() {
        let (sender, woken) = mpsc::channel();
        open(Box::new(move || sender.send(()).unwrap()));
        assert_eq!(guard::catch_panic(-1, || panic!("out of range")), -1);
        assert_eq!(woken.try_recv(), Ok(()));
        assert!(
            matches!(collect().pop_front(), Some(Upcall::Broken(cause)) if cause.ends_with("out of range"))
        );
    }
}

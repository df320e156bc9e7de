//! The queue from libpmix's thread to the host's own.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use flux_pmix_core::input::Input;
use flux_pmix_core::job::{Level, Proc, Stream};
use flux_pmix_core::requests::{Client, Request};

use super::completion::Completion;
use super::guard::{self, Waker};

/// What libpmix has called its host for, or what the hook on its sockets has seen.
pub enum Upcall {
    Input(Input),
    Request(Client, Request, Completion),
    /// Text that a rank wants in its own output.
    Output {
        source: Proc,
        stream: Stream,
        text: String,
    },
    Log(Level, String),
    /// The server cannot go on, for this reason.
    Broken(String),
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

pub fn report(input: Input) {
    post(Upcall::Input(input));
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

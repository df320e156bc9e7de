//! A queue from the reactor's callbacks to the plugin's state. A callback cannot always use that
//! state directly, as a caller further up the stack may have borrowed it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::time::Duration;

use anyhow::{Error, Result};
use flux_pmix_core::input::Input;
use flux_pmix_core::job::{OutputOwner, Stream};

pub type Work = Box<dyn FnOnce() -> Result<()>>;

pub enum Mail {
    Input(Input),
    /// A spawned job's output.
    Output(OutputOwner, Stream, Vec<u8>),
    /// A signal that `flux job kill` has sent to the whole job.
    JobSignal(i32),
    After(Duration, Work),
    /// The job is now known to use PMIx.
    Engaged,
    /// The job is ending, so the shell need not wait for the leader to release it.
    Release,
    Failure(Error),
}

thread_local! {
    /// Without a destructor, as glibc would run that before our exit handler.
    static QUEUE: ManuallyDrop<RefCell<VecDeque<Mail>>> = const { ManuallyDrop::new(RefCell::new(VecDeque::new())) };
    static READER: Cell<Option<fn()>> = const { Cell::new(None) };
}

/// `reader` is called after each [`post`].
pub fn open(reader: fn()) {
    READER.set(Some(reader));
}

pub fn post(mail: Mail) {
    QUEUE.with(|queue| queue.borrow_mut().push_back(mail));
    if let Some(read) = READER.get() {
        read();
    }
}

pub fn deliver(input: Input) {
    post(Mail::Input(input));
}

/// Fails the job if a step of a callback has failed.
pub fn or_fail(step: Result<()>) {
    if let Err(error) = step {
        post(Mail::Failure(error));
    }
}

pub fn next() -> Option<Mail> {
    QUEUE.with(|queue| queue.borrow_mut().pop_front())
}

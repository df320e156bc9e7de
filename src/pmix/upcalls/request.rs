//! What all upcalls share: who has called, and queueing what they ask.

use flux_pmix_libpmix::sys::*;

use crate::model::{Client, Proc, Refusal, Request};
use crate::pmix::completion::Completion;
use crate::pmix::inbox::{Upcall, post};
use crate::pmix::values::view;

impl Client {
    /// # Safety
    /// `proc` is null or valid.
    pub(super) unsafe fn of(proc: *const pmix_proc_t) -> Self {
        // SAFETY: the caller's promise.
        unsafe { proc.as_ref() }
            .and_then(|proc| view::proc(proc).ok())
            .map_or(Self::Tool, Self::Rank)
    }

    /// For the calls that a tool may not make.
    pub(super) fn rank(self) -> Result<Proc, Refusal> {
        if let Self::Rank(proc) = self { Ok(proc) } else { Err(Refusal::NotSupported) }
    }
}

/// Queues a request. Even a refusal goes through the callback: an error returned from the upcall
/// of a collective would reach only one of the ranks that wait.
pub fn submit(
    client: Client,
    done: Completion,
    read: impl FnOnce() -> Result<Request, Refusal>,
) -> pmix_status_t {
    match read() {
        Ok(request) => post(Upcall::Request(client, request, done)),
        Err(refusal) => done.answer(Err(refusal)),
    }
    SUCCESS
}

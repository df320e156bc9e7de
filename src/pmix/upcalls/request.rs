//! What all upcalls share: who has called, and queueing what they ask.

use flux_pmix_libpmix::sys::*;

use crate::job::{Proc, Refusal, Request};
use crate::pmix::completion::Completion;
use crate::pmix::inbox::{Upcall, post};
use crate::pmix::values::view;

#[derive(Clone, Copy)]
pub enum Process {
    Rank(Proc),
    /// A debugger or the like, which belongs to no job.
    Tool,
}

impl Process {
    /// # Safety
    /// `proc` is null or valid.
    pub unsafe fn of(proc: *const pmix_proc_t) -> Self {
        // SAFETY: the caller's promise.
        unsafe { proc.as_ref() }
            .and_then(|proc| view::proc(proc).ok())
            .map_or(Self::Tool, Self::Rank)
    }

    /// For the calls that a tool may not make.
    pub fn rank(self) -> Result<Proc, Refusal> {
        match self {
            Self::Rank(proc) => Ok(proc),
            Self::Tool => Err(Refusal::NotSupported),
        }
    }
}

/// Queues a request. Even a refusal goes through the callback: an error returned from the upcall
/// of a collective would reach only one of the ranks that wait.
pub fn submit(done: Completion, read: impl FnOnce() -> Result<Request, Refusal>) -> pmix_status_t {
    match read() {
        Ok(request) => post(Upcall::Request(request, done)),
        Err(refusal) => done.answer(Err(refusal)),
    }
    SUCCESS
}

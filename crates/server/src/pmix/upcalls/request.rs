//! What all upcalls share: checking their required directives, and queueing their requests.

use std::ffi::CStr;

use flux_pmix_core::job::Level;
use flux_pmix_core::requests::{Client, Refusal, Request};
use flux_pmix_libpmix::sys::*;

use crate::pmix::completion::Completion;
use crate::pmix::inbox::{Upcall, log, post};
use crate::pmix::values::view::View;

/// The PMIx standard says that a host must carry out the directives that a caller marks as required, or
/// refuse the request. `met` are those that we or libpmix carry out for this `call`.
pub fn check_required(call: &str, directives: View, met: &[&CStr]) -> Result<(), Refusal> {
    let Some(key) = directives.required_keys().find(|key| !is_among(key, met)) else {
        return Ok(());
    };
    unsupported(format!("refused {call}: its required directive {key} is not supported"))
}

pub fn is_among(key: &str, known: &[&CStr]) -> bool {
    known.iter().any(|known| known.to_bytes() == key.as_bytes())
}

pub fn unsupported<T>(why: String) -> Result<T, Refusal> {
    log(Level::Error, why);
    Err(Refusal::NotSupported)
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

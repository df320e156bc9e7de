//! The shell's connection to its broker, and its reactor, made safe.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{io, ptr};

use anyhow::Result;
use serde_json::{Value, json};

use super::output::log;
use super::shell::{c_text, check, non_null};
use super::sys::*;
use crate::job::{JobId, Level};
use crate::panic_fence;
use crate::protocol::wire;

pub const ANY_BROKER: u32 = ABI_NODEID_ANY;

#[derive(Clone, Copy)]
pub struct Broker(*mut flux_t);

/// The answer, or stream of answers, to a request.
pub struct Future(*mut flux_future_t);

/// Calls back while a descriptor is readable, until dropped.
pub struct Watcher(*mut flux_watcher_t);

impl Broker {
    /// # Safety
    /// `handle` stays open for as long as this or anything made from it is used.
    pub unsafe fn new(handle: *mut flux_t) -> Self {
        Self(handle)
    }

    pub fn attribute(self, name: &CStr) -> Option<String> {
        // SAFETY: the handle is valid, and lends a C string or returns null.
        unsafe {
            let value = flux_attr_get(self.0, name.as_ptr());
            (!value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into_owned())
        }
    }

    /// Sends bytes and expects no answer.
    pub fn post(self, topic: &CStr, broker: u32, bytes: &[u8]) -> Result<()> {
        let (start, flags) = (bytes.as_ptr().cast(), ABI_RPC_NORESPONSE as c_int);
        // SAFETY: the handle is valid, and the topic and bytes are copied.
        let future =
            unsafe { flux_rpc_raw(self.0, topic.as_ptr(), start, bytes.len(), broker, flags) };
        non_null("flux_rpc_raw", future).map(Future).map(drop)
    }

    pub fn call(self, topic: &CStr, broker: u32, request: &Value) -> Result<Future> {
        let request = c_text(&request.to_string());
        // SAFETY: the handle is valid, and the C strings are copied.
        non_null("flux_rpc", unsafe {
            flux_rpc(self.0, topic.as_ptr(), request.as_ptr(), broker, 0)
        })
        .map(Future)
    }

    /// Submits a job, signed as the user's own commands would. Blocks until Flux has taken it.
    pub fn submit(self, jobspec: &Value) -> Result<JobId> {
        let (jobspec, mut id) = (c_text(&jobspec.to_string()), 0);
        // SAFETY: the handle is valid and the jobspec is copied. The future is then valid too.
        unsafe {
            let future =
                flux_job_submit(self.0, jobspec.as_ptr(), ABI_JOB_URGENCY_DEFAULT as c_int, 0);
            let future = Future(non_null("flux_job_submit", future)?);
            if flux_job_submit_get_id(future.0, &mut id) < 0 { Err(future.error()) } else { Ok(id) }
        }
    }

    /// Posts a fatal exception, and waits for that. Flux before 0.84 ignores the exit status.
    pub fn raise(self, job: JobId, kind: &str, note: &str, status: Option<u8>) -> Result<()> {
        let mut exception = json!({ "id": job, "type": kind, "severity": 0, "note": note });
        status
            .into_iter()
            .for_each(|status| exception["wait_status"] = (i32::from(status) << 8).into());
        self.call(c"job-manager.raise", ANY_BROKER, &exception)?.get().map(drop)
    }

    /// Streams the entries of one of a job's eventlogs, which may be `yet_to_be_made`.
    pub fn watch_eventlog(
        self,
        job: JobId,
        eventlog: &CStr,
        yet_to_be_made: bool,
    ) -> Result<Future> {
        let flags = if yet_to_be_made { ABI_JOB_EVENT_WATCH_WAITCREATE as c_int } else { 0 };
        // SAFETY: the handle is valid, and the path is copied.
        let future = unsafe { flux_job_event_watch(self.0, job, eventlog.as_ptr(), flags) };
        non_null("flux_job_event_watch", future).map(Future)
    }

    pub fn watch(self, descriptor: &impl AsFd, callback: flux_watcher_f) -> Result<Watcher> {
        let (descriptor, events) = (descriptor.as_fd().as_raw_fd(), ABI_POLLIN as c_int);
        // SAFETY: the handle and its reactor are valid. The callback takes no argument of ours.
        unsafe {
            let reactor = flux_get_reactor(self.0);
            let watcher =
                flux_fd_watcher_create(reactor, descriptor, events, callback, ptr::null_mut());
            flux_watcher_start(non_null("flux_fd_watcher_create", watcher)?);
            Ok(Watcher(watcher))
        }
    }
}

impl Future {
    /// Blocks until the answer is there.
    pub fn get(&self) -> Result<Value> {
        let mut text = ptr::null();
        // SAFETY: the future is valid, and lends C strings or null until it is reset.
        unsafe {
            if flux_rpc_get(self.0, &mut text) < 0 {
                return Err(self.error());
            }
            Ok(if text.is_null() {
                Value::Null
            } else {
                serde_json::from_slice(CStr::from_ptr(text).to_bytes())?
            })
        }
    }

    /// Why the call that was just made on this future failed.
    fn error(&self) -> anyhow::Error {
        let cause = anyhow::Error::from(io::Error::last_os_error());
        // SAFETY: the future is valid, and lends a C string or null.
        let text = unsafe {
            Some(flux_future_error_string(self.0))
                .filter(|text| !text.is_null())
                .map(|text| CStr::from_ptr(text))
        };
        match text.map(CStr::to_string_lossy) {
            Some(text) => cause.context(text.into_owned()),
            None => cause,
        }
    }

    /// Calls `on_answer` from the reactor for each answer, for as long as it returns true.
    pub fn then<F: FnMut(Result<Value>) -> bool + 'static>(
        self,
        timeout: Option<Duration>,
        on_answer: F,
    ) -> Result<()> {
        unsafe extern "C" fn resume<F: FnMut(Result<Value>) -> bool>(
            _: *mut flux_future_t,
            state: *mut c_void,
        ) {
            // SAFETY: the pointer was made below from this box, and is ours until we give it back.
            let mut state = unsafe { Box::from_raw(state.cast::<(Future, F)>()) };
            match panic_fence(|| (state.1)(state.0.get())) {
                // SAFETY: the future is valid. Flux calls back with the same pointer.
                Ok(true) => unsafe { flux_future_reset(Box::leak(state).0.0) },
                Ok(false) => {}
                Err(panic) => log(Level::Error, &panic.to_string()),
            }
        }
        let (future, seconds) = (self.0, timeout.map_or(-1.0, |timeout| timeout.as_secs_f64()));
        let state = Box::into_raw(Box::new((self, on_answer))).cast();
        // SAFETY: the future is valid, and the state lives until `resume` drops it.
        check("flux_future_then", unsafe {
            flux_future_then(future, seconds, Some(resume::<F>), state)
        })
        .map(drop)
    }
}

impl Drop for Future {
    fn drop(&mut self) {
        // SAFETY: we own the future, and Flux allows this inside its own continuation.
        unsafe { flux_future_destroy(self.0) }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // SAFETY: we own the watcher, and drop it before the shell destroys its reactor.
        unsafe { flux_watcher_destroy(self.0) }
    }
}

/// The error number with which Flux refused a request.
pub fn errno_of(error: &anyhow::Error) -> Option<c_int> {
    error.downcast_ref::<io::Error>()?.raw_os_error()
}

/// A job id as Flux shows it, in ASCII.
pub fn job_name(job: JobId) -> String {
    let mut buffer = [0u8; 32];
    // SAFETY: Flux writes a C string of at most the given size.
    unsafe {
        flux_job_id_encode(job, c"f58plain".as_ptr(), buffer.as_mut_ptr().cast(), buffer.len())
    };
    CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
}

/// # Safety
/// `request` is a message that the shell has passed to one of our handlers, and outlives `'a`.
pub unsafe fn payload<'a>(request: *const flux_msg_t) -> Result<&'a [u8]> {
    let (mut start, mut length) = (ptr::null(), 0);
    // SAFETY: the caller's promise. The message lends its payload.
    unsafe {
        let status = flux_request_decode_raw(request, ptr::null_mut(), &mut start, &mut length);
        check("flux_request_decode_raw", status)?;
        Ok(if start.is_null() { &[] } else { std::slice::from_raw_parts(start.cast(), length) })
    }
}

/// Answers any request with our message format, which shows that the plugin is running here.
pub unsafe extern "C" fn acknowledge(
    handle: *mut flux_t,
    _: *mut flux_msg_handler_t,
    request: *const flux_msg_t,
    _: *mut c_void,
) {
    let answer = c_text(&json!({ "format": wire::VERSION }).to_string());
    // SAFETY: the shell passes its handle and a request, and the answer is copied.
    unsafe { flux_respond(handle, request, answer.as_ptr()) };
}

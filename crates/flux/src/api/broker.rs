//! A connection to a broker, the shell's or the command's own: requests, their answers, and jobs.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::ptr::{self, NonNull};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flux_pmix_libpmix::owned_text;
use serde_json::{Value, json};

use super::call::{c_text, checked};
use super::library::{self, flux};
use super::log::catch_panic;
use super::sys::*;

type JobId = flux_jobid_t;

pub const ANY_BROKER: u32 = ABI_NODEID_ANY;

/// Flux's default urgency, which is also the highest that a guest may give.
pub const DEFAULT_URGENCY: u32 = ABI_JOB_URGENCY_DEFAULT;

#[derive(Clone, Copy)]
pub struct Broker(pub(super) *mut flux_t);

/// The answer, or stream of answers, to a request.
pub struct Future(*mut flux_future_t);

/// A request to one of our methods, or an event.
pub struct Request<'a>(Broker, &'a flux_msg_t);

impl Broker {
    /// # Safety
    /// `handle` stays open for as long as this or anything made from it is used.
    pub unsafe fn new(handle: *mut flux_t) -> Self {
        Self(handle)
    }

    /// For the command: connects to the instance that `FLUX_URI` names, for as long as the process lives.
    pub fn open() -> Result<Self> {
        library::load()?;
        Self::connect(None)
    }

    /// Connects to `uri`, or else to `FLUX_URI`. libflux-core must have been loaded.
    pub fn connect(uri: Option<&str>) -> Result<Self> {
        let text = uri.map(c_text);
        // SAFETY: the URI is a C string or null.
        let handle = NonNull::new(unsafe {
            (flux().flux_open)(text.as_deref().map_or(ptr::null(), CStr::as_ptr), 0)
        });
        let handle = handle.ok_or_else(io::Error::last_os_error);
        Ok(Self(
            handle
                .with_context(|| {
                    format!("cannot connect to Flux ({})", uri.unwrap_or("see FLUX_URI"))
                })?
                .as_ptr(),
        ))
    }

    pub fn rank(self) -> Result<u32> {
        let mut rank = 0;
        // SAFETY: the handle is valid, and the call only writes the rank.
        unsafe { checked!(flux().flux_get_rank(self.0, &mut rank)) }.map(|_| rank)
    }

    /// [`Self::call`], and then waits for the answer.
    pub fn ask(self, topic: &str, broker: u32, request: &Value) -> Result<Value> {
        self.call(topic, broker, request)?.get().with_context(|| topic.to_owned())
    }

    pub(super) fn reactor(self) -> *mut flux_reactor_t {
        // SAFETY: the handle is valid.
        unsafe { flux_get_reactor(self.0) }
    }

    /// Reads a broker attribute. This may block, so a shell should call it only before its tasks run.
    pub fn attribute(self, name: &CStr) -> Option<String> {
        // SAFETY: the handle is valid, and lends a C string or returns null.
        unsafe { owned_text((flux().flux_attr_get)(self.0, name.as_ptr())) }
    }

    /// Sends bytes and expects no answer.
    pub fn post(self, topic: &str, broker: u32, bytes: &[u8]) -> Result<()> {
        self.send(topic, broker, bytes, ABI_RPC_NORESPONSE).map(drop)
    }

    /// Sends bytes. Read the answer with [`Future::bytes`].
    pub fn call_raw(self, topic: &str, broker: u32, bytes: &[u8]) -> Result<Future> {
        self.send(topic, broker, bytes, 0)
    }

    fn send(self, topic: &str, broker: u32, bytes: &[u8], flags: u32) -> Result<Future> {
        let (topic, start, length) = (c_text(topic), bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the handle is valid, and the topic and bytes are copied.
        unsafe {
            checked!(flux().flux_rpc_raw(
                self.0,
                topic.as_ptr(),
                start,
                length,
                broker,
                flags as c_int
            ))
        }
        .map(Future)
    }

    /// Blocks until a request of this user's comes for a service that this connection has added.
    pub fn next_request(self) -> Result<KeptRequest> {
        let requests = abi_match {
            typemask: ABI_MSGTYPE_REQUEST as c_int,
            matchtag: 0,
            topic_glob: ptr::null(),
        };
        loop {
            // SAFETY: the handle is valid, and the message that it returns is ours.
            let request =
                KeptRequest(self, unsafe { checked!(flux().flux_recv(self.0, requests, 0)) }?);
            // SAFETY: the message is valid.
            if unsafe { (flux().flux_msg_authorize)(request.1, libc::getuid()) } == 0 {
                return Ok(request);
            }
        }
    }

    pub fn call(self, topic: &str, broker: u32, request: &Value) -> Result<Future> {
        self.send_json(topic, broker, request, 0)
    }

    /// For a method with many answers. Read them with [`Future::next_answer`].
    pub fn call_for_stream(self, topic: &str, broker: u32, request: &Value) -> Result<Future> {
        self.send_json(topic, broker, request, ABI_RPC_STREAMING)
    }

    fn send_json(self, topic: &str, broker: u32, request: &Value, flags: u32) -> Result<Future> {
        self.send(topic, broker, c_text(&request.to_string()).as_bytes_with_nul(), flags)
    }

    /// Submits a job, signed as the user's own commands would. Read the answer with [`Future::job_id`].
    ///
    /// The scheduler may reject a job that it could not place, so one that bypasses it is not validated.
    pub fn submit(self, jobspec: &Value, urgency: u32) -> Result<Future> {
        let bypasses = jobspec["attributes"]["system"]["alloc-bypass"].is_object();
        let flags = if bypasses { ABI_JOB_NOVALIDATE as c_int } else { 0 };
        let (jobspec, urgency) = (c_text(&jobspec.to_string()), urgency as c_int);
        // SAFETY: the handle is valid, and the jobspec is copied.
        unsafe { checked!(flux().flux_job_submit(self.0, jobspec.as_ptr(), urgency, flags)) }
            .map(Future)
    }

    /// Posts a fatal exception. Flux before 0.84 ignores the exit status.
    pub fn raise(self, job: JobId, kind: &str, note: &str, status: Option<u8>) -> Result<Future> {
        let mut exception = json!({ "id": job, "type": kind, "severity": 0, "note": note });
        if let Some(status) = status {
            exception["wait_status"] = (i32::from(status) << 8).into();
        }
        self.call("job-manager.raise", ANY_BROKER, &exception)
    }

    /// For a shell: appends to a key in its job's own KVS namespace.
    pub fn append(self, key: &CStr, text: &str) -> Result<Future> {
        let (flags, text) = (ABI_KVS_APPEND as c_int, c_text(text));
        // SAFETY: the handle is valid, the transaction is ours until we destroy it, and all is copied.
        unsafe {
            let transaction = checked!(flux_kvs_txn_create())?;
            let sent = checked!(flux_kvs_txn_put(transaction, flags, key.as_ptr(), text.as_ptr()))
                .and_then(|_| checked!(flux_kvs_commit(self.0, ptr::null(), 0, transaction)));
            flux_kvs_txn_destroy(transaction);
            sent.map(Future)
        }
    }

    /// Streams the entries of one of a job's eventlogs (RFC 41). Read them with [`Future::next_event`].
    ///
    /// The stream ends at once if a job that has started lacks the eventlog. With `WAITCREATE`, Flux would
    /// instead wait for ever for a job that does not exist, or whose KVS namespace it has just removed.
    pub fn watch_eventlog(self, job: JobId, eventlog: &str) -> Result<Future> {
        // A broker that is new to a KVS namespace fetches its root and only then subscribes to its commits,
        // so it misses one in between. Only broker 0 is never new to the namespace of a job.
        let broker = if eventlog.starts_with("guest.") { 0 } else { ANY_BROKER };
        let request = json!({ "id": job, "path": eventlog, "flags": 0 });
        self.call_for_stream("job-info.eventlog-watch", broker, &request)
    }

    /// Cancels the watch of a job's main eventlog before that eventlog has ended.
    pub fn cancel_watch(self, watch: Future) -> Result<()> {
        // SAFETY: the future is valid, and Flux checks that it is that of a request.
        let request = json!({ "matchtag": unsafe { (flux().flux_rpc_get_matchtag)(watch.0) } });
        self.send_json("job-info.eventlog-watch-cancel", ANY_BROKER, &request, ABI_RPC_NORESPONSE)
            .map(drop)
    }
}

impl Future {
    /// Blocks until the answer is there.
    pub fn get(&self) -> Result<Value> {
        let mut text = ptr::null();
        // SAFETY: the future is valid, and lends C strings or null until it is reset.
        unsafe {
            if (flux().flux_rpc_get)(self.0, &mut text) < 0 {
                return Err(self.error());
            }
            Ok(if text.is_null() {
                Value::Null
            } else {
                serde_json::from_slice(CStr::from_ptr(text).to_bytes())?
            })
        }
    }

    /// Like [`Self::get`], for an answer that is no JSON.
    pub fn bytes(&self) -> Result<&[u8]> {
        let (mut start, mut length) = (ptr::null(), 0);
        // SAFETY: the future is valid, and lends its payload until it is reset, which borrows it anew.
        unsafe {
            if (flux().flux_rpc_get_raw)(self.0, &mut start, &mut length) < 0 {
                return Err(self.error());
            }
            Ok(if start.is_null() { &[] } else { std::slice::from_raw_parts(start.cast(), length) })
        }
    }

    /// Blocks until the next answer of a stream is there. Its end is the error `ENODATA`.
    pub fn next_answer(&mut self) -> Result<Value> {
        let answer = self.get()?;
        // SAFETY: the future is valid.
        unsafe { (flux().flux_future_reset)(self.0) };
        Ok(answer)
    }

    /// Blocks until the next entry of a watched eventlog is there. `None` is its end.
    pub fn next_event(&mut self) -> Result<Option<Value>> {
        let answer = match self.next_answer() {
            Err(error) if matches!(errno_of(&error), Some(libc::ENODATA | libc::ENOENT)) => {
                return Ok(None);
            }
            answer => answer.context("lost the job's eventlog")?,
        };
        Ok(Some(serde_json::from_str(answer["event"].as_str().unwrap_or_default())?))
    }

    /// Blocks. A wait that times out loses the answers to other requests.
    pub fn is_answered_within(&self, limit: Duration) -> bool {
        // SAFETY: the future is valid.
        unsafe { (flux().flux_future_wait_for)(self.0, limit.as_secs_f64()) == 0 }
    }

    /// For the answer to [`Broker::submit`].
    pub fn job_id(&self) -> Result<JobId> {
        let mut id = 0;
        // SAFETY: the future is valid, and the call only writes the id.
        let status = unsafe { (flux().flux_job_submit_get_id)(self.0, &mut id) };
        if status < 0 { Err(self.error()) } else { Ok(id) }
    }

    /// Why the call that was just made on this future failed.
    fn error(&self) -> anyhow::Error {
        let cause = anyhow::Error::from(io::Error::last_os_error());
        // SAFETY: the future is valid, and lends a C string or null.
        match unsafe { owned_text((flux().flux_future_error_string)(self.0)) } {
            Some(text) => cause.context(text),
            None => cause,
        }
    }

    /// Calls `on_answer` from the reactor when the answer is there, or after `timeout`.
    pub fn then(
        self,
        timeout: Option<Duration>,
        on_answer: impl FnOnce(&Self) + 'static,
    ) -> Result<()> {
        let mut on_answer = Some(on_answer);
        self.for_each(timeout, move |future| {
            if let Some(on_answer) = on_answer.take() {
                on_answer(future);
            }
            false
        })
    }

    /// Calls `on_answer` from the reactor for each answer, for as long as it returns true.
    pub fn for_each<F: FnMut(&Self) -> bool + 'static>(
        self,
        timeout: Option<Duration>,
        on_answer: F,
    ) -> Result<()> {
        unsafe extern "C" fn resume<F: FnMut(&Future) -> bool>(
            _: *mut flux_future_t,
            state: *mut c_void,
        ) {
            catch_panic((), || {
                // SAFETY: the pointer was made below from this box, and is ours until we give it back.
                let mut state = unsafe { Box::from_raw(state.cast::<(Future, F)>()) };
                if (state.1)(&state.0) {
                    // SAFETY: the future is valid. Flux calls back with the same pointer.
                    unsafe { (flux().flux_future_reset)(Box::leak(state).0.0) };
                }
            })
        }
        let (future, seconds) = (self.0, timeout.map_or(-1.0, |timeout| timeout.as_secs_f64()));
        let state = Box::into_raw(Box::new((self, on_answer))).cast();
        // SAFETY: the future is valid, and the state lives until `resume` drops it.
        let added =
            unsafe { checked!(flux_future_then(future, seconds, Some(resume::<F>), state)) };
        // SAFETY: Flux has not kept the pointer, which was made from this box.
        added.map(drop).inspect_err(|_| drop(unsafe { Box::from_raw(state.cast::<(Self, F)>()) }))
    }
}

impl Drop for Future {
    fn drop(&mut self) {
        // SAFETY: we own the future, and Flux allows this inside its own continuation.
        unsafe { (flux().flux_future_destroy)(self.0) }
    }
}

/// The error number with which Flux refused a request.
pub fn errno_of(error: &anyhow::Error) -> Option<c_int> {
    error.downcast_ref::<io::Error>()?.raw_os_error()
}

/// Parses a job id in any of the forms that Flux has.
pub fn parse_job_id(text: &str) -> Result<JobId> {
    let mut id = 0;
    // SAFETY: the call reads the C string and writes the id.
    let status = unsafe { (flux().flux_job_id_parse)(c_text(text).as_ptr(), &mut id) };
    ensure!(status == 0, "{text:?} is not a job id");
    Ok(id)
}

/// A job id as Flux shows it, in ASCII.
pub fn job_name(job: JobId) -> String {
    let mut buffer = [0u8; 32];
    let (start, size) = (buffer.as_mut_ptr().cast(), buffer.len());
    // SAFETY: Flux writes a C string of at most the given size.
    unsafe { (flux().flux_job_id_encode)(job, c"f58plain".as_ptr(), start, size) };
    CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
}

impl<'a> Request<'a> {
    /// # Safety
    /// The message came through this handle, which stays open.
    pub(super) unsafe fn new(handle: *mut flux_t, message: &'a flux_msg_t) -> Self {
        Self(Broker(handle), message)
    }

    pub fn payload(&self) -> Result<&'a [u8]> {
        let (mut start, mut length) = (ptr::null(), 0);
        // SAFETY: the message is valid, and lends its payload for as long as it is.
        unsafe {
            checked!(flux().flux_msg_get_payload(self.1, &mut start, &mut length))?;
            Ok(if start.is_null() { &[] } else { std::slice::from_raw_parts(start.cast(), length) })
        }
    }

    pub fn json(&self) -> Result<Value> {
        Ok(serde_json::from_slice(CStr::from_bytes_until_nul(self.payload()?)?.to_bytes())?)
    }

    pub fn respond(&self, answer: &Value) -> Result<()> {
        let answer = c_text(&answer.to_string());
        // SAFETY: the handle and the message are valid, and the answer is copied.
        unsafe { checked!(flux().flux_respond(self.0.0, self.1, answer.as_ptr())) }.map(drop)
    }
}

/// A request whose answer comes after its callback has returned.
pub struct KeptRequest(Broker, *const flux_msg_t);

impl KeptRequest {
    pub fn new(request: &Request) -> Self {
        // SAFETY: the message is valid, and our reference keeps it so.
        Self(request.0, unsafe { (flux().flux_msg_incref)(request.1) })
    }

    pub fn request(&self) -> Request<'_> {
        // SAFETY: we hold a reference to the message.
        Request(self.0, unsafe { &*self.1 })
    }

    pub fn respond(self, answer: &Value) -> Result<()> {
        self.request().respond(answer)
    }

    pub fn respond_raw(self, bytes: &[u8]) -> Result<()> {
        let (start, length) = (bytes.as_ptr().cast(), bytes.len().try_into()?);
        // SAFETY: the handle and the message are valid, and the bytes are copied.
        unsafe { checked!(flux().flux_respond_raw(self.0.0, self.1, start, length)) }.map(drop)
    }
}

impl Drop for KeptRequest {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and is given up once.
        unsafe { (flux().flux_msg_decref)(self.1) }
    }
}

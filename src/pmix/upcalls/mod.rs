//! libpmix's calls to its host. They run on its progress thread, so each copies its arguments into
//! an [`Upcall`], queues that for the host's own thread, and returns.

mod directives;
#[path = "collective.rs"]
mod exchange;
#[path = "events.rs"]
mod messages;
#[path = "publish.rs"]
mod names;
#[path = "query.rs"]
mod queries;
mod resolve;
#[path = "jobs.rs"]
mod spawn;

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, PoisonError};

use super::completion::Completion;
use super::sockets::{self, Reported};
use super::sys::*;
use super::view;
use crate::job::{Committed, Event, Kind, Level, Proc, Rank, Refusal, Request, Stream};
use crate::panic_fence;
pub use messages::{RELAYED, on_event};

pub enum Upcall {
    Connected(Proc),
    Finalized(Proc),
    /// A connection ended without finalizing, during this collective if any.
    Dropped(Rank, Option<Kind>),
    /// Some rank has begun to wait; see [`super::Server::waits`].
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
    /// The result of [`super::Server::read_committed`].
    Committed(Rank, Committed),
    Log(Level, String),
    /// A line about an event that a local rank has raised.
    Notified(String),
    /// The server cannot go on, for this reason.
    Broken(String),
}

/// Called on any thread when there are upcalls to collect.
pub type Waker = Box<dyn Fn() + Send>;

struct Inbox {
    upcalls: VecDeque<Upcall>,
    wake: Waker,
}

/// Upcalls carry no pointer of the host's, so this has to be global.
static INBOX: Mutex<Option<Inbox>> = Mutex::new(None);

fn inbox() -> std::sync::MutexGuard<'static, Option<Inbox>> {
    INBOX.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn open(wake: Waker) {
    *inbox() = Some(Inbox { upcalls: VecDeque::new(), wake });
}

pub fn collect() -> VecDeque<Upcall> {
    inbox().as_mut().map(|inbox| std::mem::take(&mut inbox.upcalls)).unwrap_or_default()
}

/// Refuses the upcalls that wait, and all later ones.
pub fn close() {
    let closed = inbox().take();
    drop(closed);
}

pub fn post(upcall: Upcall) {
    if let Some(inbox) = inbox().as_mut() {
        inbox.upcalls.push_back(upcall);
        if inbox.upcalls.len() == 1 {
            (inbox.wake)();
        }
    }
}

/// Runs the body of a callback. A panic ends the job with a message instead of the shell.
pub fn fenced(body: impl FnOnce()) {
    if let Err(panic) = panic_fence(body) {
        post(Upcall::Broken(panic.to_string()));
    }
}

/// Queues a request. Even a refusal goes through the callback: an error returned from the upcall
/// of a collective would reach only one of the ranks that wait.
pub fn submit(done: Completion, read: impl FnOnce() -> Result<Request, Refusal>) -> pmix_status_t {
    fenced(|| match read() {
        Ok(request) => post(Upcall::Request(request, done)),
        Err(refusal) => done.answer(Err(refusal)),
    });
    SUCCESS
}

/// libpmix copies as many slots as its own version has, which may be more than our headers show.
#[repr(C)]
#[derive(Default)]
pub struct Module {
    pub slots: pmix_server_module_t,
    later_slots: [usize; 32],
}

/// Spawn runs commands as the job's owner, and tools learn of the job without being one of its
/// ranks, so both are offered only when connections are `guarded` by the hook on the sockets.
pub fn module(guarded: bool) -> Module {
    let slots = pmix_server_module_t {
        client_connected2: Some(connected),
        client_finalized: Some(finalized),
        abort: Some(abort),
        job_control: Some(job_control),
        fence_nb: Some(exchange::fence),
        direct_modex: Some(exchange::direct_modex),
        connect: Some(exchange::link::<true>),
        disconnect: Some(exchange::link::<false>),
        group: Some(exchange::group),
        notify_event: Some(messages::notify_event),
        log: Some(messages::log),
        publish: Some(names::publish),
        lookup: Some(names::lookup),
        unpublish: Some(names::unpublish),
        spawn: guarded.then_some(spawn::spawn),
        query: Some(if guarded { queries::query::<true> } else { queries::query::<false> }),
        tool_connected: guarded.then_some(queries::tool_connected),
        ..Default::default()
    };
    Module { slots, ..Default::default() }
}

/// # Safety
/// `proc` is null or valid.
pub unsafe fn caller(proc: *const pmix_proc_t) -> Result<Proc, Refusal> {
    // SAFETY: the caller's promise.
    view::proc(unsafe { proc.as_ref() }.ok_or(Refusal::BadParameter)?)
}

unsafe extern "C" fn connected(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    _: *mut pmix_info_t,
    _: usize,
    _: pmix_op_cbfunc_t,
    _: *mut c_void,
) -> pmix_status_t {
    // SAFETY: libpmix passes a valid process.
    if let Ok(proc) = unsafe { caller(proc) } {
        sockets::check(Reported::Connect(proc));
        fenced(|| post(Upcall::Connected(proc)));
    }
    PMIX_OPERATION_SUCCEEDED
}

unsafe extern "C" fn finalized(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    _: pmix_op_cbfunc_t,
    _: *mut c_void,
) -> pmix_status_t {
    // SAFETY: libpmix passes a valid process.
    if let Ok(proc) = unsafe { caller(proc) } {
        sockets::check(Reported::Finalize(proc));
        fenced(|| post(Upcall::Finalized(proc)));
    }
    PMIX_OPERATION_SUCCEEDED
}

/// Whichever ranks the caller names, the whole job ends, which PMIx allows.
unsafe extern "C" fn abort(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    code: c_int,
    message: *const c_char,
    _: *mut pmix_proc_t,
    _: usize,
    callback: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    fenced(|| {
        // SAFETY: these are libpmix's arguments, valid for this call, and we return success.
        let (source, message, done) =
            unsafe { (caller(proc), view::string(message), Completion::status(callback, data)) };
        match source {
            Ok(source) => {
                post(Upcall::Abort { source, code, message: message.unwrap_or_default(), done })
            }
            Err(_) => done.answer(Err(Refusal::NotSupported)),
        }
    });
    SUCCESS
}

/// libpmix keeps requests to clean up files to itself, but only if the host has this upcall.
unsafe extern "C" fn job_control(
    _: *const pmix_proc_t,
    _: *const pmix_proc_t,
    _: usize,
    _: *const pmix_info_t,
    _: usize,
    _: pmix_info_cbfunc_t,
    _: *mut c_void,
) -> pmix_status_t {
    PMIX_ERR_NOT_SUPPORTED
}

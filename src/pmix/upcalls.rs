//! libpmix's calls to its host. They run on its progress thread, so each copies its arguments into
//! an [`Upcall`], queues that for the host's own thread, and returns.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;

use super::completion::Completion;
use super::sys::*;
use super::view::{self, RANK_WILDCARD, View};
use crate::job::{Collective, Committed, Event, Kind, Level, Proc, Rank, Refusal, Request, Stream};
use crate::panic_fence;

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
    /// Text that a rank wants in its own output.
    Output {
        source: Proc,
        stream: Stream,
        text: String,
    },
    /// An event for ranks on other nodes.
    Raised(Event),
    /// The result of [`super::Server::read_committed`].
    Committed(Rank, Committed),
    Log(Level, String),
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

pub fn module() -> Module {
    let slots = pmix_server_module_t {
        client_connected2: Some(connected),
        client_finalized: Some(finalized),
        abort: Some(abort),
        fence_nb: Some(fence),
        direct_modex: Some(direct_modex),
        notify_event: Some(notify_event),
        log: Some(log),
        job_control: Some(job_control),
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
    fenced(|| unsafe { caller(proc) }.into_iter().for_each(|proc| post(Upcall::Connected(proc))));
    PMIX_OPERATION_SUCCEEDED
}

unsafe extern "C" fn finalized(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    _: pmix_op_cbfunc_t,
    _: *mut c_void,
) -> pmix_status_t {
    // SAFETY: libpmix passes a valid process.
    fenced(|| unsafe { caller(proc) }.into_iter().for_each(|proc| post(Upcall::Finalized(proc))));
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

unsafe extern "C" fn fence(
    procs: *const pmix_proc_t,
    proc_count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    bytes: *mut c_char,
    length: usize,
    callback: pmix_modex_cbfunc_t,
    callback_data: *mut c_void,
) -> pmix_status_t {
    // SAFETY: these are libpmix's arguments, valid for this call, and we return success. The bytes
    // come from malloc and are the host's to free.
    let (procs, infos, data, done) = unsafe {
        let data = Bytes::copy_from_slice(view::slice(bytes.cast::<u8>(), length));
        libc::free(bytes.cast());
        let done = Completion::modex(callback, callback_data);
        (view::slice(procs, proc_count), View::new(infos, info_count), data, done)
    };
    submit(done, || {
        let what = Collective { kind: Kind::Fence, members: view::members(procs)? };
        // Before 6.0, libpmix would file the data of several jobs under the wrong ranks.
        let data = if what.members.jobs().count() == 1 { data } else { Bytes::new() };
        Ok(Request::Collective { what, data, timeout: infos.timeout() })
    })
}

unsafe extern "C" fn direct_modex(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    info_count: usize,
    callback: pmix_modex_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    // SAFETY: these are libpmix's arguments, valid for this call.
    let (target, infos) = unsafe { (caller(proc), View::new(infos, info_count)) };
    // Refusing through the callback would make libpmix record a namespace that never registers.
    let Some(target) = target.ok().filter(|target| target.rank != RANK_WILDCARD) else {
        return PMIX_ERR_NOT_FOUND;
    };
    // SAFETY: the callback is this upcall's, and we return success.
    submit(unsafe { Completion::modex(callback, data) }, || {
        Ok(Request::Fetch {
            target,
            key: infos.string(PMIX_REQUIRED_KEY),
            timeout: infos.timeout(),
        })
    })
}

/// libpmix has given the event to this node's ranks already.
unsafe extern "C" fn notify_event(
    code: pmix_status_t,
    source: *const pmix_proc_t,
    range: pmix_data_range_t,
    infos: *mut pmix_info_t,
    info_count: usize,
    _: pmix_op_cbfunc_t,
    _: *mut c_void,
) -> pmix_status_t {
    // SAFETY: these are libpmix's arguments, valid for this call.
    let (source, infos) = unsafe { (caller(source), View::new(infos, info_count)) };
    let for_ranks =
        !matches!(range.into(), PMIX_RANGE_RM | PMIX_RANGE_LOCAL | PMIX_RANGE_PROC_LOCAL);
    fenced(|| match (source, infos.pack()) {
        (Ok(source), Ok(attributes)) if for_ranks => {
            post(Upcall::Raised(Event { code, source, range, attributes }));
        }
        (_, Err(error)) => {
            post(Upcall::Log(Level::Error, format!("event {code} is lost: {error}")))
        }
        _ => {}
    });
    PMIX_OPERATION_SUCCEEDED
}

/// Marks an event that this host gave to libpmix itself, so that it is logged only where it arose.
pub const RELAYED: &std::ffi::CStr = c"flux.pmix.relayed";

/// The server's own event handler.
pub unsafe extern "C" fn on_event(
    _: usize,
    code: pmix_status_t,
    source: *const pmix_proc_t,
    infos: *mut pmix_info_t,
    info_count: usize,
    _: *mut pmix_info_t,
    _: usize,
    callback: pmix_event_notification_cbfunc_fn_t,
    data: *mut c_void,
) {
    // SAFETY: these are libpmix's arguments, valid until the callback.
    let (source, infos) = unsafe { (source.as_ref(), View::new(infos, info_count)) };
    fenced(|| {
        let Some(source) = source.filter(|_| !infos.has(RELAYED)) else { return };
        let name = format!("{}.{}", view::text_in(&source.nspace), source.rank);
        let message = infos.string(PMIX_EVENT_TEXT_MESSAGE).unwrap_or_default();
        let line = format!("notify source={name} event-status={code} {message}");
        // A lost rank gets a better message of ours.
        let level = if code == PMIX_ERR_LOST_CONNECTION { Level::Debug } else { Level::Notice };
        post(Upcall::Log(level, line.trim_end().to_owned()));
    });
    if let Some(callback) = callback {
        let none = std::ptr::null_mut();
        // SAFETY: a handler must call this once, and may do so at once.
        unsafe { callback(PMIX_EVENT_ACTION_COMPLETE, none, 0, None, none.cast(), data) };
    }
}

unsafe extern "C" fn log(
    proc: *const pmix_proc_t,
    entries: *const pmix_info_t,
    entry_count: usize,
    _: *const pmix_info_t,
    _: usize,
    callback: pmix_op_cbfunc_t,
    data: *mut c_void,
) {
    fenced(|| {
        // SAFETY: these are libpmix's arguments, valid for this call, which owes one callback.
        let (source, entries, done) = unsafe {
            (caller(proc), View::new(entries, entry_count), Completion::status(callback, data))
        };
        let mut answer = Err(Refusal::NotSupported);
        for (_, entry) in entries.each() {
            let error_keys = [PMIX_LOG_STDERR, PMIX_LOG_SYSLOG, PMIX_LOG_MSG];
            let (stream, text) = match entry.string(PMIX_LOG_STDOUT) {
                Some(text) => (Stream::Stdout, Some(text)),
                None => (Stream::Stderr, error_keys.iter().find_map(|key| entry.string(key))),
            };
            let Some(text) = text else { continue };
            post(match source {
                Ok(source) => Upcall::Output { source, stream, text },
                Err(_) => Upcall::Log(Level::Warning, text),
            });
            answer = Ok(crate::job::Reply::Done);
        }
        // The answer changes thread, as it must: libpmix holds a lock during this upcall.
        done.answer(answer);
    });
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

//! Events and logged text.

use std::ffi::c_void;

use super::directives::check_required;
use super::{Upcall, caller, fenced, post};
use crate::job::{Event, Level, Refusal, Reply, Stream};
use crate::pmix::completion::Completion;
use crate::pmix::sockets;
use crate::pmix::sys::*;
use crate::pmix::view::{self, View};

/// libpmix has given the event to this node's ranks already.
pub unsafe extern "C" fn notify_event(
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
            let beyond_job = u32::from(range) != PMIX_RANGE_NAMESPACE;
            post(Upcall::Raised { event: Event { code, source, range, attributes }, beyond_job });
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
        if let Some(source) = source
            && !infos.has(RELAYED)
        {
            note_event(code, source, infos);
        }
    });
    if let Some(callback) = callback {
        let none = std::ptr::null_mut();
        // SAFETY: a handler must call this once, and may do so at once.
        unsafe { callback(PMIX_EVENT_ACTION_COMPLETE, none, 0, None, none.cast(), data) };
    }
}

fn note_event(code: pmix_status_t, source: &pmix_proc_t, infos: View) {
    if code == PMIX_ERR_LOST_CONNECTION
        && !sockets::is_observing()
        && let Ok(lost) = view::proc(source)
    {
        post(Upcall::Dropped(lost.rank, None));
    }
    let name = format!("{}.{}", view::text_in(&source.nspace), source.rank);
    let message = infos.string(PMIX_EVENT_TEXT_MESSAGE).unwrap_or_default();
    let line = format!("notify source={name} event-status={code} {message}").trim_end().to_owned();
    // A rank's death gets a better message of ours. Open MPI's survivors each raise it again.
    let is_death = [PMIX_ERR_LOST_CONNECTION, PMIX_ERR_PROC_TERM_WO_SYNC, PMIX_ERR_PROC_ABORTED];
    post(if is_death.contains(&code) {
        Upcall::Log(Level::Debug, line)
    } else {
        Upcall::Notified(line)
    });
}

pub unsafe extern "C" fn log(
    proc: *const pmix_proc_t,
    entries: *const pmix_info_t,
    entry_count: usize,
    directives: *const pmix_info_t,
    directive_count: usize,
    callback: pmix_op_cbfunc_t,
    data: *mut c_void,
) {
    fenced(|| {
        // SAFETY: these are libpmix's arguments, valid for this call, which owes one callback.
        let (source, entries, done) = unsafe {
            (caller(proc), View::new(entries, entry_count), Completion::status(callback, data))
        };
        // SAFETY: as above.
        let directives = unsafe { View::new(directives, directive_count) };
        let error_keys = [PMIX_LOG_STDERR, PMIX_LOG_SYSLOG, PMIX_LOG_MSG];
        let channels = [&error_keys[..], &[PMIX_LOG_STDOUT]].concat();
        let checked = check_required("PMIx_Log", directives, &[PMIX_LOG_SOURCE]);
        if let Err(refusal) = checked.and_then(|()| check_required("PMIx_Log", entries, &channels))
        {
            return done.answer(Err(refusal));
        }
        let mut answer = Err(Refusal::NotSupported);
        for (_, entry) in entries.each() {
            let (stream, text) = match entry.string(PMIX_LOG_STDOUT) {
                Some(text) => (Stream::Stdout, Some(text)),
                None => (Stream::Stderr, error_keys.iter().find_map(|key| entry.string(key))),
            };
            let Some(text) = text else { continue };
            post(match source {
                Ok(source) => Upcall::Output { source, stream, text },
                Err(_) => Upcall::Log(Level::Warning, text),
            });
            answer = Ok(Reply::Done);
        }
        // The answer changes thread, as it must: libpmix holds a lock during this upcall.
        done.answer(answer);
    });
}

//! `PMIx_Notify_event`, and the server's own event handler.

use std::ffi::c_void;

use flux_pmix_libpmix::sys::*;

use super::request::Process;
use crate::job::{Event, Level, Route};
use crate::pmix::guard::catch_panic;
use crate::pmix::inbox::{Upcall, post};
use crate::pmix::sockets;
use crate::pmix::values::view::{self, View};

/// A tool's event stays on the node, as no other node knows the tool.
fn route_of(source: Process, range: pmix_data_range_t) -> Route {
    match (source, range.into()) {
        (_, PMIX_RANGE_RM) => Route::Host,
        (Process::Tool, _) | (_, PMIX_RANGE_LOCAL | PMIX_RANGE_PROC_LOCAL) => Route::Node,
        (_, PMIX_RANGE_NAMESPACE) => Route::Job,
        _ => Route::ConnectedJobs,
    }
}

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
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call.
        let (source, infos) = unsafe { (Process::of(source), View::new(infos, info_count)) };
        if let (PMIX_DEBUGGER_RELEASE, Process::Tool) = (code, source) {
            if !infos.has(RELAYED) {
                post(Upcall::Released);
            }
        } else if let (Process::Rank(rank), route @ (Route::Job | Route::ConnectedJobs)) =
            (source, route_of(source, range))
        {
            post(match infos.pack() {
                Ok(attributes) => Upcall::Raised {
                    event: Event { code, source: rank, range, attributes },
                    beyond_job: route == Route::ConnectedJobs,
                },
                Err(error) => Upcall::Log(Level::Error, format!("event {code} is lost: {error}")),
            });
        }
        PMIX_OPERATION_SUCCEEDED
    })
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
    catch_panic((), || {
        // SAFETY: these are libpmix's arguments, valid until the callback.
        let (source, infos) = unsafe { (source.as_ref(), View::new(infos, info_count)) };
        if let Some(source) = source
            && !infos.has(RELAYED)
        {
            note_event(code, source, infos);
        }
        if let Some(callback) = callback {
            let none = std::ptr::null_mut();
            // SAFETY: a handler must call this once, and may do so at once.
            unsafe { callback(PMIX_EVENT_ACTION_COMPLETE, none, 0, None, none.cast(), data) };
        }
    })
}

fn note_event(code: pmix_status_t, source: &pmix_proc_t, infos: View) {
    if code == PMIX_ERR_LOST_CONNECTION
        && !sockets::is_observing()
        && let Ok(lost) = view::proc(source)
    {
        post(Upcall::Dropped(lost.rank, None).of_job(lost.job.index));
    }
    let name = format!("{}.{}", view::text_in(&source.nspace), source.rank);
    let message = infos.string(PMIX_EVENT_TEXT_MESSAGE).unwrap_or_default();
    let line = format!("notify source={name} event-status={code} {message}").trim_end().to_owned();
    // A rank's death gets a better message of ours. Open MPI's survivors each raise it again.
    let is_death = [PMIX_ERR_LOST_CONNECTION, PMIX_ERR_PROC_TERM_WO_SYNC, PMIX_ERR_PROC_ABORTED];
    let is_hold = [PMIX_READY_FOR_DEBUG, PMIX_DEBUGGER_RELEASE];
    post(if is_death.contains(&code) || is_hold.contains(&code) {
        Upcall::Log(Level::Debug, line)
    } else {
        Upcall::Notified(line)
    });
}

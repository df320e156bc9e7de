//! `PMIx_Notify_event`, and the server's own event handler.

use std::ffi::c_void;

use flux_pmix_core::input::Input;
use flux_pmix_core::job::Level;
use flux_pmix_core::requests::{Client, Event};
use flux_pmix_libpmix::sys::*;

use crate::pmix::guard::catch_panic;
use crate::pmix::inbox::{Upcall, post, report};
use crate::pmix::sockets;
use crate::pmix::values::view::{self, View};

/// Passes a rank's event on to other nodes. libpmix has given it to this node's ranks already, and applies
/// its exact range on each node that it reaches. A tool's event stays on the node, as no other node knows
/// the tool.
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
        let (source, infos) = unsafe { (view::client(source), View::new(infos, info_count)) };
        if let (PMIX_DEBUGGER_RELEASE, Client::Tool) = (code, source) {
            if !infos.has(RELAYED) {
                report(Input::ReleaseHeld);
            }
        } else if let Client::Rank(source) = source
            && ![PMIX_RANGE_RM, PMIX_RANGE_LOCAL, PMIX_RANGE_PROC_LOCAL].contains(&range.into())
        {
            post(match infos.pack() {
                Ok(attributes) => Upcall::Input(Input::Raised {
                    event: Event { code, source, range, attributes },
                    beyond_job: u32::from(range) != PMIX_RANGE_NAMESPACE,
                }),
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
        report(Input::Dropped(lost, None));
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
        Upcall::Input(Input::Notified(line))
    });
}

//! `PMIx_Job_control`, of which we serve signals.

use std::ffi::{CStr, c_void};

use flux_pmix_core::requests::{Refusal, Request};
use flux_pmix_libpmix::sys::*;

use super::request::{check_required, submit};
use crate::pmix::completion::Completion;
use crate::pmix::guard::catch_panic;
use crate::pmix::values::view::{self, View};

const NAMED_SIGNALS: [(&CStr, i32); 4] = [
    (PMIX_JOB_CTRL_KILL, libc::SIGKILL),
    (PMIX_JOB_CTRL_TERMINATE, libc::SIGTERM),
    (PMIX_JOB_CTRL_PAUSE, libc::SIGSTOP),
    (PMIX_JOB_CTRL_RESUME, libc::SIGCONT),
];

/// libpmix serves `PMIX_REGISTER_CLEANUP` by itself, but only if the host has this upcall.
pub unsafe extern "C" fn job_control(
    asker: *const pmix_proc_t,
    targets: *const pmix_proc_t,
    target_count: usize,
    directives: *const pmix_info_t,
    directive_count: usize,
    callback: pmix_info_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call.
        let (asker, targets, directives) = unsafe {
            let directives = View::new(directives, directive_count);
            (view::client(asker), view::slice(targets, target_count), directives)
        };
        let Some(signal) = signal_in(directives) else {
            return PMIX_ERR_NOT_SUPPORTED;
        };
        // SAFETY: the callback is this upcall's, and we return success.
        submit(asker, unsafe { Completion::infos(callback, data, |_, _| ()) }, || {
            let named = NAMED_SIGNALS.map(|(key, _)| key);
            let met = [&named[..], &[PMIX_JOB_CTRL_SIGNAL, PMIX_JOB_CTRL_ID]].concat();
            check_required("PMIx_Job_control", directives, &met)?;
            let signal =
                i32::try_from(signal).ok().filter(|signal| (0..=libc::SIGRTMAX()).contains(signal));
            let signal = signal.ok_or(Refusal::BadParameter)?;
            Ok(Request::Signal { targets: view::members(targets)?, signal })
        })
    })
}

/// A directive without a value counts as true.
fn signal_in(directives: View) -> Option<i64> {
    let is_given = |key| directives.has(key) && directives.flag(key) != Some(false);
    let named = NAMED_SIGNALS.into_iter().find(|&(key, _)| is_given(key));
    directives.number(PMIX_JOB_CTRL_SIGNAL).or(named.map(|(_, signal)| signal.into()))
}

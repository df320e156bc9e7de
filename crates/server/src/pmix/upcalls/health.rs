//! `PMIx_Init`, `PMIx_Finalize` and `PMIx_Abort`.

use std::ffi::{c_char, c_int, c_void};

use flux_pmix_core::input::Input;
use flux_pmix_core::requests::{Client, Request};
use flux_pmix_libpmix::sys::*;

use super::request::submit;
use crate::pmix::completion::Completion;
use crate::pmix::guard::catch_panic;
use crate::pmix::inbox::report;
use crate::pmix::sockets::{self, Reported};
use crate::pmix::values::view;

pub unsafe extern "C" fn connected(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    _: *mut pmix_info_t,
    _: usize,
    _: pmix_op_cbfunc_t,
    _: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: libpmix passes a valid process.
        if let Client::Rank(proc) = unsafe { view::client(proc) } {
            sockets::check(Reported::Connect(proc));
            report(Input::Connected(proc));
        }
        PMIX_OPERATION_SUCCEEDED
    })
}

pub unsafe extern "C" fn finalized(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    _: pmix_op_cbfunc_t,
    _: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: libpmix passes a valid process.
        if let Client::Rank(proc) = unsafe { view::client(proc) } {
            sockets::check(Reported::Finalize(proc));
            report(Input::Finalized(proc));
        }
        PMIX_OPERATION_SUCCEEDED
    })
}

/// Whichever ranks the caller names, the whole job ends, which PMIx allows.
pub unsafe extern "C" fn abort(
    proc: *const pmix_proc_t,
    _: *mut c_void,
    code: c_int,
    message: *const c_char,
    _: *mut pmix_proc_t,
    _: usize,
    callback: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call, and we return success.
        let (source, message, done) = unsafe {
            (view::client(proc), view::string(message), Completion::status(callback, data))
        };
        submit(source, done, || Ok(Request::Abort { code, message: message.unwrap_or_default() }))
    })
}

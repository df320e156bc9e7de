//! `PMIx_Job_control`.

use std::ffi::c_void;

use flux_pmix_libpmix::sys::*;

use crate::pmix::guard::catch_panic;

/// libpmix serves `PMIX_REGISTER_CLEANUP` by itself, but only if the host has this upcall.
pub unsafe extern "C" fn job_control(
    _: *const pmix_proc_t,
    _: *const pmix_proc_t,
    _: usize,
    _: *const pmix_info_t,
    _: usize,
    _: pmix_info_cbfunc_t,
    _: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || PMIX_ERR_NOT_SUPPORTED)
}

//! `PMIx_Get` of what libpmix does not have.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use flux_pmix_core::job::Namespace;
use flux_pmix_core::requests::{Client, Request};
use flux_pmix_libpmix::sys::*;

use super::request::{check_required, submit};
use crate::pmix::completion::Completion;
use crate::pmix::guard::catch_panic;
use crate::pmix::values::view::{self, View};

/// The directives that a get may require. We carry out the first two. libpmix carries out the others, and
/// passes them on nonetheless.
const GET_DIRECTIVES: [&CStr; 13] = [
    PMIX_TIMEOUT,
    PMIX_REQUIRED_KEY,
    PMIX_OPTIONAL,
    PMIX_IMMEDIATE,
    PMIX_DATA_SCOPE,
    PMIX_GET_REFRESH_CACHE,
    PMIX_GET_STATIC_VALUES,
    PMIX_GET_POINTER_VALUES,
    PMIX_JOB_INFO,
    PMIX_APP_INFO,
    PMIX_NODE_INFO,
    PMIX_HOSTNAME,
    PMIX_NODEID,
];

/// The job that each unanswered get is about, by its callback data; see `Quirk::RepeatsDirectModex`.
static FETCHING: Mutex<BTreeMap<usize, Namespace>> = Mutex::new(BTreeMap::new());

fn fetching() -> MutexGuard<'static, BTreeMap<usize, Namespace>> {
    FETCHING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn has_gets_from(job: Namespace) -> bool {
    fetching().values().any(|target| *target == job)
}

/// libpmix has dropped its gets from a job along with the job, so they must not be answered.
/// Returns whether there were any.
pub fn forget_gets_from(job: Namespace) -> bool {
    fetching().extract_if(.., |_, target| *target == job).count() > 0
}

pub unsafe extern "C" fn direct_modex(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    info_count: usize,
    callback: pmix_modex_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call.
        let (target, infos) = unsafe { (view::client(proc), View::new(infos, info_count)) };
        // Refusing through the callback would make libpmix record a namespace that never registers.
        let Client::Rank(target) = target else { return PMIX_ERR_NOT_FOUND };
        let tracker = data.addr();
        if fetching().insert(tracker, target.job).is_some() {
            return SUCCESS;
        }
        // SAFETY: the callback is this upcall's, and we return success.
        let done = unsafe { Completion::modex(callback, data) }.wrapped(move |answer, done| {
            let is_still_owed = fetching().remove(&tracker).is_some();
            if is_still_owed { done.answer(answer) } else { done.withhold() }
        });
        submit(Client::Server, done, || {
            check_required("PMIx_Get", infos, &GET_DIRECTIVES)?;
            let timeout = infos.timeout();
            Ok(match target.rank {
                RANK_WILDCARD => Request::JobInfo { job: target.job, timeout },
                _ => Request::Fetch { target, key: infos.string(PMIX_REQUIRED_KEY), timeout },
            })
        })
    })
}

//! Queries, from ranks and from tools, and the admission of tools.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicU32, Ordering};

use super::directives::check_required;
use super::resolve::Resolve;
use super::submit;
use crate::job::{Namespace, Refusal, Reply, Request, Table};
use crate::pmix::completion::Completion;
use crate::pmix::infos::Infos;
use crate::pmix::sys::*;
use crate::pmix::view::{self, View};
use flux_pmix_libpmix::fixed;

const KEYS: [&CStr; 5] = [
    PMIX_QUERY_NAMESPACES,
    PMIX_QUERY_PROC_TABLE,
    PMIX_QUERY_LOCAL_PROC_TABLE,
    PMIX_QUERY_NUM_PSETS,
    PMIX_QUERY_PSET_NAMES,
];

const QUALIFIERS: [&CStr; 2] = [PMIX_NSPACE, PMIX_QUERY_REFRESH_CACHE];

/// Answers the keys that it knows, with one process table at most. Unless connections are
/// `GUARDED`, it tells only where ranks are.
pub unsafe extern "C" fn query<const GUARDED: bool>(
    _: *mut pmix_proc_t,
    queries: *mut pmix_query_t,
    count: usize,
    callback: pmix_info_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    let (mut asked, mut table, mut directives) = (Vec::new(), None, Ok(()));
    // SAFETY: these are libpmix's arguments, valid for this call.
    for query in unsafe { view::slice(queries, count) } {
        // SAFETY: as above.
        let (keys, qualifiers) =
            unsafe { (view::strings(query.keys), View::new(query.qualifiers, query.nqual)) };
        if let Some(resolve) = Resolve::asked_by(&keys, qualifiers) {
            let describe = |reply, results: &mut Infos| resolve.describe(reply, results);
            // SAFETY: the callback is this upcall's, and we return success.
            let done = unsafe { Completion::infos(callback, data, describe) };
            return submit(done, || Resolve::request(qualifiers));
        }
        directives = directives.and(check_required("PMIx_Query_info", qualifiers, &QUALIFIERS));
        for key in KEYS
            .into_iter()
            .filter(|known| keys.iter().any(|key| known.to_bytes() == key.as_bytes()))
        {
            let this_node_only = key == PMIX_QUERY_LOCAL_PROC_TABLE;
            if this_node_only || key == PMIX_QUERY_PROC_TABLE {
                let job = qualifiers.string(PMIX_NSPACE).map(|name| name.parse()).transpose();
                if table.is_some() {
                    continue;
                }
                table = Some(
                    job.map(|job| Table { job, this_node_only }).map_err(|_| Refusal::NotFound),
                );
            }
            asked.push(key);
        }
    }
    let request = if asked.is_empty() || !GUARDED {
        Err(Refusal::NotSupported)
    } else {
        directives.and(table.transpose())
    };
    let describe = move |reply, results: &mut Infos| {
        let Reply::Survey { jobs, processes } = reply else { return };
        for key in asked {
            if key == PMIX_QUERY_NAMESPACES {
                results.string(
                    key,
                    jobs.iter().map(Namespace::to_string).collect::<Vec<_>>().join(","),
                );
            } else if key == PMIX_QUERY_NUM_PSETS {
                // As under mpirun, there are only the sets that MPI itself defines.
                results.size(key, 0);
            } else if key == PMIX_QUERY_PSET_NAMES {
                results.string(key, "");
            } else {
                results.process_table(key, &processes);
            }
        }
    };
    // SAFETY: the callback is this upcall's, and we return success.
    submit(unsafe { Completion::infos(callback, data, describe) }, || request.map(Request::Survey))
}

/// The hook on the sockets has checked that the tool is the owner's.
pub unsafe extern "C" fn tool_connected(
    infos: *mut pmix_info_t,
    count: usize,
    callback: pmix_tool_connection_cbfunc_t,
    data: *mut c_void,
) {
    static TOOLS: AtomicU32 = AtomicU32::new(0);
    // SAFETY: these are libpmix's arguments, valid for this call.
    let infos = unsafe { View::new(infos, count) };
    let made_up =
        || format!("flux-tool-{}-{}", std::process::id(), TOOLS.fetch_add(1, Ordering::Relaxed));
    let name = infos.string(PMIX_NSPACE).unwrap_or_else(made_up);
    let mut tool = pmix_proc_t {
        nspace: fixed(name.as_bytes()),
        rank: infos.number(PMIX_RANK).unwrap_or(0) as u32,
    };
    if let Some(callback) = callback {
        // SAFETY: the callback is this upcall's. It copies the name, and changes thread itself.
        unsafe { callback(SUCCESS, &mut tool, data) };
    }
}

//! `PMIx_Publish`, `PMIx_Lookup` and `PMIx_Unpublish`.

use std::ffi::{CStr, c_char, c_void};

use flux_pmix_core::job::Level;
use flux_pmix_core::requests::{
    Answer, Lookup, NameRequest, Persistence, Published, Refusal, Reply, Request, Scope,
};
use flux_pmix_libpmix::sys::*;

use super::request::{check_required, is_among, submit};
use crate::pmix::completion::{Completion, status_of};
use crate::pmix::guard::catch_panic;
use crate::pmix::inbox::log;
use crate::pmix::library::Library;
use crate::pmix::values::infos::to_pmix_proc;
use crate::pmix::values::view::{self, Unpacked, View};

const DIRECTIVES: [&CStr; 6] =
    [PMIX_RANGE, PMIX_PERSISTENCE, PMIX_USERID, PMIX_GRPID, PMIX_TIMEOUT, PMIX_WAIT];

fn scope(infos: View) -> Result<Scope, Refusal> {
    match infos.number(PMIX_RANGE).map_or(PMIX_RANGE_UNDEF, |range| range as u32) {
        PMIX_RANGE_UNDEF | PMIX_RANGE_SESSION | PMIX_RANGE_GLOBAL => Ok(Scope::User),
        PMIX_RANGE_NAMESPACE => Ok(Scope::Job),
        PMIX_RANGE_LOCAL => Ok(Scope::Node),
        PMIX_RANGE_PROC_LOCAL => Ok(Scope::Process),
        _ => Err(Refusal::NotSupported),
    }
}

pub unsafe extern "C" fn publish(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    info_count: usize,
    callback: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call, and we return success.
        let (publisher, infos, done) = unsafe {
            (view::client(proc), View::new(infos, info_count), Completion::status(callback, data))
        };
        submit(publisher, done, || {
            let (publisher, scope) = (publisher.rank()?, scope(infos)?);
            let persistence =
                match infos.number(PMIX_PERSISTENCE).map(|persistence| persistence as u32) {
                    Some(PMIX_PERSIST_FIRST_READ) => Persistence::FirstRead,
                    Some(PMIX_PERSIST_PROC) => Persistence::Process,
                    _ => Persistence::Job,
                };
            // The names are mixed with the directives, whose keys PMIx reserves.
            for (_, directive) in infos.each().filter(|(key, _)| key.starts_with("pmix.")) {
                check_required("PMIx_Publish", directive, &DIRECTIVES)?;
            }
            let names =
                infos.each().filter(|(key, _)| !key.is_empty() && !is_among(key, &DIRECTIVES));
            let names = names.map(|(key, name)| {
                let packed = name.pack().map_err(|_| Refusal::BadParameter)?;
                Ok(Published { key, packed, text: name.text(), publisher, scope, persistence })
            });
            let names: Vec<_> = names.collect::<Result<_, _>>()?;
            if names.is_empty() {
                Err(Refusal::BadParameter)
            } else {
                Ok(Request::Names(NameRequest::Publish(names)))
            }
        })
    })
}

pub unsafe extern "C" fn lookup(
    proc: *const pmix_proc_t,
    keys: *mut *mut c_char,
    infos: *const pmix_info_t,
    info_count: usize,
    callback: pmix_lookup_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call.
        let (asker, mut keys, infos) =
            unsafe { (view::client(proc), view::strings(keys), View::new(infos, info_count)) };
        let done = Completion::shifted(callback, data, |callback, data, answer| {
            let (status, values) = match unpack(&answer) {
                Ok(values) => (status_of(&answer), values),
                Err(error) => {
                    log(Level::Error, format!("cannot read a published name: {error:#}"));
                    (PMIX_ERR_UNPACK_FAILURE, Vec::new())
                }
            };
            let rows = values.iter().flat_map(|(proc_, value)| {
                value.items().iter().map(|&pmix_info_t { key, value, .. }| pmix_pdata_t {
                    proc_: *proc_,
                    key,
                    value,
                })
            });
            let mut rows: Vec<_> = rows.collect();
            // SAFETY: the callback is this upcall's, which returns success. It copies the rows.
            unsafe { callback(status, rows.as_mut_ptr(), rows.len(), data) }
        });
        submit(asker, done, || {
            check_required("PMIx_Lookup", infos, &DIRECTIVES)?;
            keys.sort();
            keys.dedup();
            // As a number, `PMIX_WAIT` says how many keys to wait for, with 0 for all. Open MPI passes
            // true.
            let wait_for = match (infos.flag(PMIX_WAIT), infos.number(PMIX_WAIT)) {
                (Some(false), _) | (None, None) => 0,
                (None, Some(count @ 1..)) => keys.len().min(count as usize),
                _ => keys.len(),
            };
            let (asker, scope, timeout) = (asker.rank()?, scope(infos)?, infos.timeout());
            let lookup = Lookup { asker, keys, scope, wait_for, timeout };
            Ok(Request::Names(NameRequest::Lookup(lookup)))
        })
    })
}

fn unpack(answer: &Answer) -> anyhow::Result<Vec<(pmix_proc_t, Unpacked)>> {
    let (Ok(Reply::Found(names)), Some(library)) = (answer, Library::loaded()) else {
        return Ok(Vec::new());
    };
    names
        .iter()
        .map(|name| Ok((to_pmix_proc(name.publisher), Unpacked::new(library, &name.packed)?)))
        .collect()
}

pub unsafe extern "C" fn unpublish(
    proc: *const pmix_proc_t,
    keys: *mut *mut c_char,
    infos: *const pmix_info_t,
    info_count: usize,
    callback: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call, and we return success.
        let (publisher, keys, infos, done) = unsafe {
            let done = Completion::status(callback, data);
            (view::client(proc), view::strings(keys), View::new(infos, info_count), done)
        };
        submit(publisher, done, || {
            check_required("PMIx_Unpublish", infos, &DIRECTIVES)?;
            Ok(Request::Names(NameRequest::Unpublish { publisher: publisher.rank()?, keys }))
        })
    })
}

//! `PMIx_Log`, which the node serves by itself.

use std::ffi::c_void;

use flux_pmix_core::job::{Level, Stream};
use flux_pmix_core::requests::{Client, Refusal, Reply};
use flux_pmix_libpmix::sys::*;

use super::request::check_required;
use crate::pmix::completion::Completion;
use crate::pmix::guard::catch_panic;
use crate::pmix::inbox::{Upcall, post};
use crate::pmix::values::view::{self, View};

pub unsafe extern "C" fn log(
    proc: *const pmix_proc_t,
    entries: *const pmix_info_t,
    entry_count: usize,
    directives: *const pmix_info_t,
    directive_count: usize,
    callback: pmix_op_cbfunc_t,
    data: *mut c_void,
) {
    catch_panic((), || {
        // SAFETY: these are libpmix's arguments, valid for this call, which owes one callback.
        let (source, entries, done) = unsafe {
            (
                view::client(proc),
                View::new(entries, entry_count),
                Completion::status(callback, data),
            )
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
                Client::Rank(source) => Upcall::Output { source, stream, text },
                _ => Upcall::Log(Level::Warning, text),
            });
            answer = Ok(Reply::Done);
        }
        // The answer is queued for libpmix's thread and not given at once, as libpmix holds a lock during
        // this upcall.
        done.answer(answer);
    })
}

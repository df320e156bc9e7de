//! The answer that libpmix is owed for an upcall: given exactly once, and on a thread that is safe.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use flux_pmix_core::requests::{Answer, Refusal, Reply};
use flux_pmix_libpmix::sys::*;

use super::guard::catch_panic;
use super::library::Library;
use super::values::infos::Infos;

/// False once the server starts freeing what saved callbacks point to.
static CALLBACKS_VALID: AtomicBool = AtomicBool::new(true);

/// The callback of one upcall. Dropping it answers with an error, so no rank is left waiting by an
/// oversight.
#[must_use]
pub struct Completion(Option<Box<dyn FnOnce(Answer) + Send>>);

impl Completion {
    pub fn answer(mut self, answer: Answer) {
        self.give(answer);
    }

    /// Never calls back. This is for an upcall that libpmix has answered, or has dropped, by itself.
    pub(super) fn withhold(mut self) {
        self.0 = None;
    }

    fn give(&mut self, answer: Answer) {
        if let Some(give) = self.0.take()
            && CALLBACKS_VALID.load(Ordering::Acquire)
        {
            give(answer);
        }
    }

    /// # Safety
    /// `callback` and `data` come from one upcall, which returns success. They are used only here.
    pub(super) unsafe fn status(callback: pmix_op_cbfunc_t, data: *mut c_void) -> Self {
        Self::shifted(callback, data, |callback, data, answer| {
            // SAFETY: the caller's promise.
            unsafe { callback(status_of(&answer), data) }
        })
    }

    /// # Safety
    /// As for [`Self::status`].
    pub(super) unsafe fn modex(callback: pmix_modex_cbfunc_t, data: *mut c_void) -> Self {
        let data = Opaque(data);
        // libpmix's modex callbacks move to its thread by themselves. Calling them directly saves each
        // fence one switch of threads.
        Self(Some(Box::new(move |answer| {
            let Some(callback) = callback else { return };
            let status = status_of(&answer);
            let bytes = if let Ok(Reply::Data(data)) = answer { data } else { Bytes::new() };
            let start = if bytes.is_empty() { ptr::null() } else { bytes.as_ptr().cast() };
            let (length, (release, loan)) = (bytes.len(), lend(bytes));
            // SAFETY: the caller's promise. The bytes live until libpmix releases the loan.
            unsafe { callback(status, start, length, data.pointer(), release, loan) }
        })))
    }

    /// # Safety
    /// As for [`Self::status`].
    pub(super) unsafe fn infos(
        callback: pmix_info_cbfunc_t,
        data: *mut c_void,
        describe: impl FnOnce(Reply, &mut Infos) + Send + 'static,
    ) -> Self {
        Self::shifted(callback, data, |callback, data, answer| {
            let (status, mut results) = (status_of(&answer), Infos::default());
            if let Ok(reply) = answer {
                describe(reply, &mut results);
            }
            let (start, count, (release, loan)) =
                (results.as_mut_ptr(), results.len(), lend(results));
            // SAFETY: the caller's promise. The results live until libpmix releases the loan.
            unsafe { callback(status, start, count, data, release, loan) }
        })
    }

    /// A completion that gives its answer to `handle`, along with the original completion to answer or
    /// withhold.
    pub(super) fn wrapped(mut self, handle: impl FnOnce(Answer, Self) + Send + 'static) -> Self {
        // A whole `Completion` in the closure would answer as it is dropped, even if withheld.
        let give = self.0.take();
        Self(Some(Box::new(move |answer| handle(answer, Self(give)))))
    }

    /// Answers on libpmix's thread; see `Quirk::CallbacksNeedItsThread`.
    pub(super) fn shifted<C: Send + 'static>(
        callback: Option<C>,
        data: *mut c_void,
        call: impl FnOnce(C, *mut c_void, Answer) + Send + 'static,
    ) -> Self {
        let data = Opaque(data);
        Self(Some(Box::new(move |answer| {
            if let Some(callback) = callback {
                on_progress_thread(move || call(callback, data.pointer(), answer));
            }
        })))
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.give(Err(Refusal::Unreachable));
    }
}

struct Opaque(*mut c_void);

// SAFETY: we never look behind the pointer, and libpmix expects it back from any thread.
unsafe impl Send for Opaque {}

impl Opaque {
    fn pointer(self) -> *mut c_void {
        self.0
    }
}

pub fn status_of(answer: &Answer) -> pmix_status_t {
    match answer {
        Ok(_) => SUCCESS,
        Err(Refusal::BadParameter) => PMIX_ERR_BAD_PARAM,
        Err(Refusal::CannotStart) => PMIX_ERR_JOB_FAILED_TO_LAUNCH,
        Err(Refusal::Exists) => PMIX_ERR_EXISTS,
        Err(Refusal::NotFound) => PMIX_ERR_NOT_FOUND,
        Err(Refusal::NotSupported) => PMIX_ERR_NOT_SUPPORTED,
        Err(Refusal::Timeout) => PMIX_ERR_TIMEOUT,
        Err(Refusal::Unreachable) => PMIX_ERR_UNREACH,
    }
}

/// Lends `value` to libpmix. Returns a release function and its argument, which libpmix calls to free the
/// value.
fn lend<T: Send>(value: T) -> (pmix_release_cbfunc_t, *mut c_void) {
    unsafe extern "C" fn release<T>(loan: *mut c_void) {
        catch_panic((), || {
            // SAFETY: `lend` made this pointer from a box of T, and libpmix releases it once.
            drop(unsafe { Box::from_raw(loan.cast::<T>()) });
        })
    }
    (Some(release::<T>), Box::into_raw(Box::new(value)).cast())
}

/// Runs `work` on libpmix's thread, after all that has been asked of the library so far.
pub fn on_progress_thread<F: FnOnce() + Send + 'static>(work: F) {
    unsafe extern "C" fn run<F: FnOnce()>(_: pmix_status_t, work: *mut c_void) {
        catch_panic((), || {
            // SAFETY: the pointer was made below from a box of F, and is called back once.
            let work = unsafe { Box::from_raw(work.cast::<F>()) };
            if CALLBACKS_VALID.load(Ordering::Acquire) {
                work();
            }
        })
    }
    let Some(library) = Library::loaded() else { return };
    let work = Box::into_raw(Box::new(work)).cast();
    // SAFETY: deregistering no resources does nothing but call back from the progress thread.
    unsafe {
        (library.api.PMIx_server_deregister_resources)(ptr::null_mut(), 0, Some(run::<F>), work)
    };
}

/// Lets the answers given so far through, and no later one.
pub fn end_callbacks() {
    on_progress_thread(|| CALLBACKS_VALID.store(false, Ordering::Release));
}

/// A callback that does nothing. Passing one keeps a call to libpmix from blocking.
pub extern "C" fn ignore(_: pmix_status_t, _: *mut c_void) {}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_wrapped_answer_is_given_when_dropped_but_not_when_withheld() {
        let (sender, answers) = mpsc::channel();
        let wrapped = || {
            let sender = sender.clone();
            Completion(Some(Box::new(move |answer| sender.send(answer).unwrap())))
                .wrapped(|answer, done| done.answer(answer))
        };
        wrapped().withhold();
        assert_eq!(answers.try_iter().count(), 0);
        drop(wrapped());
        assert_eq!(Vec::from_iter(answers.try_iter()), [Err(Refusal::Unreachable)]);
    }
}

//! The Flux instance that a command runs in, through the libflux-core of the `flux` on PATH.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::time::Duration;
use std::{io, ptr};

use anyhow::{Context, Result, ensure};
use flux_pmix::job::JobId;
use flux_pmix_libpmix::{Handle, functions, locate};
use serde_json::Value;

type Flux = *mut c_void;
type Future = *mut c_void;

functions!(Api {
    fn flux_open(*const c_char, c_int) -> Flux;
    fn flux_get_rank(Flux, *mut u32) -> c_int;
    fn flux_rpc(Flux, *const c_char, *const c_char, u32, c_int) -> Future;
    fn flux_rpc_get(Future, *mut *const c_char) -> c_int;
    fn flux_future_error_string(Future) -> *const c_char;
    fn flux_future_wait_for(Future, f64) -> c_int;
    fn flux_future_destroy(Future);
    fn flux_job_id_parse(*const c_char, *mut JobId) -> c_int;
    fn flux_job_submit(Flux, *const c_char, c_int, c_int) -> Future;
    fn flux_job_id_encode(JobId, *const c_char, *mut c_char, usize) -> c_int;
});

const ANY_BROKER: u32 = u32::MAX;
const DEFAULT_URGENCY: c_int = 16;

pub struct Instance {
    api: Api,
    flux: Flux,
    _library: Handle,
}

impl Instance {
    pub fn open() -> Result<Self> {
        let variables = locate::own_variables();
        let command = locate::executable("flux", Path::new("."), &variables)
            .context("there is no flux on PATH")?;
        let path = locate::linked_by(&command, "libflux-core.so", &variables)
            .unwrap_or("libflux-core.so.2".into());
        // SAFETY: this runs the initializers of Flux's own library. Its connectors need its symbols.
        let library = unsafe { Handle::open(Some(&path), libc::RTLD_NOW | libc::RTLD_GLOBAL) }?;
        let api = Api::find(&library)?;
        // SAFETY: a null URI stands for FLUX_URI.
        let flux = ptr::NonNull::new(unsafe { (api.flux_open)(ptr::null(), 0) });
        let flux = flux
            .ok_or_else(io::Error::last_os_error)
            .context("cannot connect to Flux (see FLUX_URI)")?;
        Ok(Self { api, flux: flux.as_ptr(), _library: library })
    }

    pub fn own_broker(&self) -> Result<u32> {
        let mut rank = 0;
        // SAFETY: the handle is open, and the call only writes the rank.
        match unsafe { (self.api.flux_get_rank)(self.flux, &mut rank) } {
            0 => Ok(rank),
            _ => Err(io::Error::last_os_error()).context("flux_get_rank"),
        }
    }

    pub fn call_any(&self, topic: &str, request: &Value) -> Result<Value> {
        self.call(topic, ANY_BROKER, request)
    }

    pub fn call(&self, topic: &str, broker: u32, request: &Value) -> Result<Value> {
        self.send(topic, broker, request)?.answer().context(topic.to_owned())
    }

    pub fn send(&self, topic: &str, broker: u32, request: &Value) -> Result<Pending<'_>> {
        let (name, request) = (CString::new(topic)?, CString::new(request.to_string())?);
        // SAFETY: the handle is open, and the C strings are copied.
        self.pending(unsafe {
            (self.api.flux_rpc)(self.flux, name.as_ptr(), request.as_ptr(), broker, 0)
        })
    }

    fn pending(&self, future: Future) -> Result<Pending<'_>> {
        match future.is_null() {
            true => Err(io::Error::last_os_error().into()),
            false => Ok(Pending { api: &self.api, future }),
        }
    }

    pub fn submit(&self, jobspec: &Value) -> Result<JobId> {
        let jobspec = CString::new(jobspec.to_string())?;
        // SAFETY: the handle is open, and the jobspec is copied.
        let future =
            unsafe { (self.api.flux_job_submit)(self.flux, jobspec.as_ptr(), DEFAULT_URGENCY, 0) };
        let answer = self.pending(future)?.answer().context("Flux refused the job")?;
        answer["id"].as_u64().context("Flux gave the job no id")
    }

    /// From any of the forms that Flux has.
    pub fn job_id(&self, text: &str) -> Result<JobId> {
        let (name, mut id) = (CString::new(text)?, 0);
        // SAFETY: the call reads the C string and writes the id.
        let status = unsafe { (self.api.flux_job_id_parse)(name.as_ptr(), &mut id) };
        ensure!(status == 0, "{text:?} is not a job id");
        Ok(id)
    }

    /// A job id as Flux shows it, in ASCII.
    pub fn job_name(&self, job: JobId) -> String {
        let mut buffer = [0u8; 32];
        // SAFETY: Flux writes a C string of at most the given size.
        unsafe {
            (self.api.flux_job_id_encode)(
                job,
                c"f58plain".as_ptr(),
                buffer.as_mut_ptr().cast(),
                buffer.len(),
            )
        };
        CStr::from_bytes_until_nul(&buffer).unwrap_or_default().to_string_lossy().into_owned()
    }
}

/// A request that has been sent.
pub struct Pending<'a> {
    api: &'a Api,
    future: Future,
}

impl Pending<'_> {
    pub fn is_answered_within(&self, limit: Duration) -> bool {
        // SAFETY: the future is ours.
        unsafe { (self.api.flux_future_wait_for)(self.future, limit.as_secs_f64()) == 0 }
    }

    pub fn answer(self) -> Result<Value> {
        let mut text = ptr::null();
        // SAFETY: the future is ours, and lends C strings or null until it is destroyed.
        unsafe {
            if (self.api.flux_rpc_get)(self.future, &mut text) < 0 {
                let error = anyhow::Error::from(io::Error::last_os_error());
                let detail = (self.api.flux_future_error_string)(self.future);
                Err(if detail.is_null() {
                    error
                } else {
                    error.context(CStr::from_ptr(detail).to_string_lossy().into_owned())
                })
            } else if text.is_null() {
                Ok(Value::Null)
            } else {
                Ok(serde_json::from_slice(CStr::from_ptr(text).to_bytes())?)
            }
        }
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        // SAFETY: the future is ours, and is not used again.
        unsafe { (self.api.flux_future_destroy)(self.future) }
    }
}

//! A PMIx client that puts and gets strings.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use anyhow::{Context, Result, ensure};

use crate::sys::*;
use crate::{Loaded, fixed, functions};

functions!(Api {
    fn PMIx_Init(*mut pmix_proc_t, *mut pmix_info_t, usize) -> pmix_status_t;
    fn PMIx_Finalize(*const pmix_info_t, usize) -> pmix_status_t;
    fn PMIx_Abort(c_int, *const c_char, *mut pmix_proc_t, usize) -> pmix_status_t;
    fn PMIx_Put(pmix_scope_t, *const c_char, *mut pmix_value_t) -> pmix_status_t;
    fn PMIx_Commit() -> pmix_status_t;
    fn PMIx_Fence(*const pmix_proc_t, usize, *const pmix_info_t, usize) -> pmix_status_t;
    fn PMIx_Get(
        *const pmix_proc_t, *const c_char, *const pmix_info_t, usize, *mut *mut pmix_value_t
    ) -> pmix_status_t;
    fn PMIx_Value_destruct(*mut pmix_value_t);
});

pub struct Client {
    library: Loaded,
    api: Api,
    me: pmix_proc_t,
}

/// Whether a launcher has told this process of its server. libpmix would otherwise start alone.
pub fn has_server() -> bool {
    ["PMIX_NAMESPACE", "PMIX_RANK"].iter().all(|name| std::env::var_os(name).is_some())
}

fn flag(key: &CStr) -> pmix_info_t {
    let value =
        pmix_value_t { type_: PMIX_BOOL as u16, data: pmix_value__bindgen_ty_1 { flag: true } };
    pmix_info_t { key: fixed(key.to_bytes()), flags: 0, value }
}

fn checked_key(key: &str) -> Result<pmix_key_t> {
    ensure!(key.len() < size_of::<pmix_key_t>(), "the key {key:?} is too long for PMIx");
    Ok(fixed(key.as_bytes()))
}

impl Client {
    /// # Safety
    /// No other thread may be using the environment.
    pub unsafe fn connect(library: Loaded) -> Result<Self> {
        let (api, mut me) = (Api::find(&library.handle)?, pmix_proc_t::default());
        // SAFETY: the caller's promise. libpmix only fills in the process.
        let status =
            unsafe { library.start_with([], || (api.PMIx_Init)(&mut me, ptr::null_mut(), 0)) }?;
        library.check("PMIx_Init", status)?;
        Ok(Self { library, api, me })
    }

    pub fn rank(&self) -> u32 {
        self.me.rank
    }

    pub fn size(&self) -> Result<u32> {
        Ok(self.get(None, PMIX_JOB_SIZE.to_str()?)?.parse()?)
    }

    /// The launcher's id for the job, or else its namespace.
    pub fn job_name(&self) -> Result<String> {
        // SAFETY: libpmix has put a C string in the array.
        let namespace = unsafe { CStr::from_ptr(self.me.nspace.as_ptr()) }.to_string_lossy();
        Ok(self.get(None, PMIX_JOBID.to_str()?).unwrap_or(namespace.into_owned()))
    }

    pub fn put(&self, key: &str, text: &str) -> Result<()> {
        let (key, text) = (checked_key(key)?, CString::new(text)?);
        let data = pmix_value__bindgen_ty_1 { string: text.as_ptr().cast_mut() };
        let mut value = pmix_value_t { type_: PMIX_STRING as u16, data };
        // SAFETY: libpmix copies the key and the value.
        self.library.check("PMIx_Put", unsafe {
            (self.api.PMIx_Put)(PMIX_GLOBAL as u8, key.as_ptr(), &mut value)
        })
    }

    /// Waits for all ranks, after which each can get what the others have put.
    pub fn exchange(&self) -> Result<()> {
        // SAFETY: the client is connected.
        self.library.check("PMIx_Commit", unsafe { (self.api.PMIx_Commit)() })?;
        // SAFETY: an empty list of processes means the whole job, and the one attribute is only read.
        self.library.check("PMIx_Fence", unsafe {
            (self.api.PMIx_Fence)(ptr::null(), 0, &flag(PMIX_COLLECT_DATA), 1)
        })
    }

    /// Reads a string or a number that belongs to `rank`, or for `None` to the job. It never waits for a
    /// key to appear.
    pub fn get(&self, rank: Option<u32>, key: &str) -> Result<String> {
        let owner = pmix_proc_t { rank: rank.unwrap_or(RANK_WILDCARD), ..self.me };
        let at_once = flag(if rank.is_some() { PMIX_IMMEDIATE } else { PMIX_OPTIONAL });
        let (padded, mut value) = (checked_key(key)?, ptr::null_mut());
        // SAFETY: the arguments are only read. On success the value is from malloc and ours, and
        // its tag tells the valid field.
        unsafe {
            let status = (self.api.PMIx_Get)(&owner, padded.as_ptr(), &at_once, 1, &mut value);
            self.library.check(&format!("PMIx_Get {key}"), status)?;
            let pmix_value_t { type_, data } = *value.as_ref().context("PMIx_Get gave no value")?;
            let text = match u32::from(type_) {
                PMIX_STRING if !data.string.is_null() => {
                    Some(CStr::from_ptr(data.string).to_string_lossy().into_owned())
                }
                PMIX_UINT16 => Some(data.uint16.to_string()),
                PMIX_UINT32 | PMIX_PROC_RANK => Some(data.uint32.to_string()),
                _ => None,
            };
            (self.api.PMIx_Value_destruct)(value);
            libc::free(value.cast());
            text.with_context(|| format!("the value of {key} is neither text nor a count"))
        }
    }

    pub fn abort(&self, message: &str) -> Result<()> {
        let message = CString::new(message)?;
        // SAFETY: an empty list of processes means the whole job, and the message is only read.
        self.library.check("PMIx_Abort", unsafe {
            (self.api.PMIx_Abort)(1, message.as_ptr(), ptr::null_mut(), 0)
        })
    }

    pub fn finalize(self) -> Result<()> {
        // SAFETY: the client is connected, and is not used again.
        self.library.check("PMIx_Finalize", unsafe { (self.api.PMIx_Finalize)(ptr::null(), 0) })
    }
}

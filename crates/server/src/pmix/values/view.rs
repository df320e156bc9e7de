//! Values on their way out of libpmix, which lends them only for the length of an upcall.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use flux_pmix_core::exchange::Members;
use flux_pmix_core::job::Proc;
use flux_pmix_core::requests::{Client, Refusal};
use flux_pmix_libpmix::sys::*;

use crate::pmix::library::Library;

/// # Safety
/// `items` is null or points to `count` initialized values that outlive `'a`.
pub unsafe fn slice<'a, T>(items: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if items.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(items, count) } }
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    unsafe { c_string(text) }.map(|text| text.to_string_lossy().into_owned())
}

/// # Safety
/// `text` is null or a C string that outlives `'a`.
pub unsafe fn c_string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
/// `list` is null or a null-terminated array of C strings that outlive `'a`.
pub unsafe fn c_strings<'a>(list: *const *mut c_char) -> Vec<&'a CStr> {
    let places = (0..).take_while(|_| !list.is_null());
    // SAFETY: the caller's promise; reading stops at the terminator.
    places.map_while(|place| unsafe { c_string(*list.add(place)) }).collect()
}

/// # Safety
/// As for [`c_strings`].
pub unsafe fn strings(list: *const *mut c_char) -> Vec<String> {
    // SAFETY: the caller's promise.
    unsafe { c_strings(list) }.iter().map(|text| text.to_string_lossy().into_owned()).collect()
}

/// The text in a key or a namespace.
pub fn text_in(array: &[c_char]) -> String {
    let bytes: Vec<u8> = array.iter().map(|&c| c as u8).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn proc(proc: &pmix_proc_t) -> Result<Proc, Refusal> {
    let job = text_in(&proc.nspace).parse().map_err(|_| Refusal::NotFound)?;
    Ok(Proc { job, rank: proc.rank })
}

pub fn members(procs: &[pmix_proc_t]) -> Result<Members, Refusal> {
    let mut members = Members::default();
    for member in procs {
        let Proc { job, rank } = proc(member)?;
        members.add(job, (rank != RANK_WILDCARD).then_some(rank));
    }
    Ok(members)
}

/// # Safety
/// `caller` is null or valid.
pub unsafe fn client(caller: *const pmix_proc_t) -> Client {
    // SAFETY: the caller's promise.
    unsafe { caller.as_ref() }
        .and_then(|caller| proc(caller).ok())
        .map_or(Client::Tool, Client::Rank)
}

/// Attributes whose values are as libpmix makes them: the tag tells the valid field.
#[derive(Clone, Copy)]
pub struct View<'a>(&'a [pmix_info_t]);

impl<'a> View<'a> {
    /// # Safety
    /// As for [`slice`], and libpmix made the values.
    pub unsafe fn new(infos: *const pmix_info_t, count: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { slice(infos, count) })
    }

    /// Each attribute as a view of its own, with its key.
    pub fn each(self) -> impl Iterator<Item = (String, Self)> + 'a {
        self.0.chunks(1).map(|one| (text_in(&one[0].key), Self(one)))
    }

    /// The keys that are marked as required, unless libpmix has seen to them itself.
    pub fn required_keys(self) -> impl Iterator<Item = String> + 'a {
        let marks = PMIX_INFO_REQD | PMIX_INFO_REQD_PROCESSED;
        let required = self.0.iter().filter(move |info| info.flags & marks == PMIX_INFO_REQD);
        required.map(|info| text_in(&info.key))
    }

    fn get(self, key: &CStr) -> Option<&'a pmix_value_t> {
        let key = key.to_bytes_with_nul();
        let has_key = |info: &&pmix_info_t| key.iter().zip(&info.key).all(|(&a, &b)| a == b as u8);
        self.0.iter().find(has_key).map(|info| &info.value)
    }

    pub fn has(self, key: &CStr) -> bool {
        self.get(key).is_some()
    }

    pub fn c_string(self, key: &CStr) -> Option<&'a CStr> {
        let value = self.get(key).filter(|value| u32::from(value.type_) == PMIX_STRING)?;
        // SAFETY: the tag says that this field is a C string or null.
        unsafe { c_string(value.data.string) }
    }

    pub fn string(self, key: &CStr) -> Option<String> {
        self.c_string(key).map(|text| text.to_string_lossy().into_owned())
    }

    /// A whole number of any width, as clients differ in the types that they choose.
    pub fn number(self, key: &CStr) -> Option<i64> {
        let pmix_value_t { type_, data } = self.get(key)?;
        // SAFETY: each arm reads the field that the tag names, or one of the same type.
        unsafe {
            match u32::from(*type_) {
                PMIX_BOOL | PMIX_UINT8 | PMIX_DATA_RANGE | PMIX_PERSIST => Some(data.uint8.into()),
                PMIX_INT8 => Some(data.int8.into()),
                PMIX_INT16 => Some(data.int16.into()),
                PMIX_UINT16 => Some(data.uint16.into()),
                PMIX_INT | PMIX_INT32 | PMIX_STATUS => Some(data.int32.into()),
                PMIX_UINT | PMIX_UINT32 | PMIX_PROC_RANK => Some(data.uint32.into()),
                PMIX_INT64 | PMIX_UINT64 => Some(data.int64),
                PMIX_SIZE => data.size.try_into().ok(),
                _ => None,
            }
        }
    }

    pub fn flag(self, key: &CStr) -> Option<bool> {
        (u32::from(self.get(key)?.type_) == PMIX_BOOL).then_some(self.number(key)? != 0)
    }

    /// The value of the only attribute, if it is a string.
    pub fn text(self) -> Option<String> {
        self.string(&CString::new(text_in(&self.0.first()?.key)).ok()?)
    }

    /// The name and value of an attribute that is an environment variable.
    pub fn variable(self, key: &CStr) -> Option<(&'a CStr, &'a CStr)> {
        let value = self.get(key).filter(|value| u32::from(value.type_) == PMIX_ENVAR)?;
        // SAFETY: the tag says that this field holds two C strings or nulls.
        unsafe { Some((c_string(value.data.envar.envar)?, c_string(value.data.envar.value)?)) }
    }

    /// PMIx takes 0 for no limit.
    pub fn timeout(self) -> Option<Duration> {
        let seconds = u64::try_from(self.number(PMIX_TIMEOUT)?).ok()?;
        (seconds > 0).then(|| Duration::from_secs(seconds))
    }

    /// Bytes from which another node can make an [`Unpacked`].
    pub fn pack(self) -> Result<Bytes> {
        let library = Library::loaded().context("no libpmix is loaded")?;
        let count = i32::try_from(self.0.len())?;
        let mut packed = count.to_le_bytes().to_vec();
        if count > 0 {
            let mut buffer = pmix_data_buffer_t::default();
            // SAFETY: packing only reads the attributes. The buffer's bytes are ours to free.
            let status = unsafe {
                let source = self.0.as_ptr().cast_mut().cast();
                let pack = library.api.PMIx_Data_pack;
                let status = pack(ptr::null(), &mut buffer, source, count, PMIX_INFO as u16);
                packed.extend(slice(buffer.base_ptr.cast::<u8>(), buffer.bytes_used));
                libc::free(buffer.base_ptr.cast());
                status
            };
            library.check("PMIx_Data_pack", status)?;
        }
        Ok(packed.into())
    }
}

/// Attributes that [`View::pack`] made portable. libpmix allocated their values.
pub struct Unpacked {
    library: &'static Library,
    items: Vec<pmix_info_t>,
}

impl Unpacked {
    pub fn new(library: &'static Library, packed: &[u8]) -> Result<Self> {
        let (count, body) =
            packed.split_first_chunk().context("packed attributes are cut short")?;
        let mut count = i32::from_le_bytes(*count);
        let length = usize::try_from(count).ok().filter(|&length| length <= body.len());
        let length = length.context("packed attributes are malformed")?;
        let mut unpacked = Self { library, items: vec![pmix_info_t::default(); length] };
        if length > 0 {
            let start: *mut c_char = body.as_ptr().cast_mut().cast();
            let mut buffer = pmix_data_buffer_t {
                base_ptr: start,
                unpack_ptr: start,
                pack_ptr: start.wrapping_add(body.len()),
                bytes_allocated: body.len(),
                bytes_used: body.len(),
            };
            let (unpack, items) = (library.api.PMIx_Data_unpack, unpacked.items.as_mut_ptr());
            // SAFETY: unpacking only reads the buffer's bytes, and writes at most `count` items.
            let status = unsafe {
                unpack(ptr::null(), &mut buffer, items.cast(), &mut count, PMIX_INFO as u16)
            };
            library.check("PMIx_Data_unpack", status)?;
        }
        Ok(unpacked)
    }

    pub fn items(&self) -> &[pmix_info_t] {
        &self.items
    }
}

impl Drop for Unpacked {
    fn drop(&mut self) {
        for item in &mut self.items {
            // SAFETY: the value is empty or the library's own, and is not used again.
            unsafe { (self.library.api.PMIx_Value_destruct)(&mut item.value) };
        }
    }
}

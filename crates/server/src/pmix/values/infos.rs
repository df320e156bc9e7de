//! Values on their way into libpmix, in memory that we own. The library copies what it keeps.

use std::any::Any;
use std::ffi::{CStr, c_char};

use flux_pmix_core::job::{Proc, Rank};
use flux_pmix_libpmix::fixed;
use flux_pmix_libpmix::sys::*;

use super::view::Unpacked;

type Data = pmix_value__bindgen_ty_1;

/// An array of `pmix_info_t` and all that it points to.
#[derive(Default)]
pub struct Infos {
    items: Vec<pmix_info_t>,
    /// The buffers that `items` point into. Their contents stay in place when this vector grows or moves.
    pointees: Vec<Box<dyn Any>>,
}

// SAFETY: the pointers lead only into `pointees`, which are plain data that nothing else shares.
unsafe impl Send for Infos {}

impl Infos {
    pub fn as_mut_ptr(&mut self) -> *mut pmix_info_t {
        if self.items.is_empty() { std::ptr::null_mut() } else { self.items.as_mut_ptr() }
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn flag(&mut self, key: &CStr, flag: bool) -> &mut Self {
        self.push(key, PMIX_BOOL, Data { flag })
    }

    pub fn u16(&mut self, key: &CStr, uint16: u16) -> &mut Self {
        self.push(key, PMIX_UINT16, Data { uint16 })
    }

    pub fn u32(&mut self, key: &CStr, uint32: u32) -> &mut Self {
        self.push(key, PMIX_UINT32, Data { uint32 })
    }

    pub fn int(&mut self, key: &CStr, integer: i32) -> &mut Self {
        self.push(key, PMIX_INT, Data { integer })
    }

    pub fn status(&mut self, key: &CStr, status: pmix_status_t) -> &mut Self {
        self.push(key, PMIX_STATUS, Data { status })
    }

    pub fn u64(&mut self, key: &CStr, uint64: u64) -> &mut Self {
        self.push(key, PMIX_UINT64, Data { uint64 })
    }

    pub fn size(&mut self, key: &CStr, size: usize) -> &mut Self {
        self.push(key, PMIX_SIZE, Data { size })
    }

    pub fn proc(&mut self, key: &CStr, proc: Proc) -> &mut Self {
        let proc_ = self.keep(vec![to_pmix_proc(proc)]);
        self.push(key, PMIX_PROC, Data { proc_ })
    }

    pub fn procs(&mut self, key: &CStr, procs: Vec<pmix_proc_t>) -> &mut Self {
        self.array(key, PMIX_PROC, procs)
    }

    pub fn rank(&mut self, key: &CStr, rank: Rank) -> &mut Self {
        self.push(key, PMIX_PROC_RANK, Data { rank })
    }

    pub fn string(&mut self, key: &CStr, text: impl AsRef<[u8]>) -> &mut Self {
        let string = self.keep_string(text.as_ref());
        self.push(key, PMIX_STRING, Data { string })
    }

    /// The library borrows the hwloc topology itself for as long as it runs.
    pub fn topology(&mut self, key: &CStr, topology: *mut std::ffi::c_void) -> &mut Self {
        let source = self.keep_string(b"hwloc");
        let topo = self.keep(vec![pmix_topology_t { source, topology }]);
        self.push(key, PMIX_TOPO, Data { topo })
    }

    pub fn nested(&mut self, key: &CStr, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let mut inner = Self::default();
        fill(&mut inner);
        self.pointees.append(&mut inner.pointees);
        self.array(key, PMIX_INFO, inner.items)
    }

    /// `kind` is the `pmix_data_type_t` of `T`, whose pointers come from [`Self::keep_string`].
    pub fn array<T: 'static>(&mut self, key: &CStr, kind: u32, items: Vec<T>) -> &mut Self {
        let (size, array) = (items.len(), self.keep(items).cast());
        let darray = self.keep(vec![pmix_data_array_t { type_: kind as u16, size, array }]);
        self.push(key, PMIX_DATA_ARRAY, Data { darray })
    }

    pub fn append(&mut self, unpacked: Unpacked) {
        self.items.extend(unpacked.items());
        self.pointees.push(Box::new(unpacked));
    }

    /// A C string that lives as long as these attributes.
    pub fn keep_string(&mut self, text: &[u8]) -> *mut c_char {
        self.keep([text, b"\0"].concat()).cast()
    }

    fn keep<T: 'static>(&mut self, mut items: Vec<T>) -> *mut T {
        let pointer = items.as_mut_ptr();
        self.pointees.push(Box::new(items));
        pointer
    }

    fn push(&mut self, key: &CStr, kind: u32, data: Data) -> &mut Self {
        let value = pmix_value_t { type_: kind as u16, data };
        self.items.push(pmix_info_t { key: fixed(key.to_bytes()), flags: 0, value });
        self
    }
}

pub fn to_pmix_proc(proc: Proc) -> pmix_proc_t {
    pmix_proc_t { nspace: fixed(proc.job.to_string().as_bytes()), rank: proc.rank }
}

//! The machine's topology, through the libhwloc that libpmix itself uses.

use std::ffi::{CString, c_char, c_int, c_ulong, c_void};
use std::ptr;

use anyhow::{Result, ensure};
use flux_pmix_libpmix::functions;
use flux_pmix_libpmix::sys::*;

use super::library::Library;
use super::values::view;
use crate::job::IdSet;

functions!(Hwloc {
    fn hwloc_get_api_version() -> u32;
    fn hwloc_topology_init(*mut *mut c_void) -> c_int;
    fn hwloc_topology_set_xmlbuffer(*mut c_void, *const c_char, c_int) -> c_int;
    fn hwloc_topology_set_io_types_filter(*mut c_void, c_int) -> c_int;
    fn hwloc_topology_load(*mut c_void) -> c_int;
    fn hwloc_topology_export_xmlbuffer(*mut c_void, *mut *mut c_char, *mut c_int, c_ulong) -> c_int;
    fn hwloc_free_xmlbuffer(*mut c_void, *mut c_char);
    fn hwloc_bitmap_alloc() -> *mut c_void;
    fn hwloc_bitmap_list_sscanf(*mut c_void, *const c_char) -> c_int;
    fn hwloc_bitmap_free(*mut c_void);
});

const KEEP_IMPORTANT_DEVICES: c_int = 3;

/// Never destroyed: the server borrows it, and may outlive a teardown that ran out of time.
pub struct Topology {
    hwloc: Hwloc,
    pub handle: *mut c_void,
    pub xml: String,
}

// SAFETY: hwloc's topology belongs to no thread, and is only read once it has been loaded.
unsafe impl Send for Topology {}

impl Topology {
    /// Loads the host's XML, which is several times faster, or else looks at the machine.
    pub fn load(library: &Library, xml: Option<&str>) -> Result<Self> {
        let hwloc = Hwloc::find(&library.handle)?;
        let mut handle = ptr::null_mut();
        // SAFETY: these calls follow hwloc's documented order, on a handle that init filled in.
        // The C string outlives the load, and the exported one is copied before it is freed.
        let xml = unsafe {
            ensure!((hwloc.hwloc_get_api_version)() >> 16 == 2, "libpmix does not use hwloc 2");
            ensure!((hwloc.hwloc_topology_init)(&mut handle) == 0, "hwloc_topology_init failed");
            if let Some(xml) = xml {
                let (text, size) = (CString::new(xml)?, c_int::try_from(xml.len() + 1)?);
                let set = (hwloc.hwloc_topology_set_xmlbuffer)(handle, text.as_ptr(), size);
                ensure!(
                    set == 0 && (hwloc.hwloc_topology_load)(handle) == 0,
                    "hwloc refused the XML"
                );
                xml.to_owned()
            } else {
                (hwloc.hwloc_topology_set_io_types_filter)(handle, KEEP_IMPORTANT_DEVICES);
                ensure!((hwloc.hwloc_topology_load)(handle) == 0, "hwloc_topology_load failed");
                let (mut text, mut size) = (ptr::null_mut(), 0);
                let exported =
                    (hwloc.hwloc_topology_export_xmlbuffer)(handle, &mut text, &mut size, 0);
                ensure!(exported == 0, "hwloc_topology_export_xmlbuffer failed");
                let xml = view::string(text).unwrap_or_default();
                (hwloc.hwloc_free_xmlbuffer)(handle, text);
                xml
            }
        };
        Ok(Self { hwloc, handle, xml })
    }

    /// The sockets, caches and cores that `cpus` touch. The server must be running.
    pub fn locality(&self, library: &Library, cpus: &IdSet) -> Option<String> {
        let list = CString::new(cpus.to_string()).ok()?;
        let mut text = ptr::null_mut();
        // SAFETY: the bitmap is from the hwloc that libpmix uses, which only reads the set. The
        // string that it returns is from malloc and ours.
        unsafe {
            let bitmap = ptr::NonNull::new((self.hwloc.hwloc_bitmap_alloc)())?.as_ptr();
            if (self.hwloc.hwloc_bitmap_list_sscanf)(bitmap, list.as_ptr()) == 0 {
                let cpuset = pmix_cpuset_t { source: c"hwloc".as_ptr().cast_mut(), bitmap };
                (library.api.PMIx_server_generate_locality_string)(&cpuset, &mut text);
            }
            (self.hwloc.hwloc_bitmap_free)(bitmap);
            let locality = view::string(text);
            libc::free(text.cast());
            locality
        }
    }
}

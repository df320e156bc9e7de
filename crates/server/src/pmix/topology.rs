//! The machine's topology: XML for the ranks, and a handle of libpmix's own libhwloc for the server.

use std::ffi::{CString, c_char, c_int, c_ulong, c_void};
use std::ptr;
use std::sync::Arc;

use anyhow::{Error, Result, ensure};
use flux_pmix_core::machine::Machine;
use flux_pmix_libpmix::{Handle, functions};

use super::values::view;

functions!(Hwloc {
    fn hwloc_get_api_version() -> u32;
    fn hwloc_topology_init(*mut *mut c_void) -> c_int;
    fn hwloc_topology_set_synthetic(*mut c_void, *const c_char) -> c_int;
    fn hwloc_topology_set_xmlbuffer(*mut c_void, *const c_char, c_int) -> c_int;
    fn hwloc_topology_set_io_types_filter(*mut c_void, c_int) -> c_int;
    fn hwloc_topology_load(*mut c_void) -> c_int;
    fn hwloc_topology_destroy(*mut c_void);
    fn hwloc_topology_export_xmlbuffer(*mut c_void, *mut *mut c_char, *mut c_int, c_ulong) -> c_int;
    fn hwloc_free_xmlbuffer(*mut c_void, *mut c_char);
});

const KEEP_IMPORTANT_DEVICES: c_int = 3;
/// The format that every hwloc 2 reads.
const COMMON_FORMAT: &str = "2.0";

pub struct Topology {
    /// Never destroyed: the server borrows it, and may outlive a teardown that ran out of time.
    pub handle: *mut c_void,
    pub xml: String,
    pub machine: Arc<Machine>,
}

// SAFETY: hwloc's topology belongs to no thread, and is only read once it has been loaded.
unsafe impl Send for Topology {}

enum Source<'a> {
    /// A machine of one CPU. The server discovers the real one if it is given none, but has no use
    /// for it: ranks load the XML, and their localities come from [`Machine`].
    Placeholder,
    Xml(&'a str),
    Discovery,
}

impl Topology {
    /// Takes the host's XML if the ranks' hwloc can read it, and otherwise looks at the machine.
    pub fn load(libpmix: &Handle, xml: Option<&str>, on_unfit: fn(Error)) -> Result<Self> {
        let hwloc = Hwloc::find(libpmix)?;
        // SAFETY: the call has no arguments and needs no set-up.
        let major = unsafe { (hwloc.hwloc_get_api_version)() } >> 16;
        ensure!(major == 2, "libpmix does not use hwloc 2");
        match xml.map(|xml| Self::of_host(&hwloc, xml)) {
            Some(Ok(topology)) => return Ok(topology),
            Some(Err(error)) => on_unfit(error),
            None => {}
        }
        Self::exported(&hwloc, Source::Discovery)
    }

    /// Uses the host's XML, if possible without loading it into hwloc. For a real node, that takes longer
    /// than all the rest of the server's start.
    fn of_host(hwloc: &Hwloc, xml: &str) -> Result<Self> {
        let machine = Machine::parse(xml)?;
        if machine.format.as_deref() != Some(COMMON_FORMAT) || machine.objects.is_empty() {
            return Self::exported(hwloc, Source::Xml(xml));
        }
        Ok(Self {
            handle: hwloc.load(Source::Placeholder)?,
            xml: xml.to_owned(),
            machine: machine.into(),
        })
    }

    fn exported(hwloc: &Hwloc, source: Source) -> Result<Self> {
        let handle = hwloc.load(source)?;
        let (mut text, mut size) = (ptr::null_mut(), 0);
        // SAFETY: the handle is loaded, and the exported string is copied before it is freed.
        let xml = unsafe {
            let status = (hwloc.hwloc_topology_export_xmlbuffer)(handle, &mut text, &mut size, 0);
            ensure!(status == 0, "hwloc_topology_export_xmlbuffer failed");
            let xml = view::string(text).unwrap_or_default();
            (hwloc.hwloc_free_xmlbuffer)(handle, text);
            xml
        };
        Ok(Self { handle, machine: Machine::parse(&xml)?.into(), xml })
    }
}

impl Hwloc {
    fn load(&self, source: Source) -> Result<*mut c_void> {
        let xml = CString::new(if let Source::Xml(xml) = source { xml } else { "" })?;
        let size = c_int::try_from(xml.as_bytes_with_nul().len())?;
        let mut handle = ptr::null_mut();
        // SAFETY: these calls follow hwloc's documented order, on a handle that init filled in.
        // The C string outlives the load.
        unsafe {
            ensure!((self.hwloc_topology_init)(&mut handle) == 0, "hwloc_topology_init failed");
            (self.hwloc_topology_set_io_types_filter)(handle, KEEP_IMPORTANT_DEVICES);
            let status = match source {
                Source::Placeholder => {
                    (self.hwloc_topology_set_synthetic)(handle, c"pu:1".as_ptr())
                }
                Source::Xml(_) => (self.hwloc_topology_set_xmlbuffer)(handle, xml.as_ptr(), size),
                Source::Discovery => 0,
            };
            let loaded = status == 0 && (self.hwloc_topology_load)(handle) == 0;
            if !loaded {
                (self.hwloc_topology_destroy)(handle);
            }
            ensure!(loaded, "hwloc refused to load it");
        }
        Ok(handle)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use flux_pmix_core::job::Object;
    use flux_pmix_core::notation::IdSet;

    /// The CPU of no real machine.
    const CPU: u32 = 8191;

    fn machine(root: &str) -> String {
        let cpuset = format!("0x80000000{}0x0", ",".repeat(CPU as usize / 32));
        let sets = format!(
            r#"cpuset="{cpuset}" complete_cpuset="{cpuset}" nodeset="0x1" complete_nodeset="0x1""#
        );
        format!(
            r#"<?xml version="1.0" encoding="UTF-8"?>
{root}
<object type="Machine" os_index="0" {sets}>
<object type="NUMANode" os_index="0" {sets}/><object type="PU" os_index="{CPU}" {sets}/>
</object></topology>"#
        )
    }

    fn load(xml: &str) -> (Topology, bool) {
        // SAFETY: this is the system's hwloc, and it stays loaded.
        let hwloc =
            unsafe { Handle::open(Some("libhwloc.so.15"), libc::RTLD_NOW | libc::RTLD_NODELETE) };
        let topology = Topology::load(&hwloc.unwrap(), Some(xml), drop).unwrap();
        let is_the_hosts = topology.machine.objects[&Object::HwThread] == [IdSet::one(CPU)];
        (topology, is_the_hosts)
    }

    #[test]
    fn the_common_format_reaches_the_ranks_as_it_is() {
        let xml = machine(r#"<topology version="2.0">"#);
        let (topology, is_the_hosts) = load(&xml);
        assert!(is_the_hosts);
        assert_eq!(topology.xml, xml);
    }

    #[test]
    fn another_format_is_converted_if_hwloc_reads_it() {
        let (topology, is_the_hosts) = load(&machine(r#"<topology version="2.1">"#));
        assert!(is_the_hosts);
        assert_eq!(topology.machine.format.as_deref(), Some(COMMON_FORMAT));
    }

    #[test]
    fn a_topology_that_hwloc_refuses_falls_back_to_discovery() {
        let whole = machine(r#"<topology version="2.0">"#);
        let cut_short = whole.strip_suffix("</object></topology>").unwrap();
        let empty = r#"<topology version="2.0"></topology>"#;
        for xml in [&machine(r#"<topology version="9.0">"#), cut_short, empty, "", "no XML"] {
            let (topology, is_the_hosts) = load(xml);
            assert!(!is_the_hosts, "{xml}");
            assert_eq!(topology.machine.format.as_deref(), Some(COMMON_FORMAT));
        }
    }
}

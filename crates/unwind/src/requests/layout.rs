//! Where the members of Open MPI's structures are that we read.
//!
//! Distributions strip the debugging types from libmpi, so the layouts of the series that we know are in a
//! table. A build's options can move members, and a wrong layout gives plausible and wrong answers, so
//! `Library::check` tries a layout on the live process before it is trusted.

use anyhow::Result;

use crate::libdw::Libdw;
use crate::process::Module;
use crate::types::Structure;

/// Offsets in `mca_base_component_t` and `opal_class_t`, which are the same in all versions and builds.
pub const COMPONENT_VERSION: u64 = 28;
pub const COMPONENT_NAME: u64 = 84;
pub const CLASS_IS_INITIALIZED: u64 = 32;
pub const CLASS_SIZE: u64 = 56;

/// Offsets in bytes, unless a name says otherwise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub list_length: u64,
    /// The link in a list's head and in each of its items.
    pub list_next: u64,
    pub array_size: u64,
    pub array_free_count: u64,
    pub array_entries: u64,

    pub pool_item_size: u64,
    pub pool_item_alignment: u64,
    pub pool_item_count: u64,
    pub pool_items_per_chunk: u64,
    /// The head of the list of chunks.
    pub pool_chunks: u64,
    pub chunk_header_size: u64,

    /// Of `ompi_request_t`, with which a PML's request begins.
    pub request_size: u64,
    pub request_completion: u64,
    pub request_state: u64,
    pub request_matched_tag: u64,
    pub request_communicator: u64,
    /// These two are counted back from the end of a PML's request, as the convertor before them has another
    /// size in a build for GPUs.
    pub request_peer: u64,
    pub request_tag: u64,

    pub communicator_name: u64,
    /// Whether the communicator holds its name, and not a pointer to it.
    pub has_inline_name: bool,
    pub communicator_group: u64,
    pub group_size: u64,
    pub group_flags: u64,
    pub group_members: u64,
    pub process_name: u64,
}

/// Some members follow a mutex, which has 40 bytes on x86-64 and 48 on AArch64.
const MUTEX: u64 = size_of::<libc::pthread_mutex_t>() as u64;

/// For 64-bit processors.
const OF_5_0: Layout = Layout {
    list_length: 56,
    list_next: 16,
    array_size: MUTEX + 48,
    array_free_count: MUTEX + 44,
    array_entries: MUTEX + 72,
    pool_item_size: 112,
    pool_item_alignment: 120,
    pool_item_count: 88,
    pool_items_per_chunk: 96,
    pool_chunks: MUTEX + 232,
    chunk_header_size: 56,
    request_size: 160,
    request_completion: 88,
    request_state: 96,
    request_matched_tag: 68,
    request_communicator: 176,
    request_peer: 24,
    request_tag: 20,
    communicator_name: MUTEX + 120,
    has_inline_name: false,
    communicator_group: MUTEX + 232,
    group_size: 16,
    group_flags: 40,
    group_members: 32,
    process_name: 40,
};

impl Layout {
    /// The layouts that builds of this version have.
    pub fn of_version(major: i32, minor: i32) -> impl Iterator<Item = Self> {
        let usual = match (major, minor) {
            (4, 1) => {
                Some(Self { has_inline_name: true, communicator_group: MUTEX + 216, ..OF_5_0 })
            }
            (5 | 6, 0) => Some(OF_5_0),
            _ => None,
        };
        usual.into_iter().flat_map(|layout| [layout, layout.with_unpadded_pools()])
    }

    /// The head of a free list is padded to 16 bytes only in a build that exchanges 128 bits atomically.
    /// Debian's for AArch64 does not.
    fn with_unpadded_pools(self) -> Self {
        Self {
            pool_item_size: self.pool_item_size - 8,
            pool_item_alignment: self.pool_item_alignment - 8,
            pool_item_count: self.pool_item_count - 8,
            pool_items_per_chunk: self.pool_items_per_chunk - 8,
            pool_chunks: self.pool_chunks - 8,
            ..self
        }
    }

    /// Open MPI keeps debugging types for these structures even in a plain build, for parallel debuggers.
    pub fn from_types(libdw: &Libdw, module: &Module) -> Result<Self> {
        let structure = |name| Structure::named(libdw, module, name);
        let (array, pool) = (structure("opal_pointer_array_t")?, structure("opal_free_list_t")?);
        let (request, group) = (structure("mca_pml_base_request_t")?, structure("ompi_group_t")?);
        let communicator = structure("ompi_communicator_t")?;
        Ok(Self {
            list_length: structure("opal_list_t")?.offset("opal_list_length")?,
            list_next: structure("opal_list_item_t")?.offset("opal_list_next")?,
            array_size: array.offset("size")?,
            array_free_count: array.offset("number_free")?,
            array_entries: array.offset("addr")?,
            pool_item_size: pool.offset("fl_frag_size")?,
            pool_item_alignment: pool.offset("fl_frag_alignment")?,
            pool_item_count: pool.offset("fl_num_allocated")?,
            pool_items_per_chunk: pool.offset("fl_num_per_alloc")?,
            pool_chunks: pool.offset("fl_allocations.opal_list_sentinel")?,
            chunk_header_size: structure("opal_free_list_item_t")?.size(),
            request_size: structure("ompi_request_t")?.size(),
            request_completion: request.offset("req_ompi.req_complete")?,
            request_state: request.offset("req_ompi.req_state")?,
            request_matched_tag: request.offset("req_ompi.req_status.MPI_TAG")?,
            request_communicator: request.offset("req_comm")?,
            request_peer: request.size().saturating_sub(request.offset("req_peer")?),
            request_tag: request.size().saturating_sub(request.offset("req_tag")?),
            communicator_name: communicator.offset("c_name")?,
            // Open MPI 5 has brought both `c_index` and the pointer.
            has_inline_name: communicator.offset("c_index").is_err(),
            communicator_group: communicator.offset("c_remote_group")?,
            group_size: group.offset("grp_proc_count")?,
            group_flags: group.offset("grp_flags")?,
            group_members: group.offset("grp_proc_pointers")?,
            process_name: structure("ompi_proc_t")?.offset("super.proc_name")?,
        })
    }
}

//! What all of Open MPI's PMLs share: its communicators, and the state of its threads and files.
//!
//! libmpi keeps debugging types for these even in a plain build, for the sake of parallel debuggers.

use std::rc::Rc;

use anyhow::{Result, ensure};
use flux_pmix_core::notation::IdSet;

use crate::libdw::Libdw;
use crate::memory::Memory;
use crate::process::{Module, words_of};
use crate::types::{Structure, Symbols};

const MPI_THREAD_SERIALIZED: i32 = 2;

/// A group with this flag lists its members. Only a special build has others.
const DENSE_GROUP: i32 = 4;

/// libmpi's symbols, and the offsets of the members that we read.
pub struct Offsets {
    pub symbols: Symbols,
    pub request_completion: u64,
    component_name: u64,
    list_length: u64,
    array_size: u64,
    array_entries: u64,
    communicator_name: u64,
    communicator_group: u64,
    group_size: u64,
    group_flags: u64,
    group_members: u64,
    process_name: u64,
}

impl Offsets {
    pub fn of(libdw: &Libdw, module: &Module) -> Result<Self> {
        let structure = |name| Structure::named(libdw, module, name);
        let (communicator, group, array) = (
            structure("ompi_communicator_t")?,
            structure("ompi_group_t")?,
            structure("opal_pointer_array_t")?,
        );
        // This refuses Open MPI 4, which has no `c_index`. Its rules differ, and have not been tested.
        communicator.offset("c_index")?;
        Ok(Self {
            symbols: Symbols::of(libdw, module, &["mca_pml", "mca_common_ompio", "ompi_"]),
            request_completion: structure("ompi_request_t")?.offset("req_complete")?,
            component_name: structure("mca_base_component_2_1_0_t")?
                .offset("mca_component_name")?,
            list_length: structure("opal_list_t")?.offset("opal_list_length")?,
            array_size: array.offset("size")?,
            array_entries: array.offset("addr")?,
            communicator_name: communicator.offset("c_name")?,
            communicator_group: communicator.offset("c_remote_group")?,
            group_size: group.offset("grp_proc_count")?,
            group_flags: group.offset("grp_flags")?,
            group_members: group.offset("grp_proc_pointers")?,
            process_name: structure("ompi_proc_t")?.offset("super.proc_name")?,
        })
    }
}

/// libmpi in one process.
pub struct Library<'a> {
    pub memory: &'a Memory,
    pub start: u64,
    pub offsets: Rc<Offsets>,
}

pub struct Communicator {
    pub name: String,
    /// The size and the member array of the group that messages go to. In an intercommunicator, that is the
    /// remote group.
    size: u32,
    members: u64,
}

impl Library<'_> {
    pub fn variable(&self, name: &str) -> Result<u64> {
        Ok(self.start + self.offsets.symbols.offset(name)?)
    }

    /// The name of the PML. It is empty until `MPI_Init` has chosen one.
    pub fn pml(&self) -> Result<String> {
        self.memory
            .text(self.variable("mca_pml_base_selected_component")? + self.offsets.component_name)
    }

    /// Whether a thread may call MPI while another is in it. In doubt, it may.
    pub fn is_thread_multiple(&self) -> bool {
        let flag = self
            .variable("ompi_mpi_thread_multiple")
            .and_then(|address| self.memory.block(address, 1));
        !flag.is_ok_and(|flag| flag.0 == [0])
    }

    /// Whether any thread may call MPI.
    pub fn allows_threads(&self) -> bool {
        let level =
            self.variable("ompi_mpi_thread_provided").and_then(|address| self.memory.int(address));
        self.is_thread_multiple() || level.is_ok_and(|level| level >= MPI_THREAD_SERIALIZED)
    }

    pub fn has_file_requests(&self) -> bool {
        let list = self.variable("mca_common_ompio_pending_requests");
        list.and_then(|list| self.memory.word(list + self.offsets.list_length))
            .is_ok_and(|length| length > 0)
    }

    /// Whether the rank has spawned or connected to another job, or was spawned. In doubt, it has.
    pub fn knows_other_jobs(&self) -> bool {
        !self
            .variable("ompi_comm_num_dyncomm")
            .and_then(|address| self.memory.int(address))
            .is_ok_and(|count| count == 0)
    }

    /// The address of the communicator with this index.
    pub fn communicator_at(&self, index: u64) -> Result<u64> {
        let (table, Offsets { array_size, array_entries, .. }) =
            (self.variable("ompi_mpi_communicators")?, &*self.offsets);
        ensure!(
            index < u64::try_from(self.memory.int(table + array_size)?)?,
            "there is no such communicator"
        );
        self.memory.word(self.memory.word(table + array_entries)?.wrapping_add(8 * index))
    }

    pub fn communicator(&self, address: u64) -> Result<Communicator> {
        let (memory, offsets) = (self.memory, &*self.offsets);
        let group = memory.word(address.wrapping_add(offsets.communicator_group))?;
        ensure!(
            memory.int(group.wrapping_add(offsets.group_flags))? & DENSE_GROUP != 0,
            "its group is sparse"
        );
        Ok(Communicator {
            name: memory.text(memory.word(address.wrapping_add(offsets.communicator_name))?)?,
            size: memory.int(group.wrapping_add(offsets.group_size))?.try_into()?,
            members: memory.word(group.wrapping_add(offsets.group_members))?,
        })
    }

    /// The numbers in `MPI_COMM_WORLD` of one rank of a communicator, or of all. It fails for a rank of
    /// another job.
    pub fn world_ranks(&self, communicator: &Communicator, peer: Option<u32>) -> Result<IdSet> {
        let name_at =
            |process: u64| self.memory.word(process.wrapping_add(self.offsets.process_name));
        let own_job = name_at(self.memory.word(self.variable("ompi_proc_local_proc")?)?)? as u32;
        let (first, count) = peer.map_or((0, communicator.size), |peer| (peer, 1));
        ensure!(first < communicator.size, "there is no such rank");
        let members = self
            .memory
            .block(communicator.members.wrapping_add(8 * u64::from(first)), 8 * u64::from(count))?;
        let ranks = words_of(&members.0).into_iter().map(|member| {
            // For a rank that this one has never talked to, the entry is no pointer: its lowest bit is set,
            // and the rest encodes the rank's name.
            let name = if member & 1 == 1 {
                member & !0xffff | (member & 0xffff) >> 1
            } else {
                name_at(member)?
            };
            ensure!(
                name as u32 == own_job && name >> 32 < IdSet::MAX.into(),
                "it is of another job"
            );
            Ok((name >> 32) as u32)
        });
        ranks.collect()
    }
}

//! What all of Open MPI's PMLs share: its communicators, and the state of its threads and files.

use std::rc::Rc;

use anyhow::{Result, ensure};
use flux_pmix_core::notation::IdSet;

use super::layout::{CLASS_IS_INITIALIZED, CLASS_SIZE, Layout};
use crate::memory::{Memory, words_of};
use crate::types::Symbols;

/// The value of `ompi_mpi_state` from which `MPI_Finalize` has run the callbacks of `MPI_COMM_SELF`.
const PAST_COMM_SELF_DESTRUCT: i32 = 4;

/// A group with this flag lists its members. Only a special build has others.
const DENSE_GROUP: i32 = 4;

/// The indexes of the predefined communicators. Their symbols will not do, as a program that names one
/// gets a copy of it, which is then the real one.
const WORLD: u64 = 0;
const NULL: u64 = 2;

/// Open MPI in one process.
pub struct Library<'a> {
    pub memory: &'a Memory,
    pub start: u64,
    pub symbols: Rc<Symbols>,
    pub layout: Layout,
    /// Whether UCC or hcoll is in use, whose collectives have no requests of the PML.
    pub offloads_collectives: bool,
    /// Whether it has loaded a library for MPI-IO whose requests we cannot count.
    pub has_separate_io_library: bool,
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
        Ok(self.start + self.symbols.offset(name)?)
    }

    /// The size of the objects of a class, which the library states even if it is stripped.
    pub fn size_of(&self, class: &str) -> Result<u64> {
        self.memory.word(self.variable(class)? + CLASS_SIZE)
    }

    /// Fails unless the layout gives what is known of every initialized process.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.size_of("ompi_request_t_class")? == self.layout.request_size,
            "its requests differ"
        );
        let null = self.communicator_at(NULL)?;
        ensure!(self.name_of(null)? == "MPI_COMM_NULL", "its communicators differ");
        self.rank_and_size().map(drop)
    }

    /// The process's place in its `MPI_COMM_WORLD`.
    pub fn rank_and_size(&self) -> Result<(u32, u32)> {
        let (world, rank) =
            (self.communicator(self.communicator_at(WORLD)?)?, (self.own_name()? >> 32) as u32);
        ensure!(self.world_ranks(&world, Some(rank))?.first() == Some(rank), "its groups differ");
        Ok((rank, world.size))
    }

    /// A name has the job in its low half, and the rank in its high one.
    fn own_name(&self) -> Result<u64> {
        self.name_at(self.memory.word(self.variable("ompi_proc_local_proc")?)?)
    }

    fn name_at(&self, process: u64) -> Result<u64> {
        self.memory.word(process.wrapping_add(self.layout.process_name))
    }

    fn int(&self, variable: &str, offset: u64) -> Result<i32> {
        self.memory.int(self.variable(variable)? + offset)
    }

    pub fn has_run_last_callbacks(&self) -> bool {
        self.int("ompi_mpi_state", 0).is_ok_and(|state| state >= PAST_COMM_SELF_DESTRUCT)
    }

    /// Whether it may have requests that no PML knows: generalized ones, those of one-sided calls, of files,
    /// or of offloaded collectives. In doubt, it may.
    pub fn may_have_other_requests(&self) -> bool {
        let has_made_generalized =
            self.int("ompi_grequest_t_class", CLASS_IS_INITIALIZED).ok() != Some(0);
        let Layout { array_size, array_free_count, .. } = self.layout;
        let [size, free] =
            [array_size, array_free_count].map(|it| self.int("ompi_mpi_windows", it).ok());
        // One entry is `MPI_WIN_NULL`.
        let has_window = size.zip(free).is_none_or(|(size, free)| size.saturating_sub(free) > 1);
        has_made_generalized
            || has_window
            || self.offloads_collectives
            || self.has_separate_io_library
    }

    /// Whether a thread may call MPI while another is in it. In doubt, it may.
    pub fn is_thread_multiple(&self) -> bool {
        let flag = self
            .variable("ompi_mpi_thread_multiple")
            .and_then(|address| self.memory.block(address, 1));
        !flag.is_ok_and(|flag| flag.0 == [0])
    }

    pub fn has_file_requests(&self) -> bool {
        let list = self.variable("mca_common_ompio_pending_requests");
        list.and_then(|list| self.memory.word(list + self.layout.list_length))
            .is_ok_and(|length| length > 0)
    }

    /// Whether the rank has spawned or connected to another job, or was spawned. In doubt, it has.
    pub fn knows_other_jobs(&self) -> bool {
        self.int("ompi_comm_num_dyncomm", 0).ok() != Some(0)
    }

    /// The address of the communicator with this index.
    pub fn communicator_at(&self, index: u64) -> Result<u64> {
        let (table, Layout { array_size, array_entries, .. }) =
            (self.variable("ompi_mpi_communicators")?, self.layout);
        ensure!(
            index < u64::try_from(self.memory.int(table + array_size)?)?,
            "there is no such communicator"
        );
        self.memory.word(self.memory.word(table + array_entries)?.wrapping_add(8 * index))
    }

    fn name_of(&self, communicator: u64) -> Result<String> {
        let name = communicator.wrapping_add(self.layout.communicator_name);
        self.memory.text(if self.layout.has_inline_name { name } else { self.memory.word(name)? })
    }

    pub fn communicator(&self, address: u64) -> Result<Communicator> {
        let (memory, offsets) = (self.memory, &self.layout);
        // Each object begins with the address of its class.
        ensure!(
            memory.word(address)? == self.variable("ompi_communicator_t_class")?,
            "it is no communicator"
        );
        let group = memory.word(address.wrapping_add(offsets.communicator_group))?;
        ensure!(
            memory.int(group.wrapping_add(offsets.group_flags))? & DENSE_GROUP != 0,
            "its group is sparse"
        );
        Ok(Communicator {
            name: self.name_of(address)?,
            size: memory.int(group.wrapping_add(offsets.group_size))?.try_into()?,
            members: memory.word(group.wrapping_add(offsets.group_members))?,
        })
    }

    /// The numbers in `MPI_COMM_WORLD` of one rank of a communicator, or of all. It fails for a rank of
    /// another job.
    pub fn world_ranks(&self, communicator: &Communicator, peer: Option<u32>) -> Result<IdSet> {
        let own_job = self.own_name()? as u32;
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
                self.name_at(member)?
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

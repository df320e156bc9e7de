//! The messages that a rank has under way, read from its MPI library's own memory.
//!
//! Open MPI sends messages through a PML (point-to-point messaging layer). There are readers for two of
//! them, ob1 and UCX. Any other PML or library yields nothing.

mod layout;
mod ob1;
mod open_mpi;
mod pending;
mod ucx;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result};
use flux_pmix_inspect::maps::{LoadedFile, Maps};
use flux_pmix_inspect::questions::Counters;

use crate::files::Target;
use crate::libdw::Libdw;
use crate::memory::Memory;
use crate::process::{Module, Process};
use crate::types::Symbols;
use layout::{COMPONENT_NAME, COMPONENT_VERSION, Layout};
pub use open_mpi::Library;
pub use pending::{Envelope, MpiRequest, MpiRequests};

/// The value of `ompi_mpi_state` once `MPI_Init` has returned.
const INIT_COMPLETED: i32 = 2;

/// What has been found in each library, by its path and inode, or `None` if that lacks it.
type Cache<T> = RefCell<HashMap<(String, u64), Option<Rc<T>>>>;

/// Ranks share their libraries, so each is read once.
pub struct Readers {
    libdw: &'static Libdw,
    symbols: Cache<Symbols>,
    layouts: Cache<Layout>,
    ucx: Cache<ucx::Offsets>,
}

pub struct Reading<'a> {
    pub library: Library<'a>,
    pub requests: MpiRequests,
}

/// How to read the requests of one process, whose MPI has been initialized.
struct Reader {
    start: u64,
    symbols: Rc<Symbols>,
    layout: Layout,
    pml: Pml,
    offloads_collectives: bool,
    has_separate_io_library: bool,
}

enum Pml {
    Ob1,
    /// With the address of [`ucx::PML_MODULE`].
    Ucx(Rc<ucx::Offsets>, u64),
}

/// A process whose counters are read in each round of the watch.
pub struct Followed {
    pid: i32,
    memory: Memory,
    reader: Option<Reader>,
}

impl Readers {
    pub fn new(libdw: &'static Libdw) -> Self {
        let (symbols, layouts, ucx) = Default::default();
        Self { libdw, symbols, layouts, ucx }
    }

    /// What `describe` finds in a library's file. A process that has just ended leaves nothing in the cache.
    fn described<T>(
        &self,
        pid: i32,
        file: &LoadedFile,
        cache: &Cache<T>,
        describe: impl FnOnce(&Module) -> Result<T>,
    ) -> Result<Option<Rc<T>>> {
        let key = (file.path.clone(), file.inode);
        if let Some(known) = cache.borrow().get(&key) {
            return Ok(known.clone());
        }
        let module =
            Process::new(self.libdw, pid)?.module_at(file.start).context("it has just ended")?;
        let found = describe(&module).ok().map(Rc::new);
        Maps::of(pid)?.find(file.name()).context("it has just ended")?;
        Ok(cache.borrow_mut().entry(key).or_insert(found).clone())
    }

    fn symbols_of(&self, pid: i32, file: &LoadedFile) -> Result<Rc<Symbols>> {
        let read = |module: &Module| {
            Ok(Symbols::of(self.libdw, module, &["mca_pml", "mca_common_ompio", "ompi_"]))
        };
        self.described(pid, file, &self.symbols, read)?.context("it has no symbols")
    }

    /// `None` if the process's requests can never be read. An error means that they cannot yet.
    fn reader(&self, pid: i32, maps: &Maps, memory: &Memory) -> Result<Option<Reader>> {
        // Open MPI 6 has moved all but its interface to a library of its own.
        let Some(file) = maps.find("libopen_mpi.so").or(maps.find("libmpi.so")) else {
            return Ok(None);
        };
        let (start, symbols) = (file.start, self.symbols_of(pid, file)?);
        let variables =
            ["mca_pml_base_selected_component", "ompi_mpi_state"].map(|it| symbols.offset(it));
        let [Ok(component), Ok(state)] = variables else { return Ok(None) };
        let component = start + component;
        let pml = match memory.text(component + COMPONENT_NAME)?.as_str() {
            "" => anyhow::bail!("it has not chosen a PML"),
            "ob1" => Pml::Ob1,
            "ucx" => {
                let Some(pml) = self.ucx_in(pid, maps, maps.find("mca_pml_ucx").unwrap_or(file))?
                else {
                    return Ok(None);
                };
                pml
            }
            _ => return Ok(None),
        };
        let has_started = memory.int(start + state)? >= INIT_COMPLETED;
        let version = |index: u64| memory.int(component + COMPONENT_VERSION + 4 * index);
        let offloads_collectives =
            ["libucc_tl_", "hmca_"].iter().any(|plugin| maps.find(plugin).is_some());
        let has_separate_io_library = maps.find("libmca_common_ompio").is_some();
        let fits = |&layout: &Layout| {
            let library = Library {
                memory,
                start,
                symbols: symbols.clone(),
                layout,
                offloads_collectives,
                has_separate_io_library,
            };
            library.check().is_ok() && (!matches!(pml, Pml::Ob1) || ob1::check(&library).is_ok())
        };
        let layout = match Layout::of_version(version(0)?, version(1)?).find(fits) {
            Some(layout) => Some(layout),
            None => {
                anyhow::ensure!(has_started, "it is still in MPI_Init, or uses only sessions");
                let from_types = |module: &Module| Layout::from_types(self.libdw, module);
                self.described(pid, file, &self.layouts, from_types)?
                    .as_deref()
                    .copied()
                    .filter(fits)
            }
        };
        Ok(layout.map(|layout| Reader {
            start,
            symbols,
            layout,
            pml,
            offloads_collectives,
            has_separate_io_library,
        }))
    }

    fn ucx_in(&self, pid: i32, maps: &Maps, pml: &LoadedFile) -> Result<Option<Pml>> {
        let (Some(ucp), Ok(module)) =
            (maps.find("libucp.so"), self.symbols_of(pid, pml)?.offset(ucx::PML_MODULE))
        else {
            return Ok(None);
        };
        let offsets =
            self.described(pid, ucp, &self.ucx, |module| ucx::Offsets::of(self.libdw, module))?;
        Ok(offsets.map(|offsets| Pml::Ucx(offsets, pml.start + module)))
    }

    /// The requests of a process that is this `rank` of an `MPI_COMM_WORLD` of this `size`. The peers of any
    /// other process, such as one under a task's own mpirun, are not the job's ranks.
    pub fn read_as<'a>(&self, target: &'a Target, rank: u32, size: u32) -> Option<Reading<'a>> {
        let reader = self.reader(target.pid, &target.maps, &target.memory).ok()??;
        let reading = reader.read(&target.memory).ok()?;
        (reading.library.rank_and_size().ok()? == (rank, size)).then_some(reading)
    }
}

impl Reader {
    fn read<'a>(&self, memory: &'a Memory) -> Result<Reading<'a>> {
        let Self { start, layout, offloads_collectives, has_separate_io_library, .. } = *self;
        let library = Library {
            memory,
            start,
            symbols: self.symbols.clone(),
            layout,
            offloads_collectives,
            has_separate_io_library,
        };
        let mut requests = MpiRequests::default();
        match &self.pml {
            Pml::Ob1 => ob1::read(&library, &mut requests)?,
            Pml::Ucx(offsets, module) => ucx::read(&library, offsets, *module, &mut requests)?,
        }
        Ok(Reading { library, requests })
    }
}

impl Followed {
    pub fn new(pid: i32, memory: Memory) -> Self {
        Self { pid, memory, reader: None }
    }

    /// `None` once the process has ended, or runs another program.
    pub fn counters(&mut self, readers: &Readers) -> Option<Counters> {
        let memory = self.memory.renew();
        if memory.is_gone() {
            return None;
        }
        if self.reader.is_none() {
            match readers.reader(self.pid, &Maps::of(self.pid).ok()?, memory) {
                Ok(Some(reader)) => self.reader = Some(reader),
                Ok(None) => return Some(Counters::Unreadable),
                Err(_) => return Some(Counters::Changing),
            }
        }
        Some(match self.reader.as_ref()?.read(memory) {
            Ok(Reading { requests, .. }) => Counters::Read {
                digest: requests.digest.digest(),
                has_pending_requests: !requests.pending.is_empty(),
            },
            // The rank runs on while it is read, so a list that makes no sense has most likely just changed.
            Err(_) => Counters::Changing,
        })
    }
}

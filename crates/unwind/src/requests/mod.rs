//! The messages that a rank has under way, read from its MPI library's own memory.
//!
//! Open MPI 5 sends messages through a PML (point-to-point messaging layer). There are readers for two of
//! them, ob1 and UCX. Any other PML or library yields nothing.

mod ob1;
mod open_mpi;
mod pending;
mod ucx;

use std::collections::HashMap;
use std::fs;
use std::rc::Rc;

use anyhow::{Context, Result};
use flux_pmix_inspect::Counters;

use crate::libdw::Libdw;
use crate::memory::Memory;
use crate::process::{Module, Process};
use crate::types::Symbols;
pub use open_mpi::Library;
pub use pending::{MpiRequest, MpiRequests};

/// The offsets found in each library, by its path, or `None` if we cannot read that library. They are
/// cached because ranks share their libraries.
#[derive(Default)]
pub struct Readers {
    open_mpi: HashMap<String, Option<Rc<open_mpi::Offsets>>>,
    ob1: HashMap<String, Option<Rc<ob1::Offsets>>>,
    ucx: HashMap<String, Option<Rc<ucx::Offsets>>>,
    pml_ucx: HashMap<String, Option<Rc<Symbols>>>,
}

/// The outcome of reading a rank's requests. The variants match those of [`Counters`].
pub enum Reading<'a> {
    Read(Library<'a>, Box<MpiRequests>),
    Changing,
    UnknownLibrary,
}

/// A process's `/proc/PID/maps`. Finding a library in it is far cheaper than having libdw do so.
struct Maps {
    libdw: &'static Libdw,
    pid: i32,
    text: String,
}

impl Maps {
    /// Finds the first library whose file name starts with `name`. Returns its address, and what `describe`
    /// finds in its file, which is cached in `known`.
    fn library<T>(
        &self,
        name: &str,
        known: &mut HashMap<String, Option<Rc<T>>>,
        describe: impl FnOnce(&Module) -> Result<T>,
    ) -> Option<(u64, Rc<T>)> {
        let line = self
            .text
            .lines()
            .find(|line| line.rsplit_once('/').is_some_and(|(_, file)| file.starts_with(name)))?;
        let (start, path) =
            (u64::from_str_radix(line.split('-').next()?, 16).ok()?, &line[line.find('/')?..]);
        let read = || {
            describe(&Process::new(self.libdw, self.pid).ok()?.module_at(start)?).ok().map(Rc::new)
        };
        Some((start, known.entry(path.to_owned()).or_insert_with(read).clone()?))
    }
}

impl Readers {
    pub fn read<'a>(
        &mut self,
        libdw: &'static Libdw,
        pid: i32,
        memory: &'a Memory,
    ) -> Result<Reading<'a>> {
        let text = fs::read(format!("/proc/{pid}/maps")).context("it has just ended")?;
        let maps = Maps { libdw, pid, text: String::from_utf8_lossy(&text).into_owned() };
        let found = maps.library("libmpi.so", &mut self.open_mpi, |module| {
            open_mpi::Offsets::of(libdw, module)
        });
        let Some((start, offsets)) = found else { return Ok(Reading::UnknownLibrary) };
        let (library, mut requests) =
            (Library { memory, start, offsets }, Box::<MpiRequests>::default());
        let read = match library.pml().as_deref() {
            Ok("ob1") => {
                let found = maps
                    .library("libmpi.so", &mut self.ob1, |module| ob1::Offsets::of(libdw, module));
                let Some((_, offsets)) = found else { return Ok(Reading::UnknownLibrary) };
                ob1::read(&library, &offsets, &mut requests)
            }
            Ok("ucx") => {
                let symbols = |module: &Module| Ok(Symbols::of(libdw, module, &[ucx::PML_MODULE]));
                let apart = maps.library("mca_pml_ucx", &mut self.pml_ucx, symbols);
                let (start, symbols) =
                    apart.as_ref().map_or((start, &library.offsets.symbols), |(start, symbols)| {
                        (*start, symbols)
                    });
                let offsets = maps
                    .library("libucp.so", &mut self.ucx, |module| ucx::Offsets::of(libdw, module));
                let (Some((_, offsets)), Ok(module)) = (offsets, symbols.offset(ucx::PML_MODULE))
                else {
                    return Ok(Reading::UnknownLibrary);
                };
                ucx::read(&library, &offsets, start + module, &mut requests)
            }
            Ok("") | Err(_) => return Ok(Reading::Changing),
            Ok(_) => return Ok(Reading::UnknownLibrary),
        };
        // The rank runs on while it is read, so a list that makes no sense has most likely just changed.
        Ok(read.map_or(Reading::Changing, |()| Reading::Read(library, requests)))
    }
}

impl Reading<'_> {
    pub fn counters(&self) -> Counters {
        match self {
            Self::Read(library, requests) => Counters::Read {
                digest: requests.digest.digest(),
                has_threads: library.allows_threads(),
            },
            Self::Changing => Counters::Changing,
            Self::UnknownLibrary => Counters::UnknownLibrary,
        }
    }
}

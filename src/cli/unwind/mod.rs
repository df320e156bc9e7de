//! `flux-pmix unwind`: the helper that a shell sends snapshots of threads to, on standard input.

mod libdw;
mod process;
mod symbols;

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Result, anyhow, bail};

use crate::model::Frame;
use crate::process::frames;
use crate::process::sampling::{FromUnwinder, Snapshot, ToUnwinder};
use libdw::Libdw;
use process::{Module, Process};

/// The starts of the names of the libraries that are MPI's own.
const MPI_LIBRARIES: [&str; 7] =
    ["libmpi", "liboshmem", "libopen-pal", "libopen-rte", "libopen_mpi", "libpmix", "mca_"];

pub fn serve() -> Result<()> {
    let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (libdw, mut symbols) = (Libdw::load(), Symbols::default());
    while let Ok(message) = frames::read(&mut &link) {
        let ToUnwinder::Unwind { snapshot, full_depth } = message else {
            bail!("nothing was asked")
        };
        let stack = match libdw {
            Ok(libdw) => unwind(libdw, &link, &snapshot, full_depth, &mut symbols),
            Err(ref error) => Err(anyhow!("{error:#}")),
        };
        frames::write(&link, &FromUnwinder::Stack(stack.map_err(|error| format!("{error:#}"))))?;
    }
    Ok(())
}

/// Ranks share their programs, so each file is read once, through the first process that has it.
#[derive(Default)]
struct Symbols {
    modules: HashMap<String, Module>,
    calls: HashMap<(String, u64), Vec<Frame>>,
}

fn unwind(
    libdw: &'static Libdw,
    mut link: &UnixStream,
    snapshot: &Snapshot,
    full_depth: bool,
    symbols: &mut Symbols,
) -> Result<Vec<Frame>> {
    let process = Process::new(libdw, snapshot.pid)?;
    let addresses = process.unwind(snapshot, &mut |address| {
        frames::write(link, &FromUnwinder::Read(address)).ok()?;
        if let Ok(ToUnwinder::Word(word)) = frames::read(&mut link) { word } else { None }
    })?;
    let mut stack = Vec::new();
    if addresses.len() == process::MAX_DEPTH {
        stack.push(Frame::named("(older calls)"));
    }
    for &address in addresses.iter().rev() {
        let Some(module) = process.module_at(address) else {
            stack.push(Frame::named("(code in no file)"));
            continue;
        };
        let (path, offset) = (module.path.clone(), address - module.start);
        let module = symbols.modules.entry(path.clone()).or_insert(module);
        let calls = symbols
            .calls
            .entry((path, offset))
            .or_insert_with(|| symbols::calls_at(libdw, module, offset));
        let is_mpi_library = MPI_LIBRARIES.iter().any(|name| module.file_name().starts_with(name));
        match calls.iter().position(|call| is_mpi_library || is_mpi_call(&call.function)) {
            Some(entry) if !full_depth => {
                stack.extend_from_slice(&calls[..entry]);
                stack.push(Frame::named(public_name(&calls[entry].function)));
                break;
            }
            _ => stack.extend_from_slice(calls),
        }
    }
    if !full_depth && let Some(main) = stack.iter().position(|call| call.function == "main") {
        stack.drain(..main);
    }
    Ok(stack)
}

/// For a program that has MPI linked in. The standard keeps these prefixes to itself.
fn is_mpi_call(function: &str) -> bool {
    function.starts_with("MPI_") || function.starts_with("PMPI_")
}

/// MPI's functions also have a name for profilers, which is often the one in the symbol table.
fn public_name(function: &str) -> &str {
    let is_profiling =
        ["PMPI_", "pmpi_", "pshmem_"].iter().any(|prefix| function.starts_with(prefix));
    &function[usize::from(is_profiling)..]
}

//! A thread's calls, and which of them are MPI's, a runtime's or the program's own.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;
use flux_pmix_core::inspection::Frame;
use flux_pmix_inspect::Snapshot;

use crate::libdw::Libdw;
use crate::memory::Memory;
use crate::process::{self, Module, Process};
use crate::symbols;

/// The prefixes of the file names of MPI's own libraries.
const MPI_LIBRARIES: [&str; 7] =
    ["libmpi", "liboshmem", "libopen-pal", "libopen-rte", "libopen_mpi", "libpmix", "mca_"];

/// The prefixes of runtime libraries, which call no MPI unless the program's own code is on the stack too.
#[rustfmt::skip]
const RUNTIME_LIBRARIES: [&str; 24] = [
    "libc.", "libc-", "libm.", "libm-", "libpthread", "ld-linux", "[vdso", "libstdc++", "libgfortran", "libevent",
    "libucs", "libuct", "libucp", "libfabric", "libpsm", "libibverbs", "libgomp", "libomp", "libiomp",
    "libopenblas", "libscipy_openblas", "libcuda.", "libhsa-runtime", "libamdhip",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Program,
    Mpi,
    Runtime,
    /// The interpreter or mpi4py. Their C frames say little, so the script's frames are shown instead.
    Python,
}

pub struct Call {
    pub frame: Frame,
    pub owner: Owner,
    /// The index in [`Stack::addresses`] of this call, or of the one that it was inlined into.
    pub depth: usize,
}

pub struct Stack {
    /// The outermost first.
    pub calls: Vec<Call>,
    /// The innermost first.
    pub addresses: Vec<u64>,
}

/// Ranks share their programs, so each file is read once, through the first process that has it.
#[derive(Default)]
pub struct Files {
    modules: HashMap<String, Module>,
    calls: HashMap<(String, u64), Vec<Frame>>,
}

pub fn owner_of(file_name: &str, function: &str) -> Owner {
    let is_among = |libraries: &[&str]| libraries.iter().any(|name| file_name.starts_with(name));
    if is_among(&MPI_LIBRARIES) || c_name(function).is_some() {
        Owner::Mpi
    } else if is_among(&RUNTIME_LIBRARIES) || function == "_start" {
        Owner::Runtime
    } else if is_among(&[
        "python",
        "libpython",
        "MPI.cpython",
        "MPI.openmpi",
        "MPI.mpich",
        "MPI.abi3",
    ]) {
        Owner::Python
    } else {
        Owner::Program
    }
}

/// The `MPI_` name of `function`, if it belongs to MPI's C interface. The symbol table often has the
/// profiling name, `PMPI_`, instead. The standard reserves both prefixes.
pub fn c_name(function: &str) -> Option<&str> {
    // Open MPI's `MPI_Finalize` jumps to this, and so leaves no frame of its own.
    let function = if function == "ompi_mpi_finalize" { "MPI_Finalize" } else { function };
    Some(function.strip_prefix('P').unwrap_or(function))
        .filter(|name| name.starts_with("MPI_") && name.contains(char::is_lowercase))
}

impl Files {
    pub fn stack(
        &mut self,
        libdw: &'static Libdw,
        process: &Rc<Process>,
        snapshot: &Snapshot,
        memory: &Memory,
    ) -> Result<Stack> {
        let (addresses, mut calls) = (process.unwind(snapshot, memory)?, Vec::new());
        let unknown =
            |name, depth| Call { frame: Frame::named(name), owner: Owner::Program, depth };
        if addresses.len() == process::MAX_DEPTH {
            calls.push(unknown("(older calls)", process::MAX_DEPTH - 1));
        }
        for (depth, &address) in addresses.iter().enumerate().rev() {
            let Some(module) = process.module_at(address) else {
                calls.push(unknown("(code in no file)", depth));
                continue;
            };
            let (path, offset) = (module.path.clone(), address - module.start);
            let module = self.modules.entry(path.clone()).or_insert(module);
            let frames = self
                .calls
                .entry((path, offset))
                .or_insert_with(|| symbols::calls_at(libdw, module, offset));
            calls.extend(frames.iter().map(|frame| Call {
                owner: owner_of(module.file_name(), &frame.function),
                frame: frame.clone(),
                depth,
            }));
        }
        Ok(Stack { calls, addresses })
    }
}

impl Stack {
    /// The index in `calls` at which the thread has entered MPI. MPI's own threads begin there.
    pub fn entry(&self) -> Option<usize> {
        self.calls.iter().position(|call| call.owner == Owner::Mpi)
    }

    /// The name of the MPI function that the program has called. For a Fortran binding, it is the name of
    /// the C function that the binding calls, if that is on the stack.
    pub fn entry_name(&self) -> Option<&str> {
        let within = &self.calls[self.entry()?..];
        let mut functions = within
            .iter()
            .take_while(|call| call.owner == Owner::Mpi)
            .map(|call| call.frame.function.as_str());
        let first = within[0].frame.function.as_str();
        let is_fortran =
            ["mpi_", "pmpi_", "ompi_"].iter().any(|start| first.to_lowercase().starts_with(start));
        let of_fortran = || functions.find_map(c_name).filter(|_| is_fortran);
        Some(
            c_name(first).or_else(of_fortran).unwrap_or(
                first
                    .strip_prefix('p')
                    .filter(|name| name.starts_with("mpi_") || name.starts_with("shmem_"))
                    .unwrap_or(first),
            ),
        )
    }

    pub fn has_python(&self) -> bool {
        self.calls.iter().any(|call| call.owner == Owner::Python)
    }

    /// The frames to show to the user. Those of a Python `script` replace the interpreter's, or with
    /// `full_depth` follow them.
    pub fn shown(&self, script: Vec<Frame>, full_depth: bool) -> Vec<Frame> {
        let entry = self.entry().filter(|_| !full_depth);
        let calls = &self.calls[..entry.unwrap_or(self.calls.len())];
        let frames =
            |calls: &[Call]| calls.iter().map(|call| call.frame.clone()).collect::<Vec<_>>();
        let mut shown = match calls
            .iter()
            .rposition(|call| call.owner == Owner::Python)
            .filter(|_| !script.is_empty())
        {
            Some(last) => [
                frames(&calls[..if full_depth { last + 1 } else { 0 }]),
                script,
                frames(&calls[last + 1..]),
            ]
            .concat(),
            None if full_depth => frames(calls),
            None => frames(
                &calls[calls.iter().position(|call| call.frame.function == "main").unwrap_or(0)..],
            ),
        };
        shown.extend(entry.and(self.entry_name()).map(Frame::named));
        shown
    }

    /// The innermost call in the program's own code that has a source line, or else the innermost without
    /// one.
    pub fn place(&self, script: Vec<Frame>) -> Option<Frame> {
        let outside = &self.calls[..self.entry().unwrap_or(self.calls.len())];
        let after_script = outside
            .iter()
            .rposition(|call| call.owner == Owner::Python)
            .filter(|_| !script.is_empty());
        let own =
            outside[after_script.unwrap_or(0)..].iter().filter(|call| call.owner == Owner::Program);
        let frames: Vec<_> = script.into_iter().chain(own.map(|call| call.frame.clone())).collect();
        frames.iter().rfind(|frame| frame.line.is_some()).or(frames.last()).cloned()
    }
}

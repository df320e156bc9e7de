//! The programs and libraries of the ranks. Ranks share them, so each is read once, through the first
//! process that has it, and only as far as a question needs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};
use flux_pmix_core::inspection::Frame;
use flux_pmix_inspect::maps::{Maps, is_torch};

use crate::libdw::Libdw;
use crate::memory::Memory;
use crate::owner::Owner;
use crate::process::{Module, Process};
use crate::symbols::{self, Function};

/// The helper may last for days, so each cache starts anew at these sizes.
const MOST_FILES: usize = 256;
const MOST_ADDRESSES: usize = 20_000;

/// By path and inode, as a job script may build a program anew.
#[derive(Default)]
pub struct Files(RefCell<HashMap<(String, u64), Rc<File>>>);

struct File {
    libdw: &'static Libdw,
    module: Module,
    owner: Owner,
    functions: RefCell<HashMap<u64, Option<Function>>>,
    frames: RefCell<HashMap<u64, Vec<Frame>>>,
}

/// A process that is open for questions.
pub struct Target {
    pub pid: i32,
    pub process: Rc<Process>,
    pub memory: Memory,
    pub maps: Maps,
    executable: String,
    libdw: &'static Libdw,
    files: Rc<Files>,
}

/// An address within a file.
#[derive(Clone)]
pub struct Code {
    file: Rc<File>,
    /// Where this process has the file.
    start: u64,
    offset: u64,
}

impl Target {
    pub fn open(libdw: &'static Libdw, files: Rc<Files>, pid: i32, memory: Memory) -> Result<Self> {
        let executable = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let (executable, maps) =
            (executable.display().to_string(), Maps::of(pid).context("it has just ended")?);
        Ok(Self { pid, process: Process::new(libdw, pid)?, memory, maps, executable, libdw, files })
    }

    pub fn code_at(&self, address: u64) -> Option<Code> {
        let module = self.process.module_at(address)?;
        let (start, mut files) = (module.start, self.files.0.borrow_mut());
        let inode =
            self.maps.0.iter().find(|file| file.path == module.path).map_or(0, |file| file.inode);
        if files.len() >= MOST_FILES {
            files.clear();
        }
        let file = files.entry((module.path.clone(), inode)).or_insert_with(|| {
            let owner = Owner::of_file(&module.path, module.path == self.executable);
            let (functions, frames) = Default::default();
            Rc::new(File { libdw: self.libdw, module, owner, functions, frames })
        });
        Some(Code { file: file.clone(), start, offset: address - start })
    }
}

fn cached<T: Clone>(cache: &RefCell<HashMap<u64, T>>, offset: u64, find: impl FnOnce() -> T) -> T {
    let mut cache = cache.borrow_mut();
    if cache.len() >= MOST_ADDRESSES {
        cache.clear();
    }
    cache.entry(offset).or_insert_with(find).clone()
}

impl Code {
    pub fn file_name(&self) -> &str {
        self.file.module.file_name()
    }

    pub fn is_in_file_of(&self, other: &Self) -> bool {
        self.start == other.start
    }

    fn function(&self) -> Option<Function> {
        let File { libdw, module, functions, .. } = &*self.file;
        cached(functions, self.offset, || symbols::function_at(libdw, module, self.offset))
    }

    pub fn symbol(&self) -> Option<String> {
        self.function().map(|function| function.symbol)
    }

    /// The addresses of the function that this is in.
    pub fn extent(&self) -> Option<Range<u64>> {
        self.function().map(|Function { code, .. }| {
            self.start + code.start..self.start.saturating_add(code.end)
        })
    }

    /// The function, and then those that were inlined into it, with their source lines.
    pub fn frames(&self) -> Vec<Frame> {
        let File { libdw, module, frames, .. } = &*self.file;
        cached(frames, self.offset, || symbols::calls_at(libdw, module, self.offset))
    }

    pub fn owner(&self) -> Owner {
        match self.file.owner {
            owner @ (Owner::Communication | Owner::Python) => owner,
            Owner::Runtime if !is_torch(self.file_name()) => Owner::Runtime,
            owner => owner.of_function(&self.symbol().unwrap_or_default()),
        }
    }
}

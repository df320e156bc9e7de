//! The libraries that an ELF file needs, found where the loader would find them for a job.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use elf::endian::NativeEndian;
use elf::file::Class;
use elf::{ElfStream, abi};
use libloading::os::unix::{self, RTLD_LAZY, RTLD_LOCAL};

/// The job's environment.
pub(crate) type Variables = BTreeMap<String, String>;

pub(crate) fn directories<'a>(
    variables: &'a Variables,
    name: &str,
) -> impl Iterator<Item = PathBuf> + use<'a> {
    let list = variables.get(name).map_or("", String::as_str);
    list.split(':').filter(|dir| !dir.is_empty()).map(PathBuf::from)
}

/// Where glibc looks after its cache.
const DEFAULT_DIRECTORIES: [&str; 4] = ["/lib64", "/usr/lib64", "/lib", "/usr/lib"];

/// A library that a file needs, directly or through others.
pub(crate) struct Needed {
    pub name: String,
    /// `None` if the loader would not find it either.
    pub path: Option<PathBuf>,
    /// Whether it is the system's copy, which any process finds by its name.
    pub in_system: bool,
}

/// An iterator over the libraries that a file needs. It yields each once, in the loader's breadth-first
/// order, and reads a library's file only when it gets there.
pub(crate) struct Dependencies {
    library_path: Vec<PathBuf>,
    /// Names still to find, each with the directories to search and the RPATH that it inherits.
    queue: VecDeque<(String, Vec<PathBuf>, Vec<PathBuf>)>,
    seen: HashSet<String>,
    cache: OnceCell<Vec<u8>>,
}

impl Dependencies {
    pub fn of(file: &Path, variables: &Variables) -> Self {
        let mut dependencies = Self {
            library_path: directories(variables, "LD_LIBRARY_PATH").collect(),
            queue: VecDeque::new(),
            seen: HashSet::new(),
            cache: OnceCell::new(),
        };
        if let Some(links) = file.canonicalize().ok().as_deref().and_then(Links::of) {
            dependencies.follow(links, Vec::new());
        }
        dependencies
    }

    /// Like `find`, but once a wanted name is in the queue, the libraries ahead of it are skipped unread.
    /// They do not affect where that name is looked for.
    pub fn find_named(mut self, is_wanted: impl Fn(&str) -> bool) -> Option<Needed> {
        loop {
            if let Some(place) = self.queue.iter().position(|(name, ..)| is_wanted(name)) {
                self.queue.drain(..place);
                return self.next();
            }
            self.next()?;
        }
    }

    fn follow(&mut self, links: Links, inherited_rpath: Vec<PathBuf>) {
        let rpath = [links.rpath, inherited_rpath].concat();
        let first = if links.runpath.is_empty() { &rpath[..] } else { &[] };
        let search = [first, &self.library_path, &links.runpath].concat();
        for name in links.needed {
            if self.seen.insert(name.clone()) {
                self.queue.push_back((name, search.clone(), rpath.clone()));
            }
        }
    }

    /// glibc's cache holds the path of each of the system's libraries as a C string.
    fn in_system(&self, name: &str) -> impl Iterator<Item = PathBuf> {
        let cache = self.cache.get_or_init(|| fs::read("/etc/ld.so.cache").unwrap_or_default());
        let ending = format!("/{name}");
        let cached = cache.split(|&byte| byte == 0).filter(move |s| s.ends_with(ending.as_bytes()));
        let defaults = DEFAULT_DIRECTORIES.map(|dir| Path::new(dir).join(name));
        cached.map(|path| PathBuf::from(OsStr::from_bytes(path))).chain(defaults)
    }
}

impl Iterator for Dependencies {
    type Item = Needed;

    fn next(&mut self) -> Option<Needed> {
        let (name, search, rpath) = self.queue.pop_front()?;
        let open = |path: PathBuf| Some((Links::of(&path)?, path));
        let outside = search.iter().map(|dir| dir.join(&name)).find_map(open);
        let in_system = outside.is_none();
        let (links, path) = outside.or_else(|| self.in_system(&name).find_map(open)).unzip();
        if let Some(links) = links {
            self.follow(links, rpath);
        }
        Some(Needed { name, path, in_system })
    }
}

/// Loads what `library` needs from outside the system's directories, so that loading it then finds
/// those by name. The loader itself knows only the LD_LIBRARY_PATH that this process began with.
pub fn preload_needs_of(library: &Path, variables: &Variables) {
    if directories(variables, "LD_LIBRARY_PATH").next().is_none() {
        return;
    }
    let load = |file: &OsStr, flags| {
        // SAFETY: this runs initializers that loading `library` with the job's variables would run.
        unsafe { unix::Library::open(Some(file), flags | RTLD_LAZY | RTLD_LOCAL) }.is_ok()
    };
    let mut missing: Vec<_> = Dependencies::of(library, variables)
        .filter(|needed| !needed.in_system && !load(needed.name.as_ref(), libc::RTLD_NOLOAD))
        .filter_map(|needed| needed.path)
        .collect();
    // Each pass loads the libraries whose own needs are met. If any remain, the error from loading
    // `library` will name what is missing.
    missing.reverse();
    for _ in 0..missing.len() {
        missing.retain(|path| !load(path.as_ref(), libc::RTLD_NODELETE));
    }
}

/// Whether a library exports a symbol.
pub(crate) fn defines(library: &Path, symbol: &str) -> bool {
    let search = || {
        let mut elf = open(library)?;
        let (symbols, names) = elf.dynamic_symbol_table().ok()??;
        let mut defined = symbols.iter().filter(|entry| !entry.is_undefined());
        defined.find(|entry| names.get(entry.st_name as usize).is_ok_and(|name| name == symbol))
    };
    search().is_some()
}

/// `None` for what is no ELF file, or is one of another word size.
fn open(file: &Path) -> Option<ElfStream<NativeEndian, File>> {
    // Opening a FIFO would block.
    if !file.is_file() {
        return None;
    }
    let elf = ElfStream::open_stream(File::open(file).ok()?).ok()?;
    ((elf.ehdr.class == Class::ELF64) == cfg!(target_pointer_width = "64")).then_some(elf)
}

/// The dynamic section of an ELF file.
#[derive(Default)]
struct Links {
    needed: Vec<String>,
    rpath: Vec<PathBuf>,
    runpath: Vec<PathBuf>,
}

impl Links {
    fn of(file: &Path) -> Option<Self> {
        let mut elf = open(file)?;
        let entries: Vec<_> = elf.dynamic().ok()??.iter().collect();
        let header = *elf.section_header_by_name(".dynstr").ok()??;
        let strings = elf.section_data_as_strtab(&header).ok()?;
        let origin = file.parent()?.to_str()?;
        let expand = |dir: &str| dir.replace("${ORIGIN}", origin).replace("$ORIGIN", origin).into();

        let mut links = Self::default();
        for entry in entries {
            let text = || strings.get(entry.d_val() as usize).ok();
            match entry.d_tag {
                abi::DT_NEEDED => links.needed.push(text()?.to_owned()),
                abi::DT_RPATH => links.rpath = text()?.split(':').map(expand).collect(),
                abi::DT_RUNPATH => links.runpath = text()?.split(':').map(expand).collect(),
                _ => {}
            }
        }
        Some(links)
    }
}

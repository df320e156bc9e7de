//! Choosing which libpmix serves a job.
//!
//! MPI Sessions work only when server and ranks use one series of OpenPMIx, so the best choice is
//! the very library that the job's Open MPI loads.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};

use elf::endian::NativeEndian;
use elf::{ElfStream, abi};

/// The job's environment.
type Variables = BTreeMap<String, String>;

const SONAME: &str = "libpmix.so.2";

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// For `dlopen`: a path, or a bare name for the system's loader to find.
    pub path: PathBuf,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    Option,
    OpenMpi(PathBuf),
    Configured,
    System,
}

impl Choice {
    /// Where the vendored library is installed. Left to itself, it would look for its components
    /// where it was built, which anyone may own by now.
    pub(crate) fn moved_to(&self) -> Option<&Path> {
        self.path
            .ancestors()
            .nth(2)
            .filter(|_| cfg!(feature = "vendored") && self.reason == Reason::Configured)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Option => f.write_str("named by pmix.library"),
            Self::OpenMpi(program) => write!(f, "used by {}", program.display()),
            Self::Configured => f.write_str("named at configure time"),
            Self::System => f.write_str("the system's"),
        }
    }
}

pub fn choose(named: Option<&Path>, variables: &Variables) -> Choice {
    let named = named.map(|path| (in_prefix(path), Reason::Option));
    let (path, reason) = named
        .or_else(|| {
            let program = open_mpi(variables)?;
            Some((used_by(&program, variables)?, Reason::OpenMpi(program)))
        })
        .or_else(|| {
            let path = option_env!("FLUX_PMIX_PREFIX").filter(|path| !path.is_empty())?;
            Some((in_prefix(Path::new(path)), Reason::Configured))
        })
        .unwrap_or((SONAME.into(), Reason::System));
    Choice { path, reason }
}

/// People name an installation's directory as readily as the library itself.
fn in_prefix(path: &Path) -> PathBuf {
    let mut inside = ["", "lib", "lib64"].iter().map(|dir| path.join(dir).join(SONAME));
    inside.find(|file| file.is_file()).unwrap_or_else(|| path.to_owned())
}

/// The `ompi_info` on the job's PATH: unlike `mpirun`, only Open MPI has one, and it links libmpi.
pub fn open_mpi(variables: &Variables) -> Option<PathBuf> {
    directories(variables, "PATH").map(|dir| dir.join("ompi_info")).find(|file| file.is_file())
}

fn directories<'a>(variables: &'a Variables, name: &str) -> impl Iterator<Item = PathBuf> + 'a {
    let list = variables.get(name).map_or("", String::as_str);
    list.split(':').filter(|dir| !dir.is_empty()).map(PathBuf::from)
}

/// Follows the program's links to Open MPI's libraries, and theirs to libpmix, as the loader would.
fn used_by(program: &Path, variables: &Variables) -> Option<PathBuf> {
    let mut queue = VecDeque::from([(program.canonicalize().ok()?, Vec::new())]);
    let mut seen = HashSet::new();
    while let Some((file, mut rpath)) = queue.pop_front() {
        let Some(links) = Links::of(&file) else { continue };
        rpath.splice(0..0, links.rpath);
        let mut search = if links.runpath.is_empty() { rpath.clone() } else { Vec::new() };
        search.extend(directories(variables, "LD_LIBRARY_PATH").chain(links.runpath));
        for name in links.needed {
            let find = || search.iter().find_map(|dir| dir.join(&name).canonicalize().ok());
            if name == SONAME {
                return Some(find().unwrap_or(SONAME.into()));
            }
            let ours = name.starts_with("libmpi.") || name.starts_with("libopen-");
            if ours && seen.insert(name.clone()) {
                queue.extend(find().map(|library| (library, rpath.clone())));
            }
        }
    }
    None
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
        let mut elf = ElfStream::<NativeEndian, _>::open_stream(File::open(file).ok()?).ok()?;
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

/// This process's own environment.
pub fn own_variables() -> Variables {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

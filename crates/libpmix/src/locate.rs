//! Choosing which libpmix serves a job.
//!
//! MPI Sessions work only when server and ranks use one series of OpenPMIx, so the best choice is
//! the very library that the job's Open MPI loads.

use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::links::{self, Dependencies, Variables, directories};

/// How many words of a command may be wrappers and their options, as in `numactl -l ./app`.
const WRAPPER_WORDS: usize = 16;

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
    /// A spawned job exchanges data with its parent, so both must use the same series of OpenPMIx.
    Parent,
}

impl Choice {
    /// Where the vendored library is installed. Left to itself, it would look for its components
    /// where it was built, which anyone may own by now.
    pub(crate) fn vendored_prefix(&self) -> Option<&Path> {
        if cfg!(feature = "vendored") && configured().is_some_and(|path| path == self.path) {
            self.path.ancestors().nth(2)
        } else {
            None
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Option => f.write_str("named by pmix.library"),
            Self::OpenMpi(program) => write!(f, "used by {}", program.display()),
            Self::Configured => f.write_str("named at configure time"),
            Self::System => f.write_str("the system's"),
            Self::Parent => f.write_str("that of the job which spawned this one"),
        }
    }
}

pub fn choose(named: Option<&Path>, variables: &Variables) -> Choice {
    choose_for(&[], named, variables)
}

/// The choice for a job that runs `programs`. A libpmix that they link is preferred to that of the Open MPI
/// on PATH.
pub fn choose_for(programs: &[PathBuf], named: Option<&Path>, variables: &Variables) -> Choice {
    let named = named.map(|path| (in_prefix(path), Reason::Option));
    let (path, reason) = named
        .or_else(|| {
            let beside = programs.iter().filter_map(|program| open_mpi_beside(program, variables));
            let mut witnesses = programs.iter().cloned().chain(beside).chain(open_mpi(variables));
            witnesses.find_map(|file| Some((used_by(&file, variables)?, Reason::OpenMpi(file))))
        })
        .or_else(|| Some((configured()?, Reason::Configured)))
        .unwrap_or_else(|| {
            let mut files = directories(variables, "LD_LIBRARY_PATH").map(|dir| dir.join(SONAME));
            (files.find(|file| can_serve(file)).unwrap_or(SONAME.into()), Reason::System)
        });
    Choice { path, reason }
}

/// The executable files among a command's first words: its program, and what that may start.
pub fn programs_in(argv: &[String], cwd: &Path, variables: &Variables) -> Vec<PathBuf> {
    argv.iter().take(WRAPPER_WORDS).filter_map(|word| executable(word, cwd, variables)).collect()
}

/// The file that `execvp` would run for this word.
pub fn executable(word: &str, cwd: &Path, variables: &Variables) -> Option<PathBuf> {
    let runs = |file: &PathBuf| {
        file.metadata().is_ok_and(|data| data.is_file() && data.permissions().mode() & 0o111 != 0)
    };
    if word.contains('/') {
        return Some(cwd.join(word).components().collect()).filter(runs);
    }
    directories(variables, "PATH").map(|dir| cwd.join(dir).join(word)).find(runs)
}

/// The file of the library that `program` links and whose name starts with `name`.
pub fn linked_by(program: &Path, name: &str, variables: &Variables) -> Option<PathBuf> {
    Dependencies::of(program, variables).find_named(|needed| needed.starts_with(name))?.path
}

/// An Open MPI that can boot through our server.
#[derive(Clone, Copy, PartialEq)]
pub enum OpenMpi {
    /// It has dropped libopen-rte along with PMI-1, and kept the name of libmpi.
    FiveOrLater,
    /// It was built for a libpmix outside it, as Debian's and Spack's are, and that is 4.2 or later.
    FourWithRecentPmix,
}

/// Which of those a program links. libmpi must be there, as Open MPI 5's mpirun links libopen-pal alone.
pub fn open_mpi_of(program: &Path, variables: &Variables) -> Option<OpenMpi> {
    let needs: Vec<_> = Dependencies::of(program, variables).collect();
    let linked = |prefix| needs.iter().find(|needed| needed.name.starts_with(prefix));
    let open_pal = linked("libmpi").and(linked("libopen-pal."))?;
    if linked("libopen-rte.").is_none() {
        return Some(OpenMpi::FiveOrLater);
    }
    // The component for PMIx is within libopen-pal, or in Open MPI's usual directory, or in Debian's.
    let open_pal = open_pal.path.as_ref()?;
    let components = ["openmpi", "openmpi/lib/openmpi3"]
        .map(|dir| open_pal.with_file_name(dir).join("mca_pmix_ext3x.so"));
    let mut users = [open_pal].into_iter().chain(&components);
    users.any(|file| used_by(file, variables).is_some()).then_some(OpenMpi::FourWithRecentPmix)
}

pub fn links_open_mpi_5(program: &Path, variables: &Variables) -> bool {
    open_mpi_of(program, variables) == Some(OpenMpi::FiveOrLater)
}

fn configured() -> Option<PathBuf> {
    let path = option_env!("FLUX_PMIX_PREFIX").filter(|path| !path.is_empty())?;
    Some(in_prefix(Path::new(path)))
}

/// The libpmix in an installation's directory, or else `path` itself, as users name either.
fn in_prefix(path: &Path) -> PathBuf {
    let mut inside = ["", "lib", "lib64"].iter().map(|dir| path.join(dir).join(SONAME));
    inside.find(|file| file.is_file()).unwrap_or_else(|| path.to_owned())
}

/// The `ompi_info` on the job's PATH: unlike `mpirun`, only Open MPI has one, and it links libmpi.
pub fn open_mpi(variables: &Variables) -> Option<PathBuf> {
    directories(variables, "PATH").map(|dir| dir.join("ompi_info")).find(|file| file.is_file())
}

/// The `ompi_info` in the directory of a program that is not on PATH. An interpreter links no MPI, but one
/// that is run from such a directory, as in a conda environment that is not activated, most likely loads
/// the MPI installed with it.
fn open_mpi_beside(program: &Path, variables: &Variables) -> Option<PathBuf> {
    let home = program.parent()?;
    let file = home.join("ompi_info");
    (file.is_file() && directories(variables, "PATH").all(|dir| dir != home)).then_some(file)
}

/// The libpmix that the program loads, unless that is too old to serve.
fn used_by(program: &Path, variables: &Variables) -> Option<PathBuf> {
    let libpmix = Dependencies::of(program, variables).find_named(|needed| needed == SONAME)?;
    let path = libpmix.path.filter(|path| can_serve(path))?;
    if libpmix.in_system { Some(SONAME.into()) } else { path.canonicalize().ok() }
}

/// Whether a libpmix is OpenPMIx 4.2 or later. A library cannot be unloaded, so this does not load it, but
/// looks in its file for a function that 4.2 added.
pub fn can_serve(libpmix: &Path) -> bool {
    links::defines(libpmix, "PMIx_Value_destruct")
}

/// This process's own environment.
pub fn own_variables() -> Variables {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

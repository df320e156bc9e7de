//! Whose code a file holds.

use flux_pmix_inspect::maps::{is_interface, is_python, is_torch};

/// The prefixes of the file names of the inner parts of communication libraries.
const COMMUNICATION: [&str; 7] =
    ["libopen-pal", "libopen-rte", "libopen_mpi", "libpmix", "mca_", "libmca_common", "libgloo"];

/// The prefixes of runtime libraries and drivers. They call no MPI unless the program's own code is on the
/// stack too, and MPI runs none of the program's code through them.
#[rustfmt::skip]
const RUNTIMES: [&str; 37] = [
    "libc.", "libc-", "libm.", "libm-", "libpthread", "librt", "libdl", "ld-linux", "[vdso", "libgcc_s", "libstdc++",
    "libgfortran", "libevent", "libucs", "libuct", "libucp", "libucm", "libucc", "libfabric", "libpsm", "libibverbs",
    "librdmacm", "libmlx", "libefa", "libcxi", "libxpmem", "libpmi.", "libpmi2", "libgomp", "libomp", "libiomp",
    "libopenblas", "libscipy_openblas", "libcuda.", "libhsa-runtime", "libamdhip", "libc10",
];

/// The prefixes of libraries that communicate for their callers. A user wants the line that calls them.
#[rustfmt::skip]
const PACKAGES: [&str; 24] = [
    "libhdf5", "libnetcdf", "libpnetcdf", "libadios", "libpetsc", "libslepc", "libHYPRE", "libscalapack",
    "libelpa", "libmkl", "libfftw", "libsuperlu", "libdmumps", "libzmumps", "libparmetis", "libptscotch",
    "libsundials", "libteuchos", "libtpetra", "libboost", "libcaf_", "libdarshan", "libscorep", "libmpiP",
];

/// Python's packages of that kind.
const PYTHON_PACKAGES: [&str; 8] = [
    "torch",
    "mpi4py",
    "h5py",
    "petsc4py",
    "netCDF4",
    "lightning",
    "pytorch_lightning",
    "deepspeed",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    /// The executable, or code in no file.
    Program,
    /// A shared library that we do not know: the user's own, or a plugin of MPI's.
    Library,
    /// A library that is known not to be the user's own.
    Package,
    /// A function with the name of one of MPI's, as a profiler has.
    ProfilingLayer,
    Communication,
    Runtime,
    /// The interpreter or mpi4py. Their C frames say little, so the script's frames are shown instead.
    Python,
}

impl Owner {
    pub fn of_file(path: &str, is_executable: bool) -> Self {
        let name = path.rsplit('/').next().unwrap_or(path);
        let is_among = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        if is_python(name) || path.contains("/mpi4py/") {
            Self::Python
        } else if is_executable {
            Self::Program
        } else if is_interface(name) || is_among(&COMMUNICATION) {
            Self::Communication
        } else if is_among(&RUNTIMES) || is_torch(name) || name.ends_with("-fi.so") {
            Self::Runtime
        } else if is_among(&PACKAGES) || is_installed(path) {
            Self::Package
        } else {
            Self::Library
        }
    }

    /// The owner of a function in a file of this owner. `symbol` is the function's mangled name.
    pub fn of_function(self, symbol: &str) -> Self {
        let is_of_mpi = |start| symbol.starts_with(start) && symbol.contains(char::is_lowercase);
        let namespace = symbol.trim_start_matches("_ZNK").trim_start_matches("_ZN");
        match self {
            Self::Runtime if namespace.starts_with("4c10d") || namespace.starts_with("4gloo") => {
                Self::Communication
            }
            Self::Program if symbol == "_start" => Self::Runtime,
            // In a program that has MPI linked in, the symbol table prefers the profiling names.
            Self::Program | Self::Library | Self::Package if is_of_mpi("PMPI_") => {
                Self::Communication
            }
            Self::Program | Self::Library | Self::Package if is_of_mpi("MPI_") => {
                Self::ProfilingLayer
            }
            owner => owner,
        }
    }

    /// Whether such code may call MPI of its own accord.
    pub fn is_of_program(self) -> bool {
        !matches!(self, Self::Communication | Self::Runtime)
    }
}

/// Whether a library, a header or a Python module is in a place where packages are installed.
fn is_installed(path: &str) -> bool {
    ["/usr/lib", "/lib/", "/lib64/", "/usr/include/"].iter().any(|start| path.starts_with(start))
        || ["/site-packages/", "/dist-packages/", "/lib/python3", "/include/c++/"]
            .iter()
            .any(|part| path.contains(part))
}

/// How likely a source file is the user's own. An application may be installed as a package too.
pub fn familiarity(source: &str) -> u8 {
    match source.split_once("-packages/").map(|(_, rest)| rest.split('/').next().unwrap_or(rest)) {
        Some(package) if PYTHON_PACKAGES.contains(&package) => 0,
        Some(_) => 1,
        None if is_installed(source) || source.starts_with('<') => 0,
        None => 2,
    }
}

//! The files that a process has loaded, and which of them are for communication.

use std::ops::Range;
use std::{fs, io};

/// The prefixes of the file names of the libraries that a program links to call MPI, OpenSHMEM or NCCL.
/// A bare "libmpi" would also match profilers, such as libmpiP.
const INTERFACES: [&str; 8] = [
    "libmpi.",
    "libmpi_",
    "libmpich",
    "libmpifort",
    "libmpicxx",
    "liboshmem",
    "libnccl.",
    "librccl.",
];

/// Whether this is the name of a library whose functions programs call to communicate.
pub fn is_interface(file_name: &str) -> bool {
    INTERFACES.iter().any(|start| file_name.starts_with(start))
}

/// Whether this is the name of a library of PyTorch, of which `torch.distributed` is one part.
pub fn is_torch(file_name: &str) -> bool {
    file_name.starts_with("libtorch")
}

pub fn is_python(file_name: &str) -> bool {
    file_name.starts_with("python") || file_name.starts_with("libpython")
}

/// The files of which a process has mapped code. A debugger maps its program's libraries only to read them.
pub struct Maps(pub Vec<LoadedFile>);

pub struct LoadedFile {
    pub path: String,
    pub inode: u64,
    /// The address of the file's first byte.
    pub start: u64,
    pub code: Range<u64>,
}

impl LoadedFile {
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

impl Maps {
    pub fn of(pid: i32) -> io::Result<Self> {
        Ok(Self::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/maps"))?)))
    }

    /// A line is `START-END ACCESS OFFSET DEVICE INODE PATH`.
    fn parse(text: &str) -> Self {
        let (mut files, mut first) = (Vec::new(), None);
        let mut read_line = |line: &str| {
            let hex = |word| u64::from_str_radix(word, 16).ok();
            let (fields, path) = line.split_at(line.find('/')?);
            let mut fields = fields.split(' ');
            let ((start, end), access) = (fields.next()?.split_once('-')?, fields.next()?);
            let (code, offset) = (hex(start)?..hex(end)?, hex(fields.next()?)?);
            let inode = fields.nth(1)?.parse().ok()?;
            if offset == 0 {
                first = Some((inode, code.start));
            }
            let (_, start) = first.filter(|&(known, _)| known == inode && access.contains('x'))?;
            Some(LoadedFile { path: path.to_owned(), inode, start, code })
        };
        files.extend(text.lines().filter_map(&mut read_line));
        Self(files)
    }

    /// The first file whose name begins with `start`.
    pub fn find(&self, start: &str) -> Option<&LoadedFile> {
        self.0.iter().find(|file| file.name().starts_with(start))
    }
}

/// What matters to us of the files that a process has loaded.
#[derive(Clone, Default, PartialEq)]
pub struct Libraries {
    /// Where the code of each of its [`INTERFACES`] is.
    pub interfaces: Vec<Range<u64>>,
    pub has_mpi: bool,
    pub has_open_mpi: bool,
    pub has_torch: bool,
    pub has_pmix: bool,
    pub has_python: bool,
    pub is_under_valgrind: bool,
}

impl Libraries {
    pub fn in_maps(maps: &Maps) -> Self {
        let has = |matches: fn(&str) -> bool| maps.0.iter().any(|file| matches(file.name()));
        let interfaces = maps.0.iter().filter(|file| is_interface(file.name()));
        let has_mpi = has(|name| is_interface(name) && name.starts_with("libmpi"));
        Self {
            interfaces: interfaces.map(|file| file.code.clone()).collect(),
            has_mpi,
            has_open_mpi: has_mpi && maps.find("libopen-pal").is_some(),
            has_torch: has(is_torch),
            has_pmix: maps.find("libpmix").is_some(),
            has_python: has(is_python),
            is_under_valgrind: maps.find("vgpreload_core").is_some(),
        }
    }

    pub fn communicates(&self) -> bool {
        self.has_torch || !self.interfaces.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_library_that_is_loaded_to_run_counts() {
        let maps = |name: &str, access: &str| {
            Maps::parse(&format!(
                "1000-2000 r--p 00000000 fe:00 7     /my lib/{name}\n\
                 2000-5000 {access} 00001000 fe:00 7     /my lib/{name}\n\
                 6000-7000 rw-p 00000000 00:00 0 \n"
            ))
        };
        let loaded = maps("libmpi.so.12 (deleted)", "r-xp");
        let file = loaded.find("libmpi.so").unwrap();
        assert_eq!((file.start, file.code.clone()), (0x1000, 0x2000..0x5000));
        assert!(Libraries::in_maps(&loaded).communicates());
        assert!(!Libraries::in_maps(&maps("libmpi.so.12", "r--p")).communicates());
        assert!(!Libraries::in_maps(&maps("libmpiP.so", "r-xp")).communicates());
    }
}

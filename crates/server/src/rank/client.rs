//! The process behind a connection to the server, and the libraries that it has loaded.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use flux_pmix_core::job::Variables;
use flux_pmix_inspect::processes::{family_of, numbers_in};

pub struct ClientProcess {
    dir: PathBuf,
    files: Vec<PathBuf>,
}

fn holds_socket(pid: i32, inode: u64) -> bool {
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let mut descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|file| file == socket))
}

/// The command line of the process that holds the socket with this inode, if that is a rank's own
/// process or descends from it.
pub fn arguments(inode: u64, rank_pid: i32) -> Option<Vec<u8>> {
    let pid = family_of(rank_pid).find(|&pid| holds_socket(pid, inode))?;
    // A process that is exiting has none.
    fs::read(format!("/proc/{pid}/cmdline")).ok().filter(|words| !words.is_empty())
}

impl ClientProcess {
    /// Finds the process that holds the socket with this inode. The `likely` process ids are tried first.
    pub fn find(inode: u64, likely: impl Iterator<Item = i32>) -> Option<Self> {
        let newest_first = std::iter::once_with(|| numbers_in("/proc").into_iter().rev()).flatten();
        let pid = likely.chain(newest_first).find(|&pid| holds_socket(pid, inode))?;
        let dir = PathBuf::from(format!("/proc/{pid}"));
        let maps = fs::read(dir.join("maps")).ok()?;
        let maps = String::from_utf8_lossy(&maps);
        let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
        let mut files: Vec<_> = paths.map(PathBuf::from).collect();
        files.dedup();
        Some(Self { dir, files })
    }

    /// The loaded file whose name starts with `name`, by its path as the process sees it.
    pub fn library(&self, name: &str) -> Option<&Path> {
        let is_named = |file: &&Path| {
            file.file_name().is_some_and(|own| own.as_encoded_bytes().starts_with(name.as_bytes()))
        };
        self.files.iter().map(PathBuf::as_path).find(is_named)
    }

    /// A program that has not loaded libpmix has it linked in, and perhaps an MPI with it.
    pub fn may_use_mpi(&self) -> bool {
        ["libmpi", "libopen-pal"].iter().any(|name| self.library(name).is_some())
            || self.library("libpmix").is_none()
    }

    /// Whether a path leads to the same file for the process as for us. In a container it may not.
    pub fn shares(&self, file: &Path) -> bool {
        let identity = |path: &Path| fs::metadata(path).ok().map(|data| (data.dev(), data.ino()));
        let theirs = self.dir.join("root").join(file.strip_prefix("/").unwrap_or(file));
        identity(file).is_some_and(|ours| Some(ours) == identity(&theirs))
    }

    pub fn program(&self) -> PathBuf {
        fs::read_link(self.dir.join("exe")).unwrap_or_else(|_| self.dir.clone())
    }

    /// The environment that the process was started with, after all wrappers.
    pub fn variables(&self) -> Variables {
        let entries = fs::read(self.dir.join("environ")).unwrap_or_default();
        let entries = String::from_utf8_lossy(&entries);
        let pairs = entries.split('\0').filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }
}

//! Writes the ranks' output where the user wants it, with its labels. Every launcher uses this.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use flux_pmix_core::job::{Rank, Stream};
use flux_pmix_flux::transfer::output::Frame;

use super::inherited::write_all;

/// A large job has more ranks than we may have open files.
const MAX_OPEN_FILES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputOptions {
    pub label: Option<Label>,
    pub timestamp: bool,
    /// Whether the ranks' errors go to standard output.
    pub merge: bool,
    pub files: Option<Files>,
    /// Whether what goes to the files goes nowhere else.
    pub no_copy: bool,
    /// Whether the start of a line is written without waiting for its end.
    pub raw: bool,
    /// How many writes to a closed pipe are dropped before one fails.
    pub closed_writes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Label {
    /// `[1,3]<stdout>: `
    Tag,
    /// `[3]<stdout>: `
    Rank,
    /// `[3] `
    Hydra,
    /// `3: `
    Flux,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Files {
    /// `NAME.JOB.RANK.out`
    Named(PathBuf),
    /// `DIRECTORY/JOB/rank.RANK/stdout`
    InDirectory(PathBuf),
}

pub struct OutputWriter {
    options: OutputOptions,
    ranks: u32,
    files: HashMap<PathBuf, File>,
    /// The streams whose last line has no newline yet, by rank and whether the stream is stdout.
    within_line: HashSet<(Rank, bool)>,
}

impl OutputOptions {
    /// Reads the value of mpirun's `--output`.
    pub fn read(&mut self, directives: &str) -> Result<()> {
        for word in directives.split([',', ':']).filter(|word| !word.trim().is_empty()) {
            let (name, path) = word.split_once('=').unwrap_or((word, ""));
            match (name.trim().to_lowercase().as_str(), path) {
                ("tag", "") => self.label = Some(Label::Tag),
                ("rank", "") => self.label = Some(Label::Rank),
                ("timestamp", "") => self.timestamp = true,
                ("merge" | "merge-stderr-to-stdout", "") => self.merge = true,
                ("nocopy", "") => self.no_copy = true,
                ("copy", "") => self.no_copy = false,
                ("raw", "") => self.raw = true,
                ("file" | "filename", path) if !path.is_empty() => {
                    self.files = Some(Files::Named(path.into()))
                }
                ("dir" | "directory", path) if !path.is_empty() => {
                    self.files = Some(Files::InDirectory(path.into()))
                }
                _ => bail!(
                    "{word} is not supported; use tag, rank, timestamp, merge, raw, file=FILE or dir=DIR"
                ),
            }
        }
        Ok(())
    }
}

/// Whether a write has failed because nobody reads any more.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

impl OutputWriter {
    /// Fails at once if the directory for the output files cannot be created.
    pub fn new(options: OutputOptions, ranks: u32) -> Result<Self> {
        let dir = match &options.files {
            Some(Files::Named(name)) => name.parent(),
            Some(Files::InDirectory(dir)) => Some(dir.as_path()),
            None => None,
        };
        if let Some(dir) = dir {
            fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        }
        Ok(Self { options, ranks, files: HashMap::new(), within_line: HashSet::new() })
    }

    pub fn write(&mut self, Frame { rank, stream, bytes }: &Frame) -> Result<()> {
        let labelled = self.labelled(*rank, *stream, bytes);
        let bytes = labelled.as_deref().unwrap_or(bytes);
        let stream = if self.options.merge { Stream::Stdout } else { *stream };
        if let Some(path) = self.path_of(*rank, stream) {
            self.append(path.clone(), bytes)
                .with_context(|| format!("cannot write {}", path.display()))?;
            if self.options.no_copy {
                return Ok(());
            }
        }
        let written = match stream {
            Stream::Stdout => write_all(io::stdout(), bytes),
            Stream::Stderr => write_all(io::stderr(), bytes),
        };
        match written {
            Err(error)
                if error.kind() == ErrorKind::BrokenPipe && self.options.closed_writes > 0 =>
            {
                self.options.closed_writes -= 1;
                Ok(())
            }
            written => written.with_context(|| format!("cannot write to {}", name_of(stream))),
        }
    }

    /// `None` if lines get no label.
    fn labelled(&mut self, rank: Rank, stream: Stream, bytes: &[u8]) -> Option<Vec<u8>> {
        let (name, time) = (name_of(stream), self.options.timestamp.then(timestamp));
        let label = match self.options.label {
            Some(Label::Tag) => format!("[1,{rank}]<{name}>: "),
            Some(Label::Rank) => format!("[{rank}]<{name}>: "),
            Some(Label::Hydra) => format!("[{rank}] "),
            Some(Label::Flux) => format!("{rank}: "),
            None => time.as_ref().map(|_| format!("<{name}>: "))?,
        };
        let (label, key) = (time.unwrap_or_default() + &label, (rank, stream == Stream::Stdout));
        let mut labelled = Vec::with_capacity(2 * bytes.len());
        let mut continues = self.within_line.remove(&key);
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            if !std::mem::take(&mut continues) {
                labelled.extend_from_slice(label.as_bytes());
            }
            labelled.extend_from_slice(line);
        }
        if !bytes.ends_with(b"\n") {
            self.within_line.insert(key);
        }
        Some(labelled)
    }

    fn path_of(&self, rank: Rank, stream: Stream) -> Option<PathBuf> {
        let (files, stream) = (self.options.files.as_ref()?, name_of(stream));
        // A frame comes through brokers, so its rank must not name a file that the job does not have.
        let last = self.ranks.saturating_sub(1);
        let (rank, width) = (rank.min(last), last.to_string().len());
        let job = format!("mpiexec-{}", std::process::id());
        Some(match files {
            Files::Named(name) => {
                name.with_added_extension(format!("{job}.{rank:0width$}.{}", &stream[3..]))
            }
            Files::InDirectory(dir) => dir.join(format!("{job}/rank.{rank:0width$}/{stream}")),
        })
    }

    fn append(&mut self, path: PathBuf, bytes: &[u8]) -> io::Result<()> {
        if self.files.len() >= MAX_OPEN_FILES {
            self.files.clear();
        }
        let file = match self.files.entry(path) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => {
                place.key().parent().map(fs::create_dir_all).transpose()?;
                let file = File::options().create(true).append(true).open(place.key())?;
                place.insert(file)
            }
        };
        write_all(file, bytes)
    }
}

fn name_of(stream: Stream) -> &'static str {
    if stream == Stream::Stdout { "stdout" } else { "stderr" }
}

/// As in `[Wed Dec 30 05:04:06 2026]`.
fn timestamp() -> String {
    let mut text = [0u8; 64];
    // SAFETY: ctime_r writes 26 bytes at most.
    unsafe { libc::ctime_r(&libc::time(std::ptr::null_mut()), text.as_mut_ptr().cast()) };
    format!(
        "[{}]",
        CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().trim_end()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_ranks_of_the_job_get_files() {
        let dir = tempfile::tempdir().unwrap();
        let files = Some(Files::Named(dir.path().join("out")));
        let options = OutputOptions { files, no_copy: true, ..OutputOptions::default() };
        let mut writer = OutputWriter::new(options, 2).unwrap();
        let frame = |rank| Frame { rank, stream: Stream::Stdout, bytes: "a".into() };
        (1..10).for_each(|rank| writer.write(&frame(rank)).unwrap());
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }
}

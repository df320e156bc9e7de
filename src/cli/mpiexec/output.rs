//! Tagging the ranks' output, and copying it to files.
//!
//! Either launcher writes lines that start with their rank, so this takes the place of our own
//! standard output and error while it runs.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use flux_pmix_libpmix::without_signals;
use nix::unistd::{dup2_stderr, dup2_stdout};

use crate::model::Rank;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OutputOptions {
    tag: bool,
    merge: bool,
    pub file: Option<PathBuf>,
    /// Whether what goes to the files goes nowhere else.
    no_copy: bool,
}

struct Copier {
    options: OutputOptions,
    /// `stdout` or `stderr`.
    stream: &'static str,
    /// Where the ranks' lines go, and where the launcher's own do.
    ranks_to: File,
    others_to: File,
    /// The files' names up to the rank, and its width there.
    stem: Option<(PathBuf, usize)>,
    files: HashMap<Rank, File>,
}

impl OutputOptions {
    pub fn read(&mut self, directives: &str) -> Result<()> {
        for word in directives.split([',', ':']) {
            match word.split_once('=').unwrap_or((word, "")) {
                (name, path) if name.eq_ignore_ascii_case("file") && !path.is_empty() => {
                    self.file = Some(path.into())
                }
                _ => match word.to_lowercase().as_str() {
                    "tag" => self.tag = true,
                    "merge" | "merge-stderr-to-stdout" => self.merge = true,
                    "nocopy" => self.no_copy = true,
                    "copy" => self.no_copy = false,
                    _ => bail!(
                        "{word} is not supported; use tag, merge-stderr-to-stdout or file=FILE"
                    ),
                },
            }
        }
        Ok(())
    }

    pub fn needs_labels(&self) -> bool {
        self.tag || self.merge || self.file.is_some()
    }

    /// Runs a launcher for a job of so many ranks.
    pub fn around(&self, ranks: u32, launch: impl FnOnce() -> Result<u8>) -> Result<u8> {
        if !self.needs_labels() {
            return launch();
        }
        let originals = [
            io::stdout().as_fd().try_clone_to_owned()?,
            io::stderr().as_fd().try_clone_to_owned()?,
        ];
        let mut stem = None;
        if let Some(file) = &self.file {
            let dir = file.parent().unwrap_or(file);
            fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
            let name = file.with_added_extension(format!("mpiexec-{}", std::process::id()));
            stem = Some((name, (ranks - 1).to_string().len()));
        }
        let mut copiers = Vec::new();
        for (place, stream) in ["stdout", "stderr"].into_iter().enumerate() {
            let copier = Copier {
                options: self.clone(),
                stream,
                ranks_to: originals[if self.merge { 0 } else { place }].try_clone()?.into(),
                others_to: originals[place].try_clone()?.into(),
                stem: stem.clone(),
                files: HashMap::new(),
            };
            let (reader, writer) = io::pipe()?;
            if place == 0 { dup2_stdout(writer) } else { dup2_stderr(writer) }?;
            copiers.push(without_signals(|| thread::spawn(move || copier.run(reader)))?);
        }
        let status = launch();
        dup2_stdout(&originals[0])?;
        dup2_stderr(&originals[1])?;
        for copier in copiers {
            copier.join().map_err(|_| anyhow!("output was lost"))??;
        }
        status
    }
}

impl Copier {
    fn run(mut self, pipe: PipeReader) -> Result<()> {
        let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
        while pipe.read_until(b'\n', &mut line)? > 0 {
            match split_label(&line) {
                Some((rank, text)) => self.copy(rank, text)?,
                None => self.others_to.write_all(&line)?,
            }
            line.clear();
        }
        Ok(())
    }

    fn copy(&mut self, rank: Rank, text: &[u8]) -> Result<()> {
        let tag =
            if self.options.tag { format!("[1,{rank}]<{}>: ", self.stream) } else { String::new() };
        let line = [tag.as_bytes(), text].concat();
        if let Some((stem, width)) = &self.stem {
            let extension = if self.options.merge { "out" } else { &self.stream[3..] };
            let path = stem.with_added_extension(format!("{rank:0width$}.{extension}"));
            // A large job has more ranks than we may have open files.
            if self.files.len() >= 256 {
                self.files.clear();
            }
            let create = || File::options().create(true).append(true).open(&path);
            let file = match self.files.entry(rank) {
                Entry::Occupied(open) => Ok(open.into_mut()),
                Entry::Vacant(place) => create().map(|file| place.insert(file)),
            };
            file.and_then(|file| file.write_all(&line))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        if self.stem.is_none() || !self.options.no_copy {
            self.ranks_to.write_all(&line)?;
        }
        Ok(())
    }
}

fn split_label(line: &[u8]) -> Option<(Rank, &[u8])> {
    let (digits, rest) = line.split_at(line.iter().position(|byte| !byte.is_ascii_digit())?);
    Some((str::from_utf8(digits).ok()?.parse().ok()?, rest.strip_prefix(b": ")?))
}

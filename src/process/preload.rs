//! mpirun's `--preload-files`: files that each node is to have in a program's working directory.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preload {
    /// On the launcher's node.
    pub source: PathBuf,
    target: PathBuf,
    mode: u32,
    digest: String,
}

fn digest(path: &Path) -> io::Result<String> {
    let mut hasher = Xxh3::new();
    io::copy(&mut File::open(path)?, &mut hasher)?;
    Ok(format!("{:x}", hasher.digest128()))
}

impl Preload {
    /// A file below the current directory keeps its relative path, and any other just its name.
    pub fn new(source: &Path, working_directory: &Path) -> Result<Self> {
        let read = || {
            let metadata = fs::metadata(source)?;
            ensure!(metadata.is_file(), "it is no regular file");
            let is_below = source
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            let name =
                if is_below { source.as_os_str() } else { source.file_name().unwrap_or_default() };
            let (target, mode) = (working_directory.join(name), metadata.permissions().mode());
            Ok(Self { source: std::path::absolute(source)?, target, mode, digest: digest(source)? })
        };
        read().with_context(|| format!("cannot preload {}", source.display()))
    }

    /// Where nodes share a file system, the file is there already, or another node may be faster.
    pub fn install(&self, mut content: impl Read) -> Result<()> {
        let mut install = || {
            if !self.target.exists() {
                let dir = self.target.parent().context("it has no directory")?;
                fs::create_dir_all(dir)?;
                let mut copy = NamedTempFile::new_in(dir)?;
                io::copy(&mut content, &mut copy).and_then(|_| copy.flush())?;
                copy.as_file().set_permissions(Permissions::from_mode(self.mode))?;
                match copy.persist_noclobber(&self.target) {
                    Err(refusal) if !self.target.exists() => return Err(refusal.error.into()),
                    _ => {}
                }
            }
            ensure!(
                digest(&self.target)? == self.digest,
                "a different file has that name; remove it first"
            );
            Ok(())
        };
        install().with_context(|| format!("cannot preload {}", self.target.display()))
    }
}

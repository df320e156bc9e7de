//! mpirun's `--preload-files`: files that each node is to have in a program's working directory.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preload {
    /// On the launcher's node.
    pub source: PathBuf,
    target: PathBuf,
    mode: u32,
    /// The size and the digest are in the signed jobspec, and authenticate the content, which comes
    /// through brokers.
    size: u64,
    digest: [u8; 32],
}

fn digest(path: &Path) -> io::Result<[u8; 32]> {
    let (mut file, mut hasher, mut buffer) = (File::open(path)?, Sha256::new(), vec![0; 64 << 10]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hasher.finalize().into()),
            length => hasher.update(&buffer[..length]),
        }
    }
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
            Ok(Self {
                source: std::path::absolute(source)?,
                target,
                mode,
                size: metadata.len(),
                digest: digest(source)?,
            })
        };
        read().with_context(|| format!("cannot preload {}", source.display()))
    }

    /// Writes `content` to the target, unless that exists, and checks its digest. Where nodes share a
    /// file system, the file may be there already, or another node may create it first.
    pub fn install(&self, mut content: impl Read) -> Result<()> {
        let mut install = || {
            if !self.target.exists() {
                let dir = self.target.parent().context("it has no directory")?;
                fs::create_dir_all(dir)?;
                let mut copy = NamedTempFile::new_in(dir)?;
                io::copy(&mut content.by_ref().take(self.size), &mut copy)?;
                ensure!(
                    digest(copy.path())? == self.digest,
                    "what has arrived is not the file that mpiexec has read"
                );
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_content_never_gets_the_name_of_the_file() {
        let (here, there) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(here.path().join("script"), "echo mine").unwrap();
        let preload = Preload::new(&here.path().join("script"), there.path()).unwrap();
        for other in ["echo evil", "echo"] {
            assert!(preload.install(other.as_bytes()).is_err());
            assert_eq!(fs::read_dir(there.path()).unwrap().count(), 0);
        }
        preload.install("echo mine".as_bytes()).unwrap();
        assert_eq!(fs::read(there.path().join("script")).unwrap(), b"echo mine");
    }
}

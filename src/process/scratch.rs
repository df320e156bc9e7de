//! A private directory that is removed even if its owner is killed.

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use super::limits::without_file_size_limit;

/// Waits for a line from the owner. End of input instead means that the owner died.
const JANITOR: &str = r#"read -r _ || rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }"#;

pub struct ScratchDir {
    path: PathBuf,
    janitor: Child,
}

impl ScratchDir {
    pub fn new(parent: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("flux-pmix-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)
            .with_context(|| format!("cannot create a directory in {}", parent.display()))?;
        check_space(dir.path())?;
        let janitor = Command::new("/bin/sh")
            .args(["-c", JANITOR, "flux-pmix-janitor"])
            .arg(dir.path())
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start /bin/sh")?;
        Ok(Self { path: dir.keep(), janitor })
    }

    /// In /dev/shm, or in `fallback` on a machine that does not let us use that.
    pub fn in_memory(fallback: &Path) -> Result<Self> {
        Self::new(Path::new("/dev/shm")).or_else(|_| Self::new(fallback))
    }

    /// The id of the child process that outlives its owner.
    pub fn janitor(&self) -> u32 {
        self.janitor.id()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// A full file system may still take a new directory, and libraries fail obscurely in it.
pub fn check_space(dir: &Path) -> Result<()> {
    let written = without_file_size_limit(|| tempfile::tempfile_in(dir)?.write_all(b"x"));
    written.with_context(|| format!("cannot write to the temporary directory {}", dir.display()))
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        // If we fail, the janitor tries. If the janitor is gone, there is nobody to tell.
        if let (Ok(()), Some(input)) =
            (std::fs::remove_dir_all(&self.path), &mut self.janitor.stdin)
        {
            let _ = input.write_all(b"\n");
        }
        let _ = self.janitor.wait();
    }
}

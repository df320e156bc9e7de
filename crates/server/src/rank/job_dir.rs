//! A private directory of a job, which is removed when it is dropped, or else by a later job.
//!
//! No process of the job can remove it after a SIGKILL, as flux-imp kills a job's whole cgroup. So the owner
//! of a directory in /dev/shm holds a lock on it, and each new job removes those of its user that nobody
//! has locked.
//!
//! systemd's `RemoveIPC` deletes such a directory when its user logs out of the node, so a shell watches
//! for that and makes it again.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use nix::unistd::geteuid;

use super::limits::without_file_size_limit;

/// How often to try to create and lock a directory. Another shell may sweep a new one away in the instant
/// before it is locked.
const ATTEMPTS: usize = 100;

pub struct JobDir {
    path: PathBuf,
    lock: Option<File>,
}

impl JobDir {
    /// In /dev/shm, or else in the job's `tmpdir` on a machine that does not let us use that.
    pub fn in_memory(tmpdir: Option<&Path>) -> Result<Self> {
        Self::after_sweeping(Path::new("/dev/shm"))
            .or_else(|error| Self::inside(tmpdir.ok_or(error)?))
    }

    /// A directory in `parent`. No later job removes it, as `parent` may be shared with other machines, or
    /// have no locks.
    pub fn inside(parent: &Path) -> Result<Self> {
        let dir = Self { path: create_in(parent, "flux-pmix-")?, lock: None };
        check_space(&dir.path).map(|()| dir)
    }

    fn after_sweeping(parent: &Path) -> Result<Self> {
        sweep(parent);
        for _ in 0..ATTEMPTS {
            let mut dir = Self { path: create_in(parent, &swept_prefix())?, lock: None };
            dir.lock = lock(&dir.path)?;
            if dir.lock.is_some() {
                return check_space(&dir.path).map(|()| dir);
            }
        }
        bail!("something keeps removing our directories from {}", parent.display())
    }

    pub fn watch(&self) -> Result<DeletionWatch> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        // A directory that is open, as ours is for its lock, gets no event of its own deletion.
        let parent = self.path.parent().context("it has no parent")?;
        let watch = inotify.add_watch(parent, AddWatchFlags::IN_DELETE)?;
        Ok(DeletionWatch { inotify, watch })
    }

    /// Makes the directory again if it has been deleted, and says whether it had.
    pub fn restore(&mut self) -> Result<bool> {
        let is_there = |dir: &File| dir.metadata().is_ok_and(|metadata| metadata.nlink() > 0);
        if self.lock.as_ref().is_none_or(is_there) {
            return Ok(false);
        }
        for _ in 0..ATTEMPTS {
            // Locking fails for whatever another user may have put in its place.
            let _ = DirBuilder::new().mode(0o700).create(&self.path);
            if let Some(lock) = lock(&self.path)? {
                self.lock = Some(lock);
                return Ok(true);
            }
        }
        bail!("{} has been deleted, and cannot be made again", self.path.display())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Becomes readable when something has been deleted beside a [`JobDir`], or that itself.
pub struct DeletionWatch {
    inotify: Inotify,
    watch: WatchDescriptor,
}

impl DeletionWatch {
    /// Takes the events that have come. Their names do not matter, as [`JobDir::restore`] is cheap.
    pub fn clear(&self) {
        let _ = self.inotify.read_events();
    }
}

impl AsFd for DeletionWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}

impl Drop for DeletionWatch {
    fn drop(&mut self) {
        // Closing an inotify descriptor that still has a watch takes 5 to 15 ms.
        let _ = self.inotify.rm_watch(self.watch);
    }
}

impl Drop for JobDir {
    fn drop(&mut self) {
        // If this fails, a later job tries.
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Fails unless a byte can be written in `dir`. A full file system may still take a new directory, and
/// libraries fail obscurely in it.
pub fn check_space(dir: &Path) -> Result<()> {
    let written = without_file_size_limit(|| tempfile::tempfile_in(dir)?.write_all(b"x"));
    written.with_context(|| format!("cannot write to the temporary directory {}", dir.display()))
}

/// The name prefix of the directories that `sweep` may remove. Those made without a lock never match it.
fn swept_prefix() -> String {
    format!("flux-pmix-{}-", geteuid())
}

fn create_in(parent: &Path, prefix: &str) -> Result<PathBuf> {
    let dir = tempfile::Builder::new()
        .prefix(prefix)
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent)
        .with_context(|| format!("cannot create a directory in {}", parent.display()))?;
    Ok(dir.keep())
}

/// Locks a directory. `None` if it is in use, has gone, or is another user's.
fn lock(path: &Path) -> Result<Option<File>> {
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let dir = match File::options().read(true).custom_flags(flags).open(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    match dir.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        locked => locked?,
    }
    let metadata = dir.metadata()?;
    Ok((metadata.nlink() > 0 && metadata.uid() == geteuid().as_raw()).then_some(dir))
}

/// Removes this user's directories that nobody has locked. One that cannot be removed is no reason to fail
/// this job.
fn sweep(parent: &Path) {
    let prefix = swept_prefix();
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().as_bytes().starts_with(prefix.as_bytes())
            && let Ok(Some(_lock)) = lock(&entry.path())
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_takes_dead_directories_and_nothing_else() {
        let parent = tempfile::tempdir().unwrap();
        let live = JobDir::after_sweeping(parent.path()).unwrap();
        let dead = create_in(parent.path(), &swept_prefix()).unwrap();
        let unlocked = parent.path().join("flux-pmix-a1B2c3");
        fs::create_dir(&unlocked).unwrap();
        let link = parent.path().join(swept_prefix() + "link");
        std::os::unix::fs::symlink(&unlocked, &link).unwrap();
        for dir in [live.path(), &dead, &unlocked] {
            fs::write(dir.join("segment"), "").unwrap();
        }
        let strangers = create_in(parent.path(), &swept_prefix()).unwrap();
        let is_root = std::os::unix::fs::chown(&strangers, Some(54321), None).is_ok();

        drop(JobDir::after_sweeping(parent.path()).unwrap());
        assert!(!dead.exists());
        assert!([live.path(), &unlocked, &link].iter().all(|dir| dir.join("segment").exists()));
        assert_eq!(strangers.exists(), is_root);
    }

    #[test]
    fn shells_that_start_together_leave_each_other_their_directories() {
        let parent = tempfile::tempdir().unwrap();
        let run_jobs = || {
            for _ in 0..200 {
                let dir = JobDir::after_sweeping(parent.path()).unwrap();
                std::thread::yield_now();
                fs::write(dir.path().join("segment"), "").unwrap();
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(run_jobs))));
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
    }
}

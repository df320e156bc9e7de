//! The helper process that reads ranks' stacks and libraries, as the shell sees it.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use flux_pmix_core::inspection::hang::Activity;
use flux_pmix_core::notation::IdSet;
use nix::cmsg_space;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::frames;
use crate::snapshot::Snapshot;

/// Each comes with a file: the memory of the process, which Yama lets only an ancestor open. Its answer
/// is a `Result` of what is named here, or of a reason.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// For each thread, its frames with the outermost first, or why there are none.
    Stacks { pid: i32, threads: Vec<Snapshot>, full_depth: bool },
    /// [`Counters`].
    Counters { pid: i32 },
    /// A [`Sample`] of a rank in a job of so many.
    Sample { pid: i32, threads: Vec<Snapshot>, size: u32 },
    /// The frames, with the innermost first, of what Open MPI has written of a crash. The paths in that
    /// are relative to the `directories`.
    Crash { trace: String, directories: Vec<PathBuf> },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Counters {
    /// A digest that changes when a message does. With `has_threads`, any thread may call MPI.
    Read {
        digest: u64,
        has_threads: bool,
    },
    /// MPI has not been initialized, or is changing what was being read.
    Changing,
    UnknownLibrary,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// As far as one sample shows.
    pub activity: Activity,
    pub needs: IdSet,
    /// Of the program's own part of the stacks that are in MPI, which stands still while they are blocked.
    pub stack_digest: u64,
}

pub struct Unwinder {
    program: Result<PathBuf>,
    pub deadline: Instant,
    running: Option<(Child, UnixStream)>,
}

/// For the helper.
pub fn next_question(mut link: &UnixStream) -> Result<(Question, File)> {
    let (mut byte, mut space) = ([0], cmsg_space!(i32));
    let mut parts = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(link.as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::empty())?;
    let Some(ControlMessageOwned::ScmRights(files)) = message.cmsgs()?.next() else {
        bail!("nothing was asked")
    };
    // SAFETY: the kernel has just made this descriptor for us.
    let file = unsafe { File::from_raw_fd(*files.first().context("no file was sent")?) };
    Ok((frames::read(&mut link)?, file))
}

impl Unwinder {
    pub fn new(program: Result<PathBuf>, deadline: Instant) -> Self {
        Self { program, deadline, running: None }
    }

    /// Also after a crash, so that one odd program costs no other its stack.
    fn start(&mut self) -> Result<&UnixStream> {
        let running = match self.running.take() {
            Some(running) => running,
            None => {
                let program = self.program.as_ref().map_err(|error| anyhow!("{error:#}"))?;
                let (ours, theirs) = UnixStream::pair()?;
                // Without DEBUGINFOD_URLS, libdw does not have every node download at once.
                let child = Command::new(program)
                    .arg("unwind")
                    .env_remove("DEBUGINFOD_URLS")
                    .stdin(OwnedFd::from(theirs))
                    .stdout(Stdio::null())
                    .stderr(Stdio::null())
                    .spawn();
                (child.with_context(|| format!("cannot run {}", program.display()))?, ours)
            }
        };
        Ok(&self.running.insert(running).1)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, question: &Question, file: &File) -> Result<T> {
        let left = self
            .deadline
            .checked_duration_since(Instant::now())
            .context("its node ran out of time")?;
        let mut link = self.start()?;
        let mut exchange = || {
            link.set_read_timeout(Some(left)).and(link.set_write_timeout(Some(left)))?;
            let (byte, file) = ([IoSlice::new(&[0])], [file.as_raw_fd()]);
            sendmsg::<()>(
                link.as_raw_fd(),
                &byte,
                &[ControlMessage::ScmRights(&file)],
                MsgFlags::MSG_NOSIGNAL,
                None,
            )?;
            frames::write(link, question)?;
            frames::read::<Result<T, String>>(&mut link)
        };
        let answer = exchange().inspect_err(|_| self.stop());
        answer
            .context("`flux-pmix unwind` has failed or run out of time")?
            .map_err(anyhow::Error::msg)
    }

    /// The host may reap the helper first. Its id is not used again unless it still runs.
    fn stop(&mut self) {
        if let Some((mut child, _link)) = self.running.take()
            && matches!(child.try_wait(), Ok(None))
        {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

impl Drop for Unwinder {
    fn drop(&mut self) {
        self.stop();
    }
}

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

/// A request to the helper. Each is sent with a descriptor of the process's memory, which Yama lets only an
/// ancestor open. The answer is the value that the variant names, or an error text.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// For each thread, its frames with the outermost first, or why there are none.
    Stacks { pid: i32, threads: Vec<Snapshot>, full_depth: bool },
    /// [`Counters`].
    Counters { pid: i32 },
    /// A [`Sample`] of a rank in a job of `size` ranks.
    Sample { pid: i32, threads: Vec<Snapshot>, size: u32 },
    /// The frames, with the innermost first, of the `trace` that Open MPI has written at a crash. Relative
    /// paths in the trace are searched for in `directories`.
    Crash { trace: String, directories: Vec<PathBuf> },
}

/// A rank's message counters, as the helper has read them from its MPI library.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Counters {
    /// `digest` changes whenever a message moves. With `has_threads`, any thread may call MPI.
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
    /// What the rank is doing, as far as one sample shows.
    pub activity: Activity,
    /// The ranks that could release it.
    pub needs: IdSet,
    /// A hash of the program's own stack frames in the threads that are in MPI. It does not change while
    /// they are blocked.
    pub stack_digest: u64,
}

pub struct Unwinder {
    program: Result<PathBuf>,
    pub deadline: Instant,
    running: Option<(Child, UnixStream)>,
}

/// The helper's side of [`Unwinder::ask`]: receives a question and its file.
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

    /// Starts the helper unless it runs. It is started again after a crash, so that one rank which it
    /// cannot read does not cost the others their stacks.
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
            .context("sampling on its node took too long")?;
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

    /// Kills the helper only if it still runs: the host may have reaped it, and its pid may have been
    /// reused.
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

//! The helper process that reads ranks' stacks and libraries, as the shell sees it.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::cmsg_space;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::de::DeserializeOwned;

use crate::framing;
use crate::memory::Obstacle;
use crate::questions::{Question, VERSION};

/// How long a node waits for the source line of a crash or an abort. It starts a helper for that alone, as
/// the watch's may be busy.
pub const LOOKUP_LIMIT: Duration = Duration::from_secs(2);

/// The helper starts at the first question, and exits when its socket closes. It is started again after a
/// crash, so that one rank which it cannot read does not cost the others their stacks.
pub struct Helper {
    pub program: Result<PathBuf>,
    /// For all questions of the command that is under way.
    pub deadline: Instant,
    running: Option<(Child, UnixStream)>,
}

/// The helper's side of [`Helper::ask`]: receives a question, and any file that comes with it.
pub fn next_question(mut link: &UnixStream) -> Result<(Question, Option<File>)> {
    let (mut byte, mut space) = ([0], cmsg_space!(i32));
    let mut parts = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(link.as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::empty())?;
    let descriptor = match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(descriptors)) => descriptors.first().copied(),
        _ => None,
    };
    // SAFETY: the kernel has just made this descriptor for us.
    let file = descriptor.map(|descriptor| unsafe { File::from_raw_fd(descriptor) });
    Ok((framing::read(&mut link)?, file))
}

impl Helper {
    pub fn new(program: Result<PathBuf>, limit: Duration) -> Self {
        Self { program, deadline: Instant::now() + limit, running: None }
    }

    pub fn time_left(&self) -> Result<Duration> {
        let left = self.deadline.checked_duration_since(Instant::now());
        left.filter(|left| !left.is_zero()).context("sampling on its node took too long")
    }

    fn start(&mut self, limit: Duration) -> Result<()> {
        let program = self.program.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let (ours, theirs) = UnixStream::pair()?;
        // Without DEBUGINFOD_URLS, libdw does not have every node download at once.
        let child = Command::new(program)
            .arg0("flux-pmix")
            .arg("unwind")
            .env_remove("DEBUGINFOD_URLS")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        let child = child.context("cannot run `flux-pmix unwind`")?;
        let mut link = &self.running.insert((child, ours)).1;
        link.set_read_timeout(Some(limit))?;
        let version: u32 = framing::read(&mut link).context("`flux-pmix unwind` does not start")?;
        ensure!(version == VERSION, "the command flux-pmix is of another version than the plugin");
        framing::read::<Result<(), String>>(&mut link)?.map_err(anyhow::Error::msg)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, question: &Question) -> Result<T> {
        self.ask_within(Duration::MAX, question, None)
    }

    /// For `Question::Open` and `Question::Follow`.
    pub fn give(&mut self, question: &Question, memory: &File) -> Result<()> {
        self.ask_within(Duration::MAX, question, Some(memory))
    }

    pub fn ask_within<T: DeserializeOwned>(
        &mut self,
        limit: Duration,
        question: &Question,
        file: Option<&File>,
    ) -> Result<T> {
        let limit = self.time_left()?.min(limit);
        if self.running.is_none()
            && let Err(error) = self.start(limit)
        {
            self.stop();
            return Err(anyhow!(Obstacle(format!("{error:#}"))));
        }
        let exchange = || {
            let mut link = &self.running.as_ref().context("it does not run")?.1;
            link.set_read_timeout(Some(limit)).and(link.set_write_timeout(Some(limit)))?;
            let (byte, files) = ([IoSlice::new(&[0])], Vec::from_iter(file.map(File::as_raw_fd)));
            let rights = Vec::from_iter(file.map(|_| ControlMessage::ScmRights(&files)));
            sendmsg::<()>(link.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
            framing::write(link, question)?;
            framing::read::<Result<T, String>>(&mut link)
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

impl Drop for Helper {
    fn drop(&mut self) {
        self.stop();
    }
}

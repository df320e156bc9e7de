//! The helper process that turns snapshots into calls, as the shell sees it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::snapshot::Snapshot;
use crate::model::Frame;
use crate::process::frames;

#[derive(Serialize, Deserialize)]
pub enum ToUnwinder {
    Unwind { snapshot: Snapshot, full_depth: bool },
    Word(Option<u64>),
}

#[derive(Serialize, Deserialize)]
pub enum FromUnwinder {
    /// Asks for the word at an address beyond the snapshot.
    Read(u64),
    /// The outermost call first, or why there are none.
    Stack(Result<Vec<Frame>, String>),
}

pub struct Unwinder {
    program: Result<PathBuf>,
    deadline: Instant,
    running: Option<(Child, UnixStream)>,
}

impl Unwinder {
    pub fn new(program: Result<PathBuf>, deadline: Instant) -> Self {
        Self { program, deadline, running: None }
    }

    /// Also after a crash, so that one odd program costs no other its stack.
    pub fn start(&mut self) -> Result<&UnixStream> {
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

    pub fn unwind(&mut self, sample: (Snapshot, File), full_depth: bool) -> Result<Vec<Frame>> {
        let exchanged = self.exchange(sample, full_depth).inspect_err(|_| self.stop());
        exchanged
            .context("`flux-pmix unwind` has failed or run out of time")?
            .map_err(anyhow::Error::msg)
    }

    fn exchange(
        &mut self,
        (snapshot, memory): (Snapshot, File),
        full_depth: bool,
    ) -> Result<Result<Vec<Frame>, String>> {
        let (deadline, mut link) = (self.deadline, self.start()?);
        let mut message = ToUnwinder::Unwind { snapshot, full_depth };
        loop {
            // A timeout of zero is an error, which ends the loop.
            let left = Some(deadline.saturating_duration_since(Instant::now()));
            link.set_read_timeout(left).and(link.set_write_timeout(left))?;
            frames::write(link, &message)?;
            let mut word = [0; 8];
            message = match frames::read(&mut link)? {
                FromUnwinder::Stack(stack) => return Ok(stack),
                FromUnwinder::Read(address) => {
                    let read = memory.read_exact_at(&mut word, address);
                    ToUnwinder::Word(read.ok().map(|()| u64::from_ne_bytes(word)))
                }
            };
        }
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

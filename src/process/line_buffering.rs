//! Puts a terminal between a rank and the standard output that Flux gave it.
//!
//! The rank's process opens the terminal before it runs its program, and sends the shell the reading
//! end along with the original output. A thread of the shell's copies from one to the other. Flux thus
//! gets the bytes by its usual way, with its labels, flow control and end of file.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut, IsTerminal};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result};
use flux_pmix_libpmix::without_signals;
use nix::cmsg_space;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::unistd::dup2_stdout;

use crate::model::JobSpec;
use crate::process::terminal::Terminal;

/// The shell's side, while it starts one rank.
pub struct LineBuffering {
    /// It has a name, as Flux closes all descriptors of a new process before our hook runs.
    socket: UnixDatagram,
    path: PathBuf,
    /// Whether the user has asked for it. If not, a rank that gets no terminal is only buffered more.
    is_required: bool,
}

impl LineBuffering {
    /// `None` if the job's ranks get no terminal.
    pub fn prepare(job: &JobSpec) -> Result<Option<Self>> {
        let by_default = job.is_known_to_use_pmix && !job.apps.iter().any(|app| app.starts_flux());
        if !job.options.line_buffered.unwrap_or(by_default) {
            return Ok(None);
        }
        let (path, is_required) =
            (job.shm_dir.join("terminal"), job.options.line_buffered.is_some());
        match UnixDatagram::bind(&path) {
            Err(_) if !is_required => Ok(None),
            socket => {
                Ok(Some(Self { socket: socket.context("pmix.line-buffered")?, path, is_required }))
            }
        }
    }

    /// For the new process, before it runs its program. Flux's `pty` option may have given it one.
    pub fn insert_terminal(&self) -> Result<()> {
        let insert = || -> Result<()> {
            let (Terminal { reader, writer }, socket) =
                (Terminal::open()?, UnixDatagram::unbound()?);
            socket.connect(&self.path)?;
            let ends = [reader.as_raw_fd(), io::stdout().as_raw_fd()];
            let (byte, ends) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&ends)]);
            sendmsg::<()>(socket.as_raw_fd(), &byte, &ends, MsgFlags::empty(), None)?;
            Ok(dup2_stdout(writer)?)
        };
        match (!io::stdout().is_terminal()).then(insert) {
            Some(Err(error)) if self.is_required => {
                Err(error.context("pmix.line-buffered needs a terminal"))
            }
            _ => Ok(()),
        }
    }

    /// For the shell, once that process has run its program.
    pub fn copy_output(self) -> Result<()> {
        let (mut byte, mut space) = ([0], cmsg_space!([i32; 2]));
        let (mut parts, socket) = ([IoSliceMut::new(&mut byte)], self.socket.as_raw_fd());
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let Ok(message) = recvmsg::<()>(socket, &mut parts, Some(&mut space), flags) else {
            return Ok(());
        };
        let ends = message.cmsgs().ok().and_then(|mut all| match all.next()? {
            ControlMessageOwned::ScmRights(ends) => <[i32; 2]>::try_from(ends).ok(),
            _ => None,
        });
        let ends = ends.context("out of file descriptors for a rank's terminal (see ulimit -n)")?;
        // SAFETY: the kernel has just made these descriptors for us.
        let [mut terminal, mut output] = ends.map(|end| unsafe { File::from_raw_fd(end) });
        fcntl(&output, FcntlArg::F_SETFL(OFlag::empty()))?;
        // Reading ends with an error, when the rank and all that it has started have closed their end.
        let copy = move || _ = io::copy(&mut terminal, &mut output);
        without_signals(|| thread::Builder::new().stack_size(128 << 10).spawn(copy))??;
        Ok(())
    }
}

impl Drop for LineBuffering {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

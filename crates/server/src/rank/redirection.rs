//! Replaces the standard streams that Flux gave a rank. Its output becomes a terminal, so that it writes
//! each line at once, and its standard error a socket that holds keystrokes for pagers (see `terminal`).
//! Under mpiexec, its standard error and input are pipes, as under mpirun.
//!
//! The rank's process opens these before it runs its program, and sends the shell their other ends
//! along with its original ones. Flux takes a task to have exited only once those are closed too.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut, IsTerminal};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};
use flux_pmix_core::job::JobSpec;
use flux_pmix_libpmix::without_signals;
use nix::cmsg_space;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::rank::terminal::{self, Terminal};

/// Which of a rank's streams the shell is to take from Flux.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Taken {
    /// Its output still goes through Flux, after the terminal if it gets one.
    Nothing,
    Output,
    OutputAndInput,
}

/// The shell's side, while it starts one rank.
pub struct Redirection {
    /// The rank sends its descriptors here. The socket has a path, as Flux closes all descriptors of a new
    /// process before our hook runs.
    socket: UnixDatagram,
    path: PathBuf,
    taken: Taken,
    wants_terminal: bool,
    /// Whether the user has asked for a terminal. If not, a rank that gets none only buffers its output
    /// more.
    requires_terminal: bool,
}

/// The shell's ends of a rank's streams.
pub struct Ends {
    pub stdout: OutputEnds,
    pub stderr: OutputEnds,
    pub stdin: Option<File>,
}

pub struct OutputEnds {
    /// What the rank writes comes out here.
    pub reader: File,
    /// What Flux gave the rank to write to.
    pub of_flux: File,
}

/// Starts a thread that copies one stream.
pub fn spawn_copier(copy: impl FnOnce() + Send + 'static) -> Result<()> {
    without_signals(|| thread::Builder::new().stack_size(256 << 10).spawn(copy))??;
    Ok(())
}

fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

impl Redirection {
    /// `None` if the rank keeps what Flux gives it.
    pub fn prepare(job: &JobSpec, taken: Taken) -> Result<Option<Self>> {
        let wants_terminal = job.is_line_buffered();
        if !wants_terminal && taken == Taken::Nothing {
            return Ok(None);
        }
        let (path, requires_terminal) =
            (job.shm_dir.join("streams"), job.options.line_buffered == Some(true));
        match UnixDatagram::bind(&path) {
            Err(_) if !requires_terminal && taken == Taken::Nothing => Ok(None),
            socket => {
                let socket = socket.with_context(|| format!("cannot create {}", path.display()))?;
                Ok(Some(Self { socket, path, taken, wants_terminal, requires_terminal }))
            }
        }
    }

    /// Runs in the new process, before it runs its program. Flux's `pty` option may have given it a
    /// terminal already.
    pub fn replace_streams(&self) -> Result<()> {
        let (reader, writer): (OwnedFd, OwnedFd) =
            match (self.wants_terminal && !io::stdout().is_terminal()).then(Terminal::open) {
                Some(Ok(Terminal { reader, writer })) => (reader, writer),
                Some(Err(error)) if self.requires_terminal => {
                    return Err(error).context("pmix.line-buffered needs a terminal");
                }
                _ if self.taken == Taken::Nothing => return Ok(()),
                _ => pipe()?,
            };
        match self.hand_over(reader, writer) {
            Err(_) if self.taken == Taken::Nothing && !self.requires_terminal => Ok(()),
            handed_over => handed_over.context("cannot redirect a rank's output"),
        }
    }

    fn hand_over(&self, reader: OwnedFd, writer: OwnedFd) -> Result<()> {
        let errors = match self.taken {
            Taken::Nothing => terminal::errors_with_keys()?,
            Taken::Output | Taken::OutputAndInput => pipe()?,
        };
        let input = (self.taken >= Taken::OutputAndInput).then(io::pipe).transpose()?;
        let mut ends = vec![
            reader.as_raw_fd(),
            io::stdout().as_raw_fd(),
            errors.0.as_raw_fd(),
            io::stderr().as_raw_fd(),
        ];
        ends.extend(input.iter().map(|(_, writer)| writer.as_raw_fd()));
        let socket = UnixDatagram::unbound()?;
        socket.connect(&self.path)?;
        let (byte, ends) = ([IoSlice::new(&[0])], [ControlMessage::ScmRights(&ends)]);
        sendmsg::<()>(socket.as_raw_fd(), &byte, &ends, MsgFlags::empty(), None)?;
        dup2_stderr(errors.1)?;
        if writer.is_terminal() {
            terminal::leave_controlling_terminal();
        }
        match input {
            Some((reader, _)) => dup2_stdin(reader)?,
            // Nobody would ever close the input that Flux gives.
            None if self.taken == Taken::Output => dup2_stdin(File::open("/dev/null")?)?,
            None => {}
        }
        Ok(dup2_stdout(writer)?)
    }

    /// Runs in the shell, once the rank has started its program. `None` if the rank has replaced no stream.
    pub fn receive(self) -> Result<Option<Ends>> {
        const SHORTAGE: &str = "out of file descriptors for a rank's output (see ulimit -n)";
        let (mut byte, mut space) = ([0], cmsg_space!([i32; 5]));
        let (mut parts, socket) = ([IoSliceMut::new(&mut byte)], self.socket.as_raw_fd());
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
        let Ok(message) = recvmsg::<()>(socket, &mut parts, Some(&mut space), flags) else {
            return Ok(None);
        };
        let Some(ControlMessageOwned::ScmRights(ends)) = message.cmsgs().context(SHORTAGE)?.next()
        else {
            return Ok(None);
        };
        ensure!(ends.len() == 4 + usize::from(self.taken == Taken::OutputAndInput), SHORTAGE);
        // SAFETY: the kernel has just made these descriptors for us.
        let mut ends = ends.into_iter().map(|end| unsafe { File::from_raw_fd(end) });
        let mut next_output = || Some(OutputEnds { reader: ends.next()?, of_flux: ends.next()? });
        let (stdout, stderr) = next_output().zip(next_output()).context(SHORTAGE)?;
        Ok(Some(Ends { stdout, stderr, stdin: ends.next() }))
    }
}

impl Drop for Redirection {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Ends {
    /// Copies the rank's output to the streams that Flux gave it. Flux thus gets the bytes by its usual
    /// way, with its labels, flow control and end of file.
    pub fn copy_to_flux(self) -> Result<()> {
        [self.stdout, self.stderr].into_iter().try_for_each(
            |OutputEnds { mut reader, mut of_flux }| {
                fcntl(&of_flux, FcntlArg::F_SETFL(OFlag::empty()))?;
                // Reading ends when the rank and all that it has started have closed their end.
                spawn_copier(move || _ = io::copy(&mut reader, &mut of_flux))
            },
        )
    }
}

//! Reading and writing the standard streams that the command inherits. Other processes share them, and
//! may have made them non-blocking, or have taken the terminal for themselves.

use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::termios::tcgetsid;
use nix::unistd::getsid;

/// How often a command in the background looks whether it has the terminal back. `fg` sends no signal to
/// a job that is running.
const FOREGROUND_CHECK: Duration = Duration::from_millis(200);

/// Our standard input, for a thread of its own to read.
#[derive(Default)]
pub struct Input {
    has_begun: bool,
    /// Once it has hung up, a terminal no longer says that it is one.
    is_terminal: bool,
    /// A terminal can be read again after its end, so the end is remembered.
    has_ended: bool,
}

impl Input {
    /// Blocks until there are bytes, and returns 0 at the end alone.
    ///
    /// A stream that cannot be read at all, such as the one that `nohup` leaves, is no input, and most
    /// programs want none. One that fails after its first bytes is an error, as the rest is lost.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        if self.has_ended {
            return Ok(0);
        }
        self.is_terminal |= !self.has_begun && io::stdin().is_terminal();
        let read = read_when_ready(io::stdin().as_fd(), buffer);
        self.has_ended = !matches!(read, Ok(1..));
        match read {
            Err(Errno::EBADF) => Ok(0),
            // The terminal has hung up.
            Err(Errno::EIO) if self.is_terminal => Ok(0),
            Err(errno) if !self.has_begun => {
                let cause = errno.desc();
                say(&format!("flux-pmix: the job gets no input, as stdin cannot be read: {cause}"));
                Ok(0)
            }
            read => {
                self.has_begun = true;
                read.map_err(io::Error::from).context("cannot read the rest of stdin")
            }
        }
    }
}

fn read_when_ready(from: BorrowedFd, buffer: &mut [u8]) -> nix::Result<usize> {
    // With SIGTTIN blocked, reading a terminal from the background gives EIO, and does not stop us.
    SigSet::from(Signal::SIGTTIN).thread_block()?;
    loop {
        match nix::unistd::read(from, buffer) {
            Err(Errno::EINTR) => {}
            Err(Errno::EAGAIN) => wait_until(from, PollFlags::POLLIN),
            // It is still our session's terminal, so we were in the background.
            Err(Errno::EIO) if tcgetsid(from).is_ok_and(|session| getsid(None) == Ok(session)) => {
                thread::sleep(FOREGROUND_CHECK)
            }
            read => return read,
        }
    }
}

/// An error is left to the read or write that follows.
pub fn wait_until(stream: BorrowedFd, readiness: PollFlags) {
    let _ = poll(&mut [PollFd::new(stream, readiness)], PollTimeout::NONE);
}

pub fn write_all(to: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(&to, bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(Errno::EAGAIN) => wait_until(to.as_fd(), PollFlags::POLLOUT),
            Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Prints to standard output. A closed pipe is no error, as a reader such as `head` may exit early.
pub fn print(text: &str) -> Result<()> {
    match write_all(io::stdout(), text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}

/// Prints a line to standard error in one write, so that it does not mix with a rank's line. If that
/// fails, there is nowhere to say so.
pub fn say(line: &str) {
    let _ = write_all(io::stderr(), format!("{line}\n").as_bytes());
}

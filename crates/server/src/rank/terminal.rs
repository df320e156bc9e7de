//! A terminal for a rank's standard output. C, Fortran and Python then write each line at once, so
//! nothing that a rank has printed is lost when it is killed.
//!
//! Nobody types at this terminal, so nothing may wait for a key. Pagers are switched off through variables.
//! A pager that is run by name finds no controlling terminal, and so reads its keys from standard error,
//! which we fill with keystrokes beforehand.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use flux_pmix_core::job::Variables;
use nix::fcntl::{OFlag, open};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};

/// A pseudo-terminal that passes bytes on unchanged. Reading ends with EIO.
pub struct Terminal {
    pub reader: OwnedFd,
    pub writer: OwnedFd,
}

impl Terminal {
    pub fn open() -> nix::Result<Self> {
        let flags = OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let reader = posix_openpt(flags | OFlag::O_RDWR)?;
        unlockpt(&reader)?;
        let writer = open(ptsname_r(&reader)?.as_str(), flags | OFlag::O_WRONLY, Mode::empty())?;
        let mut settings = tcgetattr(&writer)?;
        cfmakeraw(&mut settings);
        tcsetattr(&writer, SetArg::TCSANOW, &settings)?;
        Ok(Self { reader: reader.into(), writer })
    }
}

/// The reader and the writer of the standard error of a rank with a terminal. It is a socket, as Flux's own
/// is. A pager that reads from it gets thousands of spaces, which page to the end, and then `q` to quit.
pub fn errors_with_keys() -> io::Result<(OwnedFd, OwnedFd)> {
    let (mut reader, writer) = UnixStream::pair()?;
    reader.write_all(&[[b' '; 8 << 10], [b'q'; 8 << 10]].concat())?;
    reader.shutdown(Shutdown::Write)?;
    Ok((reader.into(), writer.into()))
}

/// Detaches a rank from its controlling terminal, between fork and exec. A pager would otherwise read the
/// terminal that the launcher was started from.
pub fn leave_controlling_terminal() {
    if let Ok(terminal) = open(c"/dev/tty", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty()) {
        // SAFETY: the descriptor is ours, and the request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
    }
}

/// The variables that have programs print all of their output, as they do into a pipe. The user's own
/// pagers, such as `MANPAGER`, are meant for a login. `GIT_PAGER` also overrides git's configuration.
pub fn without_pagers(users: &Variables) -> impl Iterator<Item = (String, String)> {
    let named = users.keys().map(String::as_str).filter(|name| name.ends_with("PAGER"));
    let pagers = ["PAGER", "GIT_PAGER"].into_iter().chain(named).map(|name| (name, "cat"));
    // With these options, less quits at the end of its input, and leaves the screen alone.
    pagers.chain([("LESS", "-E -X")]).map(|(name, value)| (name.to_owned(), value.to_owned()))
}

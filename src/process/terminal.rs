//! A terminal for a rank's standard output. C, Fortran and Python then write each line at once, so
//! nothing that a rank has printed is lost when it is killed.

use std::os::fd::OwnedFd;

use nix::fcntl::{OFlag, open};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};

/// It passes bytes on unchanged. Reading ends with EIO.
pub struct Terminal {
    pub reader: OwnedFd,
    pub writer: OwnedFd,
}

impl Terminal {
    pub fn open() -> nix::Result<Self> {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let reader = posix_openpt(flags)?;
        unlockpt(&reader)?;
        let writer = open(ptsname_r(&reader)?.as_str(), flags, Mode::empty())?;
        let mut settings = tcgetattr(&writer)?;
        cfmakeraw(&mut settings);
        tcsetattr(&writer, SetArg::TCSANOW, &settings)?;
        Ok(Self { reader: reader.into(), writer })
    }
}

//! Has the kernel kill a rank's process group when its host ends, however that ends.
//!
//! The host holds both ends of a pipe, each of which is set to send the group SIGKILL in place of
//! SIGIO. Whichever end is closed first signals through the other. The rank itself holds nothing.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::errno::Errno;
use nix::unistd::{Pid, getpgid};

const F_SETSIG: libc::c_int = 10;

/// Dropping it kills the group.
pub struct Lifeline {
    _ends: (PipeReader, PipeWriter),
}

impl Lifeline {
    /// A lifeline for the group that a process leads, or else for that process alone. `None` if the process
    /// has gone.
    pub fn of(pid: i32) -> Result<Option<Self>> {
        let Ok(group) = getpgid(Some(Pid::from_raw(pid))) else { return Ok(None) };
        let (owner, ends) = (if group.as_raw() == pid { -pid } else { pid }, io::pipe()?);
        let settings =
            [(libc::F_SETOWN, owner), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
        for end in [ends.0.as_raw_fd(), ends.1.as_raw_fd()] {
            for (command, value) in settings {
                // SAFETY: the descriptor is ours, and each of these commands takes one number.
                Errno::result(unsafe { libc::fcntl(end, command, value) })?;
            }
        }
        Ok(Some(Self { _ends: ends }))
    }
}

//! How processes and jobs end, and the output streams and log levels that they print to.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Level {
    Debug,
    Notice,
    Warning,
    Error,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ending {
    Code(u8),
    Signal(u8),
    /// By SIGKILL, after the OOM killer has taken a process of its cgroup.
    OutOfMemory,
}

impl Ending {
    pub fn from_wait_status(status: i32) -> Self {
        match libc::WIFSIGNALED(status) {
            true => Self::Signal(libc::WTERMSIG(status) as u8),
            false => Self::Code(libc::WEXITSTATUS(status) as u8),
        }
    }

    /// The exit status as a shell reports it.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
            Self::OutOfMemory => 128 + libc::SIGKILL as u8,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(number) => match nix::sys::signal::Signal::try_from(i32::from(number)) {
                Ok(signal) => write!(f, "was killed by {signal}"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
            Self::OutOfMemory => f.write_str("was killed by SIGKILL (probably by the OOM killer)"),
        }
    }
}

/// Why a job ended badly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub status: u8,
    pub note: String,
}

impl Failure {
    /// For a cause that has no exit status of its own.
    pub fn new(note: impl Into<String>) -> Self {
        Self { status: 1, note: note.into() }
    }

    /// The failure of a job whose ranks have ended by themselves, given their worst exit status. `None` for
    /// 0.
    pub fn of_status(status: u8) -> Option<Self> {
        (status != 0).then(|| Self { status, note: format!("it ended with status {status}") })
    }
}

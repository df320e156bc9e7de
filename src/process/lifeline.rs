//! Has the kernel kill a process group when the shell ends, however it ends.
//!
//! The group holds the reading end of a pipe that only the shell can write to, and has asked for
//! SIGKILL in place of SIGIO when that is closed. Each group needs a pipe of its own: before Linux
//! 5.6, a reader that closes a pipe signals all of its other readers too.

use std::ffi::CString;
use std::io::{self, PipeWriter};
use std::os::fd::AsRawFd;

use anyhow::Result;

const F_SETSIG: libc::c_int = 10;

pub struct Lifeline {
    /// Flux closes all descriptors before our hook runs, so the pipe is opened again through this.
    path: CString,
    _writer: PipeWriter,
}

impl Lifeline {
    pub fn new() -> Result<Self> {
        let (_, writer) = io::pipe()?;
        let path = CString::new(format!("/proc/{}/fd/{}", std::process::id(), writer.as_raw_fd()))?;
        Ok(Self { path, _writer: writer })
    }

    /// For a new process, before it runs its program. Without /proc, or unless it comes to lead a
    /// process group, only that process is killed.
    pub fn attach(&self) {
        // SAFETY: these are system calls on a C string and plain numbers.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            let reader = libc::open(self.path.as_ptr(), libc::O_RDONLY | libc::O_NONBLOCK);
            libc::fcntl(reader, libc::F_SETOWN, -libc::getpid());
            libc::fcntl(reader, F_SETSIG, libc::SIGKILL);
            libc::fcntl(reader, libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK);
        }
    }
}

//! `pmix.line-buffered`: puts a terminal between a rank and the standard output that Flux gave it.
//!
//! A plugin can add only UTF-8 to a task's output, so a small process copies the bytes across.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::{dup2_stdin, dup2_stdout};

use crate::process::terminal::Terminal;

/// For a new process, before it runs its program.
pub fn insert_terminal() -> Result<()> {
    let Terminal { reader, writer } =
        Terminal::open().context("pmix.line-buffered needs a terminal")?;
    // The copier is the shell's child, which reaps it, and not one that the rank's `wait` could find.
    let flags = libc::CLONE_PARENT | libc::SIGCHLD;
    // SAFETY: without a stack or shared memory this is a fork, of a process that has one thread.
    if Errno::result(unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) })
        .context("clone")?
        > 0
    {
        return Ok(dup2_stdout(writer)?);
    }
    // SAFETY: this process never returns, so nothing else uses its descriptors. It must hold none of
    // the shell's, and outlast the signals that end the rank.
    unsafe {
        libc::setpgid(0, 0);
        let _ = dup2_stdin(&reader);
        (2..=writer.as_raw_fd().max(highest_descriptor()))
            .for_each(|descriptor| _ = libc::close(descriptor));
        libc::fcntl(1, libc::F_SETFL, 0);
        let _ = io::copy(&mut File::from_raw_fd(0), &mut File::from_raw_fd(1));
        libc::_exit(0)
    }
}

fn highest_descriptor() -> i32 {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).max().unwrap_or(1024)
}

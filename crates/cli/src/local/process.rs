//! Starting, signalling and reaping processes so that none is left behind.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use flux_pmix_core::job::Ending;
use flux_pmix_inspect::processes::ProcessTree;
use flux_pmix_server::rank::binding::Binding;
use flux_pmix_server::rank::{limits, terminal};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid, waitpid};
use nix::unistd::{Pid, dup2_stdout, getpid, getppid};

use crate::launch::inherited;

/// Makes this process the parent of any descendant that loses its own, for [`kill_descendants`].
pub fn adopt_orphans() -> Result<()> {
    prctl::set_child_subreaper(true).context("cannot become a subreaper")
}

/// Kills and reaps every descendant.
pub fn kill_descendants() {
    // Most jobs leave none, and reading every process of a large node takes longer than such a job.
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    while waitid(Id::All, peek) != Err(Errno::ECHILD) {
        let tree = ProcessTree::read();
        let mut children: Vec<_> = tree.children_of(getpid().as_raw()).map(Pid::from_raw).collect();
        // A child that we may not signal would keep us waiting for ever.
        children.retain(|&pid| kill(pid, Signal::SIGKILL).is_ok());
        if children.is_empty() {
            return;
        }
        children.into_iter().for_each(|pid| _ = waitpid(pid, None));
    }
}

/// A child that has ended, if there is one.
pub fn reap() -> Option<(Pid, Ending)> {
    let changes = std::iter::from_fn(|| {
        let mut status = 0;
        // SAFETY: the call only writes the status. nix's wrapper loses a death by a real-time signal.
        let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
        (pid > 0).then_some((Pid::from_raw(pid), status))
    });
    // A rank whose stack is being sampled is reported as stopped.
    let mut deaths = changes.filter(|&(_, status)| !libc::WIFSTOPPED(status));
    deaths.next().map(|(pid, status)| (pid, Ending::from_wait_status(status)))
}

/// Has a node process inherit `link`, whose number becomes its last argument.
pub fn prepare_node(command: &mut Command, link: &UnixStream, mask: SigSet) {
    let descriptor = link.as_raw_fd();
    command.arg(descriptor.to_string()).process_group(0);
    // SAFETY: the closure makes only system calls, which are safe after a fork.
    unsafe {
        command.pre_exec(move || {
            Errno::result(libc::fcntl(descriptor, libc::F_SETFD, 0))?;
            Ok(mask.thread_set_mask()?)
        })
    };
}

/// The other end of [`prepare_node`].
pub fn inherited_link(descriptor: RawFd) -> Result<UnixStream> {
    // SAFETY: fcntl accepts any number. If it is open, we inherited it, and nothing else owns it.
    unsafe {
        let status = libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        Errno::result(status).context("only `flux-pmix run` can start a node")?;
        Ok(UnixStream::from_raw_fd(descriptor))
    }
}

/// Binds a rank to its CPUs, gives it a process group, closes our descriptors in it, and has the
/// kernel kill it when its node process dies.
pub fn prepare_rank(command: &mut Command, binding: Option<Binding>, mask: SigSet) {
    let node = getpid();
    // SAFETY: the closure makes only system calls, which are safe after a fork.
    unsafe {
        command.process_group(0).pre_exec(move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != node {
                return Err(io::ErrorKind::NotConnected.into());
            }
            // Before Linux 5.11 this fails, and ranks inherit libpmix's few descriptors.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            limits::restore_for_rank();
            terminal::leave_controlling_terminal();
            binding.iter().try_for_each(Binding::apply)?;
            Ok(mask.thread_set_mask()?)
        })
    };
}

pub fn say(note: &str) {
    inherited::say(&format!("flux-pmix: {note}"));
}

/// A node's standard output is a socket that takes frames of its ranks' output. Nothing else may write
/// to it, so whatever a library prints goes to standard error from here on.
pub fn inherited_output() -> Result<UnixStream> {
    let output = io::stdout().as_fd().try_clone_to_owned()?;
    dup2_stdout(io::stderr())?;
    Ok(output.into())
}

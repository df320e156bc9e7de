//! What a launcher does with the signals that it gets.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::Sender;
use std::thread;

use anyhow::Result;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, signal};

use Signal::*;

pub const ENDING: [Signal; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// The signals that mpirun passes on to its ranks.
pub const FORWARDED: [Signal; 14] = [
    SIGTRAP, SIGTSTP, SIGABRT, SIGCONT, SIGSYS, SIGXCPU, SIGXFSZ, SIGALRM, SIGVTALRM, SIGPROF,
    SIGPWR, SIGURG, SIGUSR1, SIGUSR2,
];

/// Gives a process a group of its own, and the signal `mask` that [`forward`] has replaced.
pub fn detach(command: &mut Command, mask: SigSet) {
    // SAFETY: the closure makes one system call, which is safe after a fork.
    unsafe { command.process_group(0).pre_exec(move || Ok(mask.thread_set_mask()?)) };
}

/// Takes over `signals` and turns each into an event. Call it before any other thread starts.
/// Returns the mask that the process had, which its children should get.
pub fn forward<E: Send + 'static>(
    signals: &[Signal],
    events: Sender<E>,
    event: fn(Signal) -> E,
) -> Result<SigSet> {
    // SAFETY: this installs no handler. If SIGCHLD stayed ignored, no child could be waited for.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    // Leave out ignored signals, as under nohup: once blocked, they would be received.
    let signals: SigSet = signals.iter().copied().filter(|&signal| !is_ignored(signal)).collect();
    let before = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    thread::Builder::new().spawn(move || {
        while signals.wait().is_ok_and(|signal| events.send(event(signal)).is_ok()) {}
    })?;
    Ok(before)
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid sigaction, and without a new one the call only fills that in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

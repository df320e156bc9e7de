//! Copies a thread's registers and the top of its stack at one moment, without changing what it does.
//!
//! Stopping a thread in a system call would change that call: a large write returns short, a receive with a
//! time-out fails, and `epoll_wait` restarts its time-out. So a sleeping thread is read through /proc, and a
//! running one is sampled by the kernel. A thread is stopped only where the kernel refuses that, or for its
//! Python frames, and only after it has run its own code for a while without sleeping, reading or writing.

mod perf;
mod ptrace;
mod registers;

use std::cell::LazyCell;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use flux_pmix_core::inspection::Frame;
use serde::{Deserialize, Serialize};

use crate::memory::{HAS_ENDED, forbidden};
use crate::usage::Usage;
use perf::PendingSample;
pub use registers::{Registers, without_signature};

/// Only the top of the stack is copied. The helper reads deeper frames later, if they are still there.
const STACK_BYTES: usize = 64 << 10;

/// How long a thread must have gone without sleeping before it may be stopped.
const MIN_TIME_AWAKE: Duration = Duration::from_millis(20);
/// How long [`take`] watches a thread for a safe moment before it gives up.
const WATCH_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub thread: i32,
    pub registers: Registers,
    pub stack: Bytes,
    /// Its frames in Python at the same moment, the outermost first. `None` if they have not been read.
    pub script: Option<Vec<Frame>>,
}

impl Snapshot {
    pub fn is_asleep(&self) -> bool {
        self.registers.all.is_empty()
    }
}

/// Reads a thread's frames in Python.
pub type ScriptReader<'a> = &'a mut (dyn FnMut() -> Option<Vec<Frame>> + Send);

/// Takes a snapshot of a thread as soon as that is safe. `earlier` is a previous reading of its usage. If
/// that is old enough, the thread need not be watched first.
pub fn take(
    pid: i32,
    thread: i32,
    memory: &File,
    earlier: Option<Usage>,
    mut read_script: Option<ScriptReader>,
) -> Result<Snapshot> {
    let needs_stop = read_script.is_some();
    let mut copy = |registers: Registers| Snapshot {
        thread,
        stack: read_stack(memory, registers.stack_pointer),
        registers,
        script: read_script.as_mut().and_then(|read| read()),
    };
    let usage = || Usage::of(pid, thread).context(HAS_ENDED);
    let (started, mut awake_since) = (Instant::now(), earlier.map_or_else(usage, Ok)?);
    let sample = LazyCell::new(|| (!needs_stop).then(|| PendingSample::of(thread)).flatten());
    while started.elapsed() < WATCH_LIMIT {
        let (now, sleep) = (usage()?, pointers_if_asleep(pid, thread)?);
        if let Some((stack_pointer, program_counter)) = sleep {
            let snapshot = copy(Registers { program_counter, stack_pointer, all: Vec::new() });
            if pointers_if_asleep(pid, thread)? == sleep && usage()?.has_slept_since(&now) {
                return Ok(snapshot);
            }
        } else if let Some(sample) = &*sample {
            match sample.take() {
                Some((registers, stack)) => {
                    return Ok(Snapshot { thread, registers, stack, script: None });
                }
                None => continue,
            }
        }
        if (now.sleeps, now.bytes) != (awake_since.sleeps, awake_since.bytes) {
            awake_since = now;
        }
        if sleep.is_none()
            && now.at >= awake_since.at + MIN_TIME_AWAKE
            && !now.is_busy_in_kernel_since(&awake_since)
        {
            return ptrace::while_stopped(thread, copy);
        }
        thread::sleep(Duration::from_micros(500));
    }
    bail!("it is busy in system calls, which stopping it would disturb")
}

/// The stack pointer and program counter of a thread that does not run.
pub fn pointers_if_asleep(pid: i32, thread: i32) -> Result<Option<(u64, u64)>> {
    let line = fs::read_to_string(format!("/proc/{pid}/task/{thread}/syscall"));
    let line = line.map_err(|error| {
        if error.kind() == ErrorKind::PermissionDenied {
            forbidden(thread)
        } else {
            anyhow!(HAS_ENDED)
        }
    })?;
    let mut numbers = line
        .split_whitespace()
        .rev()
        .map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    Ok(numbers
        .next()
        .flatten()
        .zip(numbers.next().flatten())
        .map(|(counter, pointer)| (pointer, counter)))
}

/// Copies [`STACK_BYTES`] from the stack pointer up, or fewer if the stack ends before.
fn read_stack(memory: &File, pointer: u64) -> Bytes {
    let mut stack = vec![0; STACK_BYTES];
    let length = memory.read_at(&mut stack, pointer).unwrap_or(0);
    stack.truncate(length);
    stack.into()
}

#[cfg(test)]
mod tests {
    use nix::sys::wait::{Id, WaitPidFlag, waitid};
    use nix::unistd::{Pid, Uid, setfsuid};

    use super::*;

    #[test]
    fn a_rank_that_has_exited_is_not_said_to_forbid_tracing() {
        let mut rank = std::process::Command::new("true").spawn().unwrap();
        let pid = rank.id() as i32;
        waitid(Id::Pid(Pid::from_raw(pid)), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        // Root may open any file. This makes the thread an ordinary user's.
        setfsuid(Uid::from_raw(65534));
        assert_eq!(pointers_if_asleep(pid, pid).unwrap_err().to_string(), HAS_ENDED);
        rank.wait().unwrap();
    }
}

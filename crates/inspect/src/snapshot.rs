//! Copies a thread's registers and the top of its stack, without changing what the thread does.
//!
//! Stopping a thread in a system call would change that call: a large write returns short, a receive with a
//! time-out fails, and `epoll_wait` restarts its time-out. So a sleeping thread is not stopped but read
//! through /proc, which gives only its stack pointer and program counter. A running thread is stopped for a
//! moment, but only after it has run its own code for a while without sleeping.

use std::ffi::{c_int, c_long, c_void};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::memory::{HAS_ENDED, forbidden};
use crate::processes::{Status, status_field};

/// Only the top 64 KiB of the stack is copied while the thread is stopped. Deeper frames are read
/// afterwards, which is safe in a hung rank as they don't change.
const STACK_BYTES: usize = 64 << 10;

/// A thread that waits for a disk or a file server does not stop until that has answered.
const STOP_LIMIT: Duration = Duration::from_secs(1);

/// How long a thread must have gone without sleeping before it may be stopped.
const MIN_TIME_AWAKE: Duration = Duration::from_millis(20);
/// How long [`take`] watches a thread for a safe moment before it gives up.
const WATCH_LIMIT: Duration = Duration::from_secs(2);

/// A thread that is switched out this often in a clock tick must be yielding, as the scheduler's own time
/// slices are far longer.
const SWITCHES_PER_TICK_IF_YIELDING: u64 = 100;

/// Indexes into the kernel's register set: of the program counter, of the stack pointer, and of each
/// register in DWARF's order.
#[cfg(target_arch = "x86_64")]
const REGISTER_INDEXES: Option<(usize, usize, &[usize])> =
    Some((16, 19, &[10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16]));
#[cfg(target_arch = "aarch64")]
#[rustfmt::skip]
const REGISTER_INDEXES: Option<(usize, usize, &[usize])> = Some((32, 31, &[
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
    16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
]));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const REGISTER_INDEXES: Option<(usize, usize, &[usize])> = None;

type RegisterSet = [u64; 64];

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub thread: i32,
    pub program_counter: u64,
    /// In DWARF's order. Empty for a thread that sleeps.
    pub registers: Vec<u64>,
    pub stack_pointer: u64,
    pub stack: bytes::Bytes,
}

/// How a thread has used the CPU so far.
#[derive(Clone, Copy)]
pub struct CpuUsage {
    at: Instant,
    sleeps: u64,
    /// How often it was switched out while it could still run: it was preempted, or has yielded.
    switches: u64,
    /// CPU time in user mode and in the kernel, in clock ticks.
    user: u64,
    system: u64,
}

impl CpuUsage {
    pub fn of(pid: i32, thread: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/task/{thread}/stat")).ok()?;
        // The fields are counted from the last `)`, as the thread's name before that may hold anything.
        let mut times = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?)
            .ok()?
            .split_whitespace()
            .skip(11);
        let (user, system) = (times.next()?.parse().ok()?, times.next()?.parse().ok()?);
        let status = Status::of(thread)?;
        let count = |name| status.field(name)?.parse().ok();
        let (sleeps, switches) =
            (count("voluntary_ctxt_switches")?, count("nonvoluntary_ctxt_switches")?);
        Some(Self { at: Instant::now(), sleeps, switches, user, system })
    }

    /// Whether the thread may have been in one long system call since `earlier`. Kernel time alone does not
    /// show that: a rank that yields as it waits for a message is also in the kernel for much of its time,
    /// and on a crowded CPU gets a tick only every few seconds. Its many switches tell it apart.
    fn is_busy_in_kernel_since(&self, earlier: &Self) -> bool {
        let ticks = self.system.saturating_sub(earlier.system);
        let switches = self.switches.saturating_sub(earlier.switches);
        self.user == earlier.user && switches < ticks * SWITCHES_PER_TICK_IF_YIELDING
    }

    pub fn is_idle_since(&self, earlier: &Self) -> bool {
        (self.user, self.system) == (earlier.user, earlier.system)
    }
}

/// Takes a snapshot of a thread as soon as that is safe. `earlier` is a previous reading of its CPU usage.
/// If that is old enough, the thread need not be watched first.
pub fn take(pid: i32, thread: i32, memory: &File, earlier: Option<CpuUsage>) -> Result<Snapshot> {
    let usage = || CpuUsage::of(pid, thread).context(HAS_ENDED);
    let (started, mut awake_since) = (Instant::now(), earlier.map_or_else(usage, Ok)?);
    while started.elapsed() < WATCH_LIMIT {
        let (now, sleep) = (usage()?, pointers_if_asleep(pid, thread)?);
        if let Some((stack_pointer, program_counter)) = sleep {
            let stack = read_stack(memory, stack_pointer);
            if pointers_if_asleep(pid, thread)? == sleep && usage()?.sleeps == now.sleeps {
                return Ok(Snapshot {
                    thread,
                    program_counter,
                    registers: Vec::new(),
                    stack_pointer,
                    stack,
                });
            }
        }
        if now.sleeps != awake_since.sleeps {
            awake_since = now;
        }
        if sleep.is_none()
            && now.at >= awake_since.at + MIN_TIME_AWAKE
            && !now.is_busy_in_kernel_since(&awake_since)
        {
            // Trace from a thread of its own: when that exits, the kernel detaches even from a thread that
            // has not stopped.
            return thread::scope(|scope| {
                let tracer =
                    thread::Builder::new().spawn_scoped(scope, || stop_and_copy(thread, memory))?;
                tracer.join().map_err(|_| anyhow!("sampling it has panicked"))?
            });
        }
        thread::sleep(Duration::from_micros(500));
    }
    bail!("it is busy in system calls, which stopping it would disturb")
}

/// The stack pointer and program counter of a thread that does not run.
fn pointers_if_asleep(pid: i32, thread: i32) -> Result<Option<(u64, u64)>> {
    let line = fs::read_to_string(format!("/proc/{pid}/task/{thread}/syscall"));
    let line = line.map_err(|error| {
        if error.kind() == ErrorKind::PermissionDenied { forbidden() } else { anyhow!(HAS_ENDED) }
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
fn read_stack(memory: &File, pointer: u64) -> bytes::Bytes {
    let mut stack = vec![0; STACK_BYTES];
    let length = memory.read_at(&mut stack, pointer).unwrap_or(0);
    stack.truncate(length);
    stack.into()
}

fn stop_and_copy(thread: i32, memory: &File) -> Result<Snapshot> {
    let (counter, pointer, order) =
        REGISTER_INDEXES.context("stacks need an x86-64 or AArch64 processor")?;
    request(libc::PTRACE_SEIZE as _, thread, 0).map_err(|errno| ptrace_error(thread, errno))?;
    request(libc::PTRACE_INTERRUPT as _, thread, 0).map_err(|errno| ptrace_error(thread, errno))?;
    let mut registers = await_stop(thread)?;
    let stack = read_stack(memory, registers[pointer]);
    let signal = interrupted_signal(thread);
    if signal == 0 && resume_interrupted_call(&mut registers) {
        let _ = transfer_registers(libc::PTRACE_SETREGSET as _, thread, &mut registers);
    }
    let _ = request(libc::PTRACE_DETACH as _, thread, signal);
    Ok(Snapshot {
        thread,
        program_counter: registers[counter],
        registers: order.iter().map(|&place| registers[place]).collect(),
        stack_pointer: registers[pointer],
        stack,
    })
}

/// Waits for the thread to stop, and returns its registers. It polls, because the shell's own `waitpid`
/// takes the notification of the stop.
fn await_stop(thread: i32) -> Result<RegisterSet> {
    let (started, mut registers) = (Instant::now(), [0; 64]);
    while transfer_registers(libc::PTRACE_GETREGSET as _, thread, &mut registers).is_err() {
        if started.elapsed() > STOP_LIMIT {
            let state = status_field(thread, "State").context(HAS_ENDED)?;
            bail!("it does not stop, and is in state {state}");
        }
        thread::sleep(Duration::from_micros(100));
    }
    Ok(registers)
}

/// The signal that has stopped the thread before our interrupt did, or 0. It must be passed on when we
/// detach.
fn interrupted_signal(thread: i32) -> c_int {
    // SAFETY: all zeros is a valid siginfo_t, and the call writes no more than one.
    let info = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::ptrace(libc::PTRACE_GETSIGINFO, thread, ptr::null_mut::<c_void>(), &raw mut info);
        info
    };
    if info.si_code >> 8 == libc::PTRACE_EVENT_STOP { 0 } else { info.si_signo }
}

/// Changes `registers` so that a system call which our stop has interrupted is restarted, and returns
/// whether it has. The thread may have entered the call just as it was stopped. Linux restarts most calls,
/// but fails those listed here with EINTR (the ones on sockets only if they have a time-out). None of them
/// has done anything by then.
#[cfg(target_arch = "x86_64")]
fn resume_interrupted_call(registers: &mut RegisterSet) -> bool {
    use libc::*;
    const ERESTARTNOHAND: i64 = 514;
    let calls = [
        SYS_epoll_wait,
        SYS_epoll_pwait,
        SYS_rt_sigtimedwait,
        SYS_semop,
        SYS_semtimedop,
        SYS_io_getevents,
        SYS_read,
        SYS_readv,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_accept,
        SYS_accept4,
        SYS_write,
        SYS_writev,
        SYS_sendto,
        SYS_sendmsg,
    ];
    let (call, result) = (registers[ORIG_RAX as usize] as i64, &mut registers[RAX as usize]);
    let was_interrupted = *result as i64 == -i64::from(EINTR) && calls.contains(&call);
    if was_interrupted {
        *result = -ERESTARTNOHAND as u64;
    }
    was_interrupted
}

#[cfg(not(target_arch = "x86_64"))]
fn resume_interrupted_call(_: &mut RegisterSet) -> bool {
    false
}

fn request(what: u32, thread: i32, signal: c_int) -> nix::Result<c_long> {
    let (none, signal) = (ptr::null_mut::<c_void>(), signal as c_long);
    // SAFETY: the requests that come here take a number, and touch no memory of ours.
    Errno::result(unsafe { libc::ptrace(what as _, thread, none, signal) })
}

fn transfer_registers(what: u32, thread: i32, registers: &mut RegisterSet) -> nix::Result<c_long> {
    let mut buffer =
        libc::iovec { iov_base: registers.as_mut_ptr().cast(), iov_len: size_of::<RegisterSet>() };
    // SAFETY: the kernel reads or writes no more than the buffer's length.
    Errno::result(unsafe {
        libc::ptrace(what as _, thread, libc::NT_PRSTATUS as c_long, &raw mut buffer)
    })
}

fn ptrace_error(thread: i32, errno: Errno) -> anyhow::Error {
    match Status::of(thread) {
        Some(status) if status.is_traced() => {
            anyhow!("a debugger is attached to it; ask that, or detach it")
        }
        Some(_) if errno != Errno::ESRCH => forbidden(),
        _ => anyhow!(HAS_ENDED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_yields_is_not_taken_for_one_in_a_long_system_call() {
        let start = CpuUsage { at: Instant::now(), sleeps: 0, switches: 0, user: 0, system: 0 };
        let is_busy = |user, system, switches| {
            CpuUsage { user, system, switches, ..start }.is_busy_in_kernel_since(&start)
        };
        assert!(is_busy(0, 2, 0) && is_busy(0, 20, 70));
        assert!(!is_busy(0, 1, 400) && !is_busy(1, 5, 0) && !is_busy(0, 0, 0));
    }
}

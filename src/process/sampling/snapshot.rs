//! Stops a thread for as long as it takes to copy its registers and the top of its stack.

use std::ffi::{c_int, c_long, c_void};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use std::{ptr, thread};

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::processes::status_field;

/// Only the top 64 KiB of the stack is copied while the thread is stopped. Deeper frames are read
/// afterwards, which is safe in a hung rank as they don't change.
const STACK_BYTES: usize = 64 << 10;

/// A thread that waits for a disk or a file server does not stop until that has answered.
const STOP_LIMIT: Duration = Duration::from_secs(1);

/// Where the kernel's register set has the program counter, the stack pointer and DWARF's registers.
#[cfg(target_arch = "x86_64")]
const LAYOUT: Option<(usize, usize, &[usize])> =
    Some((16, 19, &[10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16]));
#[cfg(target_arch = "aarch64")]
#[rustfmt::skip]
const LAYOUT: Option<(usize, usize, &[usize])> = Some((32, 31, &[
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
    16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
]));
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const LAYOUT: Option<(usize, usize, &[usize])> = None;

type RegisterSet = [u64; 64];

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub pid: i32,
    pub program_counter: u64,
    /// In DWARF's order.
    pub registers: Vec<u64>,
    pub stack_pointer: u64,
    pub stack: bytes::Bytes,
}

/// With the process's memory, for what lies beyond the copy.
pub fn take(pid: i32, thread: i32) -> Result<(Snapshot, File)> {
    // The end of the tracing thread lets go even of a thread that has not stopped.
    thread::scope(|scope| {
        let tracer = thread::Builder::new().spawn_scoped(scope, || trace(pid, thread))?;
        tracer.join().map_err(|_| anyhow!("sampling it has panicked"))?
    })
}

fn trace(pid: i32, thread: i32) -> Result<(Snapshot, File)> {
    let (counter, pointer, order) = LAYOUT.context("stacks need an x86-64 or AArch64 processor")?;
    request(libc::PTRACE_SEIZE as _, thread, 0).map_err(|errno| why_not(thread, errno))?;
    let memory = File::open(format!("/proc/{pid}/mem")).context("cannot read its memory")?;
    let mut stack = vec![0; STACK_BYTES];
    request(libc::PTRACE_INTERRUPT as _, thread, 0).map_err(|errno| why_not(thread, errno))?;
    let mut registers = await_stop(thread)?;
    // The read ends early where the stack does.
    let length = memory.read_at(&mut stack, registers[pointer]).unwrap_or(0);
    let signal = interrupted_signal(thread);
    if signal == 0 && resume_interrupted_call(&mut registers) {
        let _ = transfer(libc::PTRACE_SETREGSET as _, thread, &mut registers);
    }
    let _ = request(libc::PTRACE_DETACH as _, thread, signal);
    stack.truncate(length);
    let snapshot = Snapshot {
        pid,
        program_counter: registers[counter],
        registers: order.iter().map(|&place| registers[place]).collect(),
        stack_pointer: registers[pointer],
        stack: stack.into(),
    };
    Ok((snapshot, memory))
}

/// This polls, as the shell's own `waitpid` takes the news of a stop.
fn await_stop(thread: i32) -> Result<RegisterSet> {
    let (started, mut registers) = (Instant::now(), [0; 64]);
    while transfer(libc::PTRACE_GETREGSET as _, thread, &mut registers).is_err() {
        if started.elapsed() > STOP_LIMIT {
            let state = status_field(thread, "State").context("it has just ended")?;
            bail!("it does not stop, and is in state {state}");
        }
        thread::sleep(Duration::from_micros(100));
    }
    Ok(registers)
}

/// The signal that stopped the thread before we could, which it must still get. Else 0.
fn interrupted_signal(thread: i32) -> c_int {
    // SAFETY: all zeros is a valid siginfo_t, and the call writes no more than one.
    let info = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::ptrace(libc::PTRACE_GETSIGINFO, thread, ptr::null_mut::<c_void>(), &raw mut info);
        info
    };
    if info.si_code >> 8 == libc::PTRACE_EVENT_STOP { 0 } else { info.si_signo }
}

/// Linux restarts most system calls after a stop, but fails these few with EINTR.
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

fn transfer(what: u32, thread: i32, registers: &mut RegisterSet) -> nix::Result<c_long> {
    let mut buffer =
        libc::iovec { iov_base: registers.as_mut_ptr().cast(), iov_len: size_of::<RegisterSet>() };
    // SAFETY: the kernel reads or writes no more than the buffer's length.
    Errno::result(unsafe {
        libc::ptrace(what as _, thread, libc::NT_PRSTATUS as c_long, &raw mut buffer)
    })
}

fn why_not(thread: i32, errno: Errno) -> anyhow::Error {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let is_traced = status_field(thread, "TracerPid").is_some_and(|tracer| tracer != "0");
    anyhow!(refusal(errno, is_traced, scope.trim()))
}

fn refusal(errno: Errno, is_traced: bool, yama_scope: &str) -> String {
    match (errno, yama_scope) {
        (Errno::ESRCH, _) => "it has just ended".into(),
        _ if is_traced => "a debugger is attached to it; ask that, or detach it".into(),
        (_, "2") => "the kernel forbids tracing (Yama's ptrace_scope is 2); an administrator can \
            allow it with `sysctl kernel.yama.ptrace_scope=1`"
            .into(),
        (_, "3") => "the kernel forbids tracing (Yama's ptrace_scope is 3); an administrator can \
            set kernel.yama.ptrace_scope=1 and reboot"
            .into(),
        _ => format!(
            "the kernel forbids tracing it ({}); the program must not be setuid or turn off \
             PR_SET_DUMPABLE, a container must allow ptrace (--cap-add=SYS_PTRACE), and SELinux \
             needs deny_ptrace off",
            errno.desc()
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_by_yama_gives_the_setting_that_cures_it() {
        assert!(refusal(Errno::EPERM, false, "2").contains("sysctl kernel.yama.ptrace_scope=1"));
        assert!(refusal(Errno::EPERM, false, "3").contains("reboot"));
        assert!(!refusal(Errno::EPERM, false, "1").contains("yama"));
    }
}

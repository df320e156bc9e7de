//! Stops a running thread for a moment.

use std::ffi::{c_int, c_long, c_void};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;

use super::registers::{Order, Registers};
use crate::memory::{HAS_ENDED, forbidden};
use crate::processes::{Status, status_field};

/// A thread that waits for a disk or a file server does not stop until that has answered.
const STOP_LIMIT: Duration = Duration::from_secs(1);

/// The order of the kernel's register set.
#[cfg(target_arch = "x86_64")]
const ORDER: Option<Order> = Some(Order {
    program_counter: 16,
    stack_pointer: 19,
    dwarf: &[10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16],
});
#[cfg(not(target_arch = "x86_64"))]
const ORDER: Option<Order> = Order::OF_AARCH64;

type RegisterSet = [u64; 64];

/// Calls `copy` while the thread is stopped.
pub fn while_stopped<T: Send>(thread: i32, copy: impl FnOnce(Registers) -> T + Send) -> Result<T> {
    // The tracer is a thread of its own: when that exits, the kernel detaches even from a thread that has
    // not stopped.
    thread::scope(|scope| {
        let tracer = thread::Builder::new().spawn_scoped(scope, || stop_and_copy(thread, copy))?;
        tracer.join().map_err(|_| anyhow!("sampling it has panicked"))?
    })
}

fn stop_and_copy<T>(thread: i32, copy: impl FnOnce(Registers) -> T) -> Result<T> {
    let order = ORDER.context("stacks need an x86-64 or AArch64 processor")?;
    request(libc::PTRACE_SEIZE as _, thread, 0).map_err(|errno| ptrace_error(thread, errno))?;
    request(libc::PTRACE_INTERRUPT as _, thread, 0).map_err(|errno| ptrace_error(thread, errno))?;
    let mut registers = await_stop(thread)?;
    let copied = copy(order.read(&registers));
    let signal = interrupted_signal(thread);
    if signal == 0 && resume_interrupted_call(&mut registers) {
        let _ = transfer_registers(libc::PTRACE_SETREGSET as _, thread, &mut registers);
    }
    let _ = request(libc::PTRACE_DETACH as _, thread, signal);
    Ok(copied)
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
        Some(_) if errno != Errno::ESRCH => forbidden(thread),
        _ => anyhow!(HAS_ENDED),
    }
}

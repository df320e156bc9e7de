//! How a thread has used the CPU and its files, as /proc shows it.

use std::fs;
use std::time::{Duration, Instant};

use crate::processes::{Stat, Status};

/// The unit of the times in /proc, on every processor that we support.
const TICK: Duration = Duration::from_millis(10);

/// A thread that is switched out this often in a clock tick must be yielding, as the scheduler's own time
/// slices are far longer.
const SWITCHES_PER_TICK_IF_YIELDING: u64 = 100;

/// A thread that has less than one part in this many of a CPU is idle, as that of a progress bar is.
const IDLE_SHARE: u32 = 20;

#[derive(Clone, Copy)]
pub struct Usage {
    pub at: Instant,
    pub sleeps: u64,
    /// How often it was switched out while it could still run: it was preempted, or has yielded.
    switches: u64,
    /// CPU time in user mode and in the kernel, in clock ticks.
    user: u64,
    system: u64,
    /// What it has read and written, or 0 if the kernel does not count that.
    pub bytes: u64,
}

impl Usage {
    pub fn of(pid: i32, thread: i32) -> Option<Self> {
        let (stat, status) = (Stat::of_thread(pid, thread)?, Status::of(thread)?);
        let count = |name| status.field(name)?.parse().ok();
        Some(Self {
            at: Instant::now(),
            sleeps: count("voluntary_ctxt_switches")?,
            switches: count("nonvoluntary_ctxt_switches")?,
            user: stat.user_ticks,
            system: stat.system_ticks,
            bytes: bytes_in(&format!("/proc/{pid}/task/{thread}/io")),
        })
    }

    /// Whether the thread may have been in one long system call since `earlier`. Kernel time alone does not
    /// show that: a rank that yields as it waits for a message is also in the kernel for much of its time,
    /// and on a crowded CPU gets a tick only every few seconds. Its many switches tell it apart.
    pub fn is_busy_in_kernel_since(&self, earlier: &Self) -> bool {
        let ticks = self.system.saturating_sub(earlier.system);
        let switches = self.switches.saturating_sub(earlier.switches);
        self.user == earlier.user && switches < ticks * SWITCHES_PER_TICK_IF_YIELDING
    }

    fn time_since(&self, earlier: &Self) -> Duration {
        TICK * (self.user + self.system).saturating_sub(earlier.user + earlier.system) as u32
    }

    /// Whether the thread has had no time at all to notice a message.
    pub fn is_starved_since(&self, earlier: &Self) -> bool {
        self.time_since(earlier).is_zero() && self.switches == earlier.switches
    }

    pub fn is_idle_since(&self, earlier: &Self) -> bool {
        self.time_since(earlier) <= TICK + self.at.duration_since(earlier.at) / IDLE_SHARE
    }

    /// Whether a thread that sleeps now has done so all the time.
    pub fn has_slept_since(&self, earlier: &Self) -> bool {
        (self.sleeps, self.switches) == (earlier.sleeps, earlier.switches)
    }
}

/// What all threads of a process have read and written.
pub fn bytes_of(pid: i32) -> u64 {
    bytes_in(&format!("/proc/{pid}/io"))
}

/// The first two counters grow only as a system call returns, and the others as a file system works.
fn bytes_in(file: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    let counters = text.lines().filter_map(|line| line.split_once(": "));
    let wanted =
        counters.filter(|(name, _)| ["rchar", "wchar", "read_bytes", "write_bytes"].contains(name));
    wanted.filter_map(|(_, count)| count.parse::<u64>().ok()).sum()
}

/// Whether a thread waits for a lock, or for another thread.
pub fn is_in_futex(thread: i32) -> bool {
    let call = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
    call.split(' ').next().and_then(|number| number.parse().ok()) == Some(libc::SYS_futex)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_yields_is_not_taken_for_one_in_a_long_system_call() {
        let start =
            Usage { at: Instant::now(), sleeps: 0, switches: 0, user: 0, system: 0, bytes: 0 };
        let is_busy = |user, system, switches| {
            Usage { user, system, switches, ..start }.is_busy_in_kernel_since(&start)
        };
        assert!(is_busy(0, 2, 0) && is_busy(0, 20, 70));
        assert!(!is_busy(0, 1, 400) && !is_busy(1, 5, 0) && !is_busy(0, 0, 0));
    }
}

//! Processes and threads, as /proc shows them.

use std::collections::{BTreeMap, VecDeque};
use std::fs;

/// The children of each process on this machine.
pub struct ProcessTree(BTreeMap<i32, Vec<i32>>);

impl ProcessTree {
    /// Reads each process's parent, as not every kernel lists a process's children.
    pub fn read() -> Self {
        let mut children = BTreeMap::<_, Vec<_>>::new();
        for pid in numbers_in("/proc") {
            if let Some(parent) = status_field(pid, "PPid").and_then(|text| text.parse().ok()) {
                children.entry(parent).or_default().push(pid);
            }
        }
        Self(children)
    }

    pub fn children_of(&self, pid: i32) -> impl Iterator<Item = i32> {
        self.0.get(&pid).into_iter().flatten().copied()
    }
}

/// A process and its descendants, the nearest first. If the kernel does not list children, only the process
/// itself.
pub fn family_of(pid: i32) -> impl Iterator<Item = i32> {
    const MOST: usize = 4096;
    let (mut queue, mut last) = (VecDeque::from([pid]), None);
    let next = move || {
        if let Some(parent) = last {
            queue.extend(listed_children(parent));
        }
        last = queue.pop_front();
        last
    };
    std::iter::from_fn(next).take(MOST)
}

/// The children of a process, or none if the kernel does not list them.
pub fn listed_children(pid: i32) -> Vec<i32> {
    let of_thread = |thread| fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).ok();
    let lists: String = threads_of(pid).into_iter().filter_map(of_thread).collect();
    lists.split(' ').filter_map(|id| id.parse().ok()).collect()
}

/// Signals a rank, or its whole process group if it leads one. As under mpirun, the processes that it has
/// started then get the signal too.
pub fn signal(rank_pid: i32, signal: i32) {
    // SAFETY: the calls touch no memory. nix's wrappers lack the real-time signals.
    unsafe {
        if libc::killpg(rank_pid, signal) < 0 {
            libc::kill(rank_pid, signal);
        }
    }
}

pub fn threads_of(pid: i32) -> Vec<i32> {
    numbers_in(&format!("/proc/{pid}/task"))
}

pub fn status_field(pid: i32, name: &str) -> Option<String> {
    Some(Status::of(pid)?.field(name)?.to_owned())
}

/// The kernel's view of a process or a thread.
pub struct Status(String);

impl Status {
    pub fn of(pid: i32) -> Option<Self> {
        Some(Self(
            String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into_owned(),
        ))
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    }

    pub fn is_traced(&self) -> bool {
        self.field("TracerPid").is_some_and(|tracer| tracer != "0")
    }

    /// Whether a signal has stopped the process, or a debugger is attached to it.
    pub fn is_stopped(&self) -> bool {
        self.is_traced() || self.field("State").is_some_and(|state| state.starts_with(['T', 't']))
    }
}

/// Some fields of a thread's `stat` file.
pub struct Stat {
    /// Whether it is a fork of its parent, and has run no program of its own.
    pub is_mere_fork: bool,
    pub user_ticks: u64,
    pub system_ticks: u64,
    /// When it started. This tells it from a later process with the same id.
    pub started: u64,
    /// The address at which the main thread's stack begins.
    pub stack_base: u64,
}

impl Stat {
    pub fn of_thread(pid: i32, thread: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/task/{thread}/stat")).ok()?;
        // The fields are counted from the last `)`, as the thread's name before that may hold anything.
        let rest = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        // `number` is the field's in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            is_mere_fork: field(9)? & libc::PF_FORKNOEXEC as u64 != 0,
            user_ticks: field(14)?,
            system_ticks: field(15)?,
            started: field(22)?,
            stack_base: field(28)?,
        })
    }
}

pub fn numbers_in(dir: &str) -> Vec<i32> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

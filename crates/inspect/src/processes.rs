//! A rank's processes, as /proc shows them. If the rank is a script, its MPI program is one of its
//! descendants.

use std::cell::OnceCell;
use std::collections::{BTreeMap, VecDeque};
use std::fs;

use memchr::memmem;

/// Finds the MPI processes of ranks. Most ranks are their own MPI process, so all of /proc is read only
/// when one is not.
#[derive(Default)]
pub struct MpiProcesses(OnceCell<ProcessTree>);

impl MpiProcesses {
    pub fn of(&self, rank_pid: i32) -> i32 {
        match has_mpi(&maps_of(rank_pid)) {
            true => rank_pid,
            false => self.0.get_or_init(ProcessTree::read).mpi_process(rank_pid),
        }
    }
}

fn maps_of(pid: i32) -> Vec<u8> {
    fs::read(format!("/proc/{pid}/maps")).unwrap_or_default()
}

fn has_mpi(maps: &[u8]) -> bool {
    ["/libmpi", "/libpmix"].iter().any(|name| memmem::find(maps, name.as_ref()).is_some())
}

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

    /// The rank's nearest descendant that has loaded MPI or PMIx. If none has, the deepest one, which is
    /// what its ancestors wait for.
    fn mpi_process(&self, rank_pid: i32) -> i32 {
        if !self.0.contains_key(&rank_pid) {
            return rank_pid;
        }
        let (mut queue, mut farthest) = (VecDeque::from([rank_pid]), rank_pid);
        // The loop is bounded, as pids that were reused while the tree was read could form a cycle.
        for _ in 0..=self.0.values().map(Vec::len).sum() {
            let Some(pid) = queue.pop_front() else { break };
            let maps = maps_of(pid);
            if has_mpi(&maps) {
                return pid;
            }
            // A zombie has no maps.
            if !maps.is_empty() {
                farthest = pid;
            }
            queue.extend(self.children_of(pid));
        }
        farthest
    }
}

/// A process and its descendants, the nearest first. If the kernel does not list children, only the process
/// itself.
pub fn family_of(pid: i32) -> impl Iterator<Item = i32> {
    const MOST: usize = 4096;
    let (mut queue, mut last) = (VecDeque::from([pid]), None);
    let next = move || {
        if let Some(parent) = last {
            for thread in threads_of(parent) {
                let children = fs::read_to_string(format!("/proc/{parent}/task/{thread}/children"));
                queue.extend(
                    children.unwrap_or_default().split(' ').filter_map(|id| id.parse::<i32>().ok()),
                );
            }
        }
        last = queue.pop_front();
        last
    };
    std::iter::from_fn(next).take(MOST)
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

pub fn numbers_in(dir: &str) -> Vec<i32> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

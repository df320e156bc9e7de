//! Which of a rank's processes take part in its communication.
//!
//! A rank is a tree of processes. Its MPI program may run under a script or a debugger. It may be a launcher
//! such as torchrun, with several workers. And a worker has helpers, such as a DataLoader's, that have loaded
//! the same libraries and never call them.

use std::cell::OnceCell;
use std::collections::{HashMap, VecDeque};
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use crate::maps::{Libraries, Maps};
use crate::processes::{ProcessTree, Stat, Status, listed_children, threads_of};

/// The most processes of one rank that are looked at, and of all ranks whose libraries are remembered.
const MOST_PROCESSES: usize = 4096;

/// The variables in which launchers number their workers.
const NUMBERING: [&str; 4] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK"];

/// The threads that PyTorch starts for a process group.
const GROUP_THREADS: [&str; 3] = ["pt_gloo", "gloo_tcp", "pt_nccl"];

/// Programs whose descendants are the ranks of other jobs, which are watched there.
const OTHER_HOSTS: [&str; 3] = ["flux-broker", "flux-shell", "flux-pmix"];

#[derive(Clone)]
pub struct Member {
    pub pid: i32,
    pub started: u64,
    /// The number that a launcher within the rank has given it.
    pub worker: Option<u32>,
    pub libraries: Libraries,
}

impl Member {
    pub fn is_alive(&self) -> bool {
        Stat::of_thread(self.pid, self.pid).is_some_and(|stat| stat.started == self.started)
    }

    pub fn is_stopped(&self) -> bool {
        Status::of(self.pid).is_some_and(|status| status.is_stopped())
    }
}

pub struct Family {
    pub members: Vec<Member>,
    /// The process to show if there is no member: the nearest that has loaded PMIx, or else the deepest,
    /// which is what its ancestors wait for.
    pub stand_in: Member,
    /// Whether the kernel hides the libraries of some process.
    pub is_hidden: bool,
}

impl Family {
    pub fn shown(self) -> Vec<Member> {
        if self.members.is_empty() { vec![self.stand_in] } else { self.members }
    }
}

/// A process with a communication library.
struct Candidate {
    member: Member,
    /// The index of the nearest ancestor that is a candidate too.
    ancestor: Option<usize>,
    is_mere_fork: bool,
}

#[derive(Default)]
pub struct Scanner {
    /// By pid, each with the name and the amount of code that the process had then. Reading a process's
    /// maps is costly, and needless until those change.
    known: HashMap<i32, (String, Libraries)>,
}

impl Scanner {
    pub fn family_of(&mut self, rank_pid: i32) -> Family {
        let (mut candidates, tree) = (Vec::<Candidate>::new(), OnceCell::new());
        let lists_children = Path::new("/proc/thread-self/children").exists();
        let plain = |pid, libraries| Member { pid, started: 0, worker: None, libraries };
        let (mut stand_in, mut is_hidden) = (plain(rank_pid, Libraries::default()), false);
        let mut queue = VecDeque::from([(rank_pid, None)]);
        for _ in 0..MOST_PROCESSES {
            let Some((pid, mut ancestor)) = queue.pop_front() else { break };
            // A zombie has no memory.
            let Some(status) = Status::of(pid).filter(|it| it.field("VmSize").is_some()) else {
                continue;
            };
            let name = status.field("Name").unwrap_or_default();
            let is_host = OTHER_HOSTS.iter().any(|host| name.starts_with(host));
            let libraries = self.libraries(pid, &status);
            is_hidden |= matches!(libraries, Err(ErrorKind::PermissionDenied));
            let member = plain(pid, libraries.unwrap_or_default());
            if let Some(stat) =
                member.libraries.communicates().then(|| Stat::of_thread(pid, pid)).flatten()
            {
                let member = Member { started: stat.started, ..member };
                candidates.push(Candidate { member, ancestor, is_mere_fork: stat.is_mere_fork });
                ancestor = Some(candidates.len() - 1);
            } else if !stand_in.libraries.has_pmix {
                stand_in = member;
            }
            if !is_host {
                let children = match lists_children {
                    true => listed_children(pid),
                    false => tree.get_or_init(ProcessTree::read).children_of(pid).collect(),
                };
                queue.extend(children.into_iter().map(|child| (child, ancestor)));
            }
        }
        Family { members: members_among(candidates, rank_pid), stand_in, is_hidden }
    }

    fn libraries(&mut self, pid: i32, status: &Status) -> Result<Libraries, ErrorKind> {
        let fields = ["Name", "VmExe", "VmLib"].map(|name| status.field(name).unwrap_or_default());
        let code = fields.concat();
        if let Some((_, libraries)) = self.known.get(&pid).filter(|(known, _)| *known == code) {
            return Ok(libraries.clone());
        }
        if self.known.len() >= MOST_PROCESSES {
            self.known.clear();
        }
        let libraries = Libraries::in_maps(&Maps::of(pid).map_err(|error| error.kind())?);
        self.known.insert(pid, (code, libraries.clone()));
        Ok(libraries)
    }
}

/// `candidates` has ancestors before their descendants.
fn members_among(candidates: Vec<Candidate>, rank_pid: i32) -> Vec<Member> {
    if candidates.len() < 2 {
        return candidates.into_iter().map(|candidate| candidate.member).collect();
    }
    let numbers: Vec<_> = candidates.iter().map(|it| numbers_of(it.member.pid)).collect();
    let (mut members, mut is_launcher) = (Vec::new(), vec![false; candidates.len()]);
    let has_mpi: Vec<_> = candidates.iter().map(|it| it.member.libraries.has_mpi).collect();
    let of_rank = numbers_of(rank_pid);
    for (index, candidate) in candidates.into_iter().enumerate().rev() {
        let Candidate { mut member, ancestor, is_mere_fork } = candidate;
        let is_like = |it: usize| numbers[it] == numbers[index] && (has_mpi[it] || !has_mpi[index]);
        let is_helper = ancestor.is_some_and(|it| is_mere_fork || is_like(it));
        let is_member = !(is_helper || is_launcher[index]) || has_process_group(&member);
        if let Some(ancestor) = ancestor {
            is_launcher[ancestor] |= is_member || is_launcher[index];
        }
        let mut pairs = numbers[index].into_iter().zip(of_rank);
        member.worker = pairs.find_map(|(own, inherited)| own.filter(|_| own != inherited));
        members.extend(is_member.then_some(member));
    }
    members.reverse();
    members
}

/// The value of each of [`NUMBERING`] that the process was started with.
fn numbers_of(pid: i32) -> [Option<u32>; NUMBERING.len()] {
    let entries = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let entries = String::from_utf8_lossy(&entries);
    NUMBERING.map(|name| {
        entries.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    })
}

fn has_process_group(&Member { pid, ref libraries, .. }: &Member) -> bool {
    let is_of_group = |thread| {
        let name = fs::read_to_string(format!("/proc/{pid}/task/{thread}/comm"));
        name.is_ok_and(|name| GROUP_THREADS.iter().any(|start| name.starts_with(start)))
    };
    libraries.has_torch && threads_of(pid).into_iter().any(is_of_group)
}

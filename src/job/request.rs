//! What ranks ask of their node, and the answers, free of libpmix's types.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::directory::{NameRequest, Process, Published};
use super::spawn::Spawn;
use super::{IdSet, JobMap, Namespace, Proc, Rank};

/// Something a rank waits for.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// All of this node's members have arrived at a collective, bringing `data`.
    Collective {
        what: Collective,
        data: Bytes,
        timeout: Option<Duration>,
    },
    /// The data that a rank on another node has committed, once it holds `key`.
    Fetch {
        target: Proc,
        key: Option<String>,
        timeout: Option<Duration>,
    },
    /// Another job's own keys.
    Introduce(Namespace),
    #[doc(hidden)]
    IntroduceWithin(Namespace, Duration),
    Names(NameRequest),
    Spawn(Spawn),
    /// The running jobs, and perhaps a process table.
    Survey(Option<Table>),
    /// Where the ranks of a job are, or else those of all the jobs that this node knows.
    Resolve(Option<Namespace>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Table {
    /// `None` for this job.
    pub job: Option<Namespace>,
    pub this_node_only: bool,
}

impl Request {
    pub(crate) fn timeout_mut(&mut self) -> Option<&mut Duration> {
        match self {
            Self::Collective { timeout, .. } | Self::Fetch { timeout, .. } => timeout.as_mut(),
            Self::IntroduceWithin(_, timeout) => Some(timeout),
            _ => None,
        }
    }

    /// The jobs whose layout is needed to meet it.
    pub fn jobs(&self) -> Vec<Namespace> {
        match self {
            Self::Collective { what, .. } => what.members.jobs().collect(),
            Self::Fetch { target: Proc { job, .. }, .. }
            | Self::Introduce(job)
            | Self::IntroduceWithin(job, _)
            | Self::Resolve(Some(job))
            | Self::Survey(Some(Table { job: Some(job), .. })) => vec![*job],
            Self::Names(_) | Self::Spawn(_) | Self::Survey(_) | Self::Resolve(None) => Vec::new(),
        }
    }
}

pub type Answer = Result<Reply, Refusal>;

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Done,
    Data(Bytes),
    Found(Vec<Published>),
    Spawned(Namespace),
    Resolved(Vec<Arc<JobMap>>),
    Survey {
        jobs: Vec<Namespace>,
        processes: Vec<Process>,
    },
    /// The outcome of a collective: everyone's data, and a number that no other has had.
    Gathered {
        data: Bytes,
        context: u64,
    },
}

/// Why a request was not met.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Refusal {
    BadParameter,
    CannotStart,
    Exists,
    NotFound,
    NotSupported,
    Timeout,
    /// A process or job that it needed has ended.
    Unreachable,
}

/// All that tells one collective from another: PMIx gives them no id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Collective {
    pub kind: Kind,
    pub members: Members,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Fence,
    Connect,
    Disconnect,
    Group(String),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fence => "a fence",
            Self::Connect => "a connect",
            Self::Disconnect => "a disconnect",
            Self::Group(_) => "a group construction",
        })
    }
}

/// Ranks of one job or of several.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Members(BTreeMap<Namespace, Option<IdSet>>);

impl Members {
    /// Adds one rank of a job, or all of them.
    pub fn add(&mut self, job: Namespace, rank: Option<Rank>) {
        match (self.0.entry(job).or_insert_with(|| Some(IdSet::default())), rank) {
            (Some(ranks), Some(rank)) => ranks.insert(rank),
            (ranks, _) => *ranks = None,
        }
    }

    pub fn jobs(&self) -> impl Iterator<Item = Namespace> + '_ {
        self.0.keys().copied()
    }

    fn contains(&self, proc: Proc) -> bool {
        let ranks = self.0.get(&proc.job);
        ranks.is_some_and(|ranks| ranks.as_ref().is_none_or(|ranks| ranks.contains(proc.rank)))
    }

    /// The members from a job that has `size` ranks.
    pub fn ranks_of(&self, job: Namespace, size: u32) -> IdSet {
        match self.0.get(&job) {
            Some(Some(ranks)) => ranks.clone(),
            Some(None) => IdSet::below(size),
            None => IdSet::default(),
        }
    }
}

/// A request of a local rank that libpmix has not answered yet.
#[derive(Debug)]
pub struct Wait {
    pub rank: Rank,
    pub age: Duration,
    pub what: Awaited,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Awaited {
    Collective(Collective),
    /// A fence that is recognisably this part of an MPI program.
    Stage(Stage, Collective),
    Get(Proc),
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    StartUp,
    Finalize,
}

impl Awaited {
    pub(crate) fn collective(&self) -> Option<&Collective> {
        match self {
            Self::Collective(what) | Self::Stage(_, what) => Some(what),
            Self::Get(_) => None,
        }
    }

    pub(crate) fn needs(&self, proc: Proc) -> bool {
        match self {
            Self::Collective(what) | Self::Stage(_, what) => what.members.contains(proc),
            Self::Get(target) => *target == proc,
        }
    }
}

/// What a local rank has committed for ranks on other nodes.
#[derive(Debug)]
pub struct Committed {
    pub data: Option<Bytes>,
    /// The rank had ended before this was read, so there will be no more.
    pub last: bool,
}

/// An event that a rank raised for others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub code: i32,
    pub source: Proc,
    /// The `pmix_data_range_t`, for libpmix to apply on each node.
    pub range: u8,
    /// The attributes, packed by libpmix.
    pub attributes: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Level {
    Debug,
    Notice,
    Warning,
    Error,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Ending {
    Code(u8),
    Signal(u8),
}

impl Ending {
    pub fn from_wait_status(status: i32) -> Self {
        match libc::WIFSIGNALED(status) {
            true => Self::Signal(libc::WTERMSIG(status) as u8),
            false => Self::Code(libc::WEXITSTATUS(status) as u8),
        }
    }

    /// The exit status as a shell reports it.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(number) => match nix::sys::signal::Signal::try_from(i32::from(number)) {
                Ok(signal) => write!(f, "was killed by {signal}"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
        }
    }
}

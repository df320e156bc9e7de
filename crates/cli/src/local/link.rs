//! What the launcher and a node process say to each other, in frames on a socket pair.

use std::ffi::OsString;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::thread;

use anyhow::Result;
use bytes::Bytes;
use flux_pmix_core::job::{
    Address, Affinity, App, BrokerRank, Child, ChildEvent, Ending, Failure, JobId, JobMap,
    Namespace, NodeIndex, Options, Origin, Rank, Rules,
};
pub use flux_pmix_inspect::framing::{read, write};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum ToNode {
    Start(Box<NodeLaunch>),
    Message(Bytes),
    /// A signal for all of the node's ranks. `terminates` is set if it is sent to end the job.
    Signal {
        signal: i32,
        terminates: bool,
    },
    /// For a leader: this node has died.
    Lost(BrokerRank),
    Child(Namespace, ChildEvent),
    JobEnded(JobId, Option<Failure>),
}

#[derive(Serialize, Deserialize)]
pub enum ToLauncher {
    Message(Address, Bytes),
    Fail(Failure),
    Exited(Rank, Ending),
    Spawn(Box<(JobMap, Child)>),
    Cancel(Namespace),
    Watch(JobId),
}

/// One node's share of a job.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeLaunch {
    pub map: JobMap,
    pub node: NodeIndex,
    pub apps: Vec<App>,
    pub origin: Option<Origin>,
    pub settings: Settings,
    /// Whether the start of a line of output is sent without waiting for its end.
    pub is_raw: bool,
    /// Each node makes its directories inside these.
    pub tmpdir: PathBuf,
    pub shm_dir: PathBuf,
}

/// What the user has chosen for a job.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    /// The user's command exactly as given, which need not be UTF-8. Empty if the job's apps have it.
    pub command: Vec<OsString>,
    pub options: Options,
    pub rules: Rules,
    pub affinity: Affinity,
    /// The machine as hwloc XML, if mpiexec has loaded that already.
    pub topology: Option<String>,
    /// The rank that reads the launcher's input.
    pub stdin: Option<Rank>,
    pub verbose: bool,
}

impl Settings {
    /// For a spawned job that has nodes of its own.
    pub fn for_child(&self) -> Self {
        let is_planned = matches!(self.affinity, Affinity::Planned(_));
        Self {
            command: Vec::new(),
            options: self.options.for_child(),
            rules: self.rules.for_child(),
            affinity: if is_planned { Affinity::Inherited } else { self.affinity.clone() },
            stdin: None,
            ..self.clone()
        }
    }
}

/// The launcher's number for a job that is not spawned inside another.
pub fn id_of(name: Namespace) -> JobId {
    name.home.job + JobId::from(name.index)
}

/// Starts a thread that sends `event(Some(frame))` for each frame, and `event(None)` when the link
/// closes. As both sides always read, neither can block the other's writes.
pub fn listen<T: DeserializeOwned, E: Send + 'static>(
    link: &UnixStream,
    events: Sender<E>,
    event: impl Fn(Option<T>) -> E + Send + 'static,
) -> Result<()> {
    let mut link = BufReader::new(link.try_clone()?);
    thread::Builder::new().spawn(move || {
        while let Ok(frame) = read(&mut link) {
            events.send(event(Some(frame))).ok()?;
        }
        events.send(event(None)).ok()
    })?;
    Ok(())
}

/// Whether the process at the other end is gone.
pub fn is_closed(link: &UnixStream) -> bool {
    // poll reports POLLHUP even if no events are requested.
    poll(&mut [PollFd::new(link.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

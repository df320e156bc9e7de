//! What goes into a node's protocol, and what comes out.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::overlay::Overlay;
use crate::job::command::{Command, Findings};
use crate::job::spawn::{ChildEvent, InsideJob, Origin, SeparateJob};
use crate::job::{
    Address, Answer, App, Collective, Committed, Ending, Event, Failure, JobId, JobMap, Kind,
    Level, Namespace, Options, Proc, Rank, Request, Wait,
};

/// Time since the node started.
pub type Time = Duration;

/// The caller's number for a request, which comes back with the answer.
pub type Ticket = u64;

/// What a node needs to know to take part.
pub struct Config {
    pub job: Arc<JobMap>,
    pub me: Address,
    pub overlay: Overlay,
    pub apps: Vec<App>,
    pub options: Options,
    /// The major version of this node's libpmix.
    pub series: u8,
    /// For a spawned job, the node that started it.
    pub spawner: Option<Address>,
}

#[derive(Debug)]
pub enum Input {
    Tick,
    Received(Bytes),
    Request(Ticket, Request),
    /// All of the job's ranks have been started.
    Launched,
    Forked {
        rank: Rank,
        pid: i32,
    },
    Connected(Rank),
    Finalized(Rank),
    /// A connection ended without finalizing, during this collective if any.
    Dropped(Rank, Option<Kind>),
    /// Some rank has begun to wait.
    Waiting,
    /// The result of [`Effect::Inspect`].
    Inspected(Vec<Wait>),
    /// For the leader alone: the node with this broker rank is gone.
    NodeLost(u32),
    Exited(Rank, Ending),
    Abort {
        rank: Rank,
        status: u8,
    },
    /// A local rank raised an event for ranks beyond this node.
    Raised {
        event: Event,
        beyond_job: bool,
    },
    /// A result of [`Effect::Spawn`].
    Child(Namespace, ChildEvent),
    /// The result of [`Effect::Watch`].
    JobEnded(JobId, Option<Failure>),
    /// The result of [`Effect::ListJobs`].
    JobsListed(Vec<Address>),
    /// The result of [`Effect::ReadCommitted`].
    Committed(Rank, Committed),
    /// [`Effect::ListJobs`] failed, for this reason.
    #[doc(hidden)]
    JobsNotListed(String),
    /// The result of [`Effect::Probe`]: the node's wire format, or `None` if it is not there.
    #[doc(hidden)]
    Probed(Address, Option<u8>),
    /// libpmix has let a collective go ahead without a local rank, and does not say which.
    #[doc(hidden)]
    MemberLost,
    /// An input about the ranks of one of the node's jobs. A bare one is about the host's own.
    #[doc(hidden)]
    Of(Namespace, Box<Input>),
    /// libpmix has completed a connect or a disconnect of local ranks by itself.
    #[doc(hidden)]
    CompletedLocally(Collective),
    /// The job cannot go on at this node.
    #[doc(hidden)]
    Broken(Failure),
    /// The result of the [`Effect::Execute`] with this number.
    #[doc(hidden)]
    Executed(u64, Box<Findings>),
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Send {
        to: Vec<Address>,
        message: Bytes,
    },
    Answer(Ticket, Answer),
    /// Read what a local rank has committed. Unless it has `ended`, wait for its first commit.
    ReadCommitted {
        rank: Rank,
        ended: bool,
    },
    /// Find out what the local ranks are waiting for.
    Inspect,
    /// Give an event to the local ranks.
    Deliver(Event),
    /// Tell the local ranks that this one has died.
    Died(Proc),
    /// Make another job, of this size, known to libpmix.
    Register(Namespace, u32),
    /// Start a job, on some of these hosts if any are named.
    Spawn(Origin, Vec<String>),
    Cancel(Namespace),
    /// Say when this job fails or ends, at once if it has.
    Watch(JobId),
    /// Find the leaders of the user's other jobs.
    ListJobs,
    Log(Level, String),
    /// End the whole job.
    Fail {
        status: u8,
        note: String,
    },
    /// No other node needs this one any more.
    Release,
    /// Find out whether a node is there. One that is merely silent gives no result.
    #[doc(hidden)]
    Probe(Address),
    /// An effect on the ranks of a job spawned inside. A bare one is on those of the host's own.
    #[doc(hidden)]
    Of(Namespace, Box<Effect>),
    /// Register a job and start its local ranks. It leads to [`Input::Launched`] of that job.
    #[doc(hidden)]
    StartInside(Box<InsideJob>),
    /// Send a signal to the local ranks of a job spawned inside.
    #[doc(hidden)]
    Signal(i32),
    /// Start a job of its own. [`Effect::Spawn`] is the released form.
    #[doc(hidden)]
    Submit(Box<SeparateJob>),
    /// Take back a job that has not been placed. It must not start, and its end is not reported.
    #[doc(hidden)]
    Withdraw(Namespace),
    /// Carry out a command on the local ranks of all jobs. It leads to [`Input::Executed`].
    #[doc(hidden)]
    Execute(u64, Command),
    /// Tell the local ranks, in one event, that all ranks of this job have died.
    #[doc(hidden)]
    JobDied(Namespace),
    /// A stall warning has just been given.
    #[doc(hidden)]
    Stalled,
    /// Tell a local rank that a job which it has spawned has ended.
    #[doc(hidden)]
    NotifyEnd {
        parent: Proc,
        child: Namespace,
        failure: Option<Failure>,
    },
}

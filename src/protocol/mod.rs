//! What the nodes of a job say to each other.
//!
//! Nothing here does I/O or reads a clock. The caller passes each [`Input`] to
//! [`Protocol::handle`] with the time, carries out what [`Protocol::poll_effect`] gives, and passes
//! [`Input::Tick`] once [`Protocol::deadline`] has come. Messages between two nodes must arrive
//! in the order sent.
#![forbid(unsafe_code)]

#[path = "query.rs"]
mod census;
#[path = "collective/mod.rs"]
mod collective;
#[path = "engine/context.rs"]
mod context;
#[path = "router.rs"]
mod dispatch;
#[path = "jobs/spawn.rs"]
mod family;
#[path = "health/exits.rs"]
mod fate;
#[path = "health/messages.rs"]
mod message;
mod modex;
#[path = "publish/store.rs"]
mod name_store;
#[path = "publish/mod.rs"]
mod names;
#[path = "jobs/remote_jobs.rs"]
mod peers;
#[path = "collective/place.rs"]
mod place;
#[path = "health/local_ranks.rs"]
mod ranks;
#[path = "health/wait_table.rs"]
mod stalls;
#[path = "health/leader.rs"]
mod supervisor;
#[path = "engine/deadlines.rs"]
mod timers;
#[path = "engine/overlay.rs"]
mod tree;
#[path = "health/local_waits.rs"]
mod waits;
#[path = "engine/wire.rs"]
pub mod wire;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::job::spawn::Origin;
use crate::job::{
    Address, Answer, App, Committed, Ending, Event, Failure, IdSet, JobId, JobMap, Kind, Level,
    Namespace, Options, Proc, Rank, Request, Wait,
};
use census::Censuses;
use collective::Collectives;
use context::Context;
pub use family::ChildEvent;
use family::{Children, Register};
use modex::Modex;
use names::Names;
use peers::Peers;
use ranks::LocalRanks;
pub(crate) use supervisor::ABORT_HOLD;
use supervisor::Supervisor;
pub use tree::Overlay;
use waits::Waits;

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
    /// For the leader alone: the node of this number is gone.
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
    /// The result of [`Effect::Probe`]: the node's [`wire::VERSION`], or `None` if it is not there.
    #[doc(hidden)]
    Probed(Address, Option<u8>),
    /// libpmix has let a collective go ahead without a local rank, and does not say which.
    #[doc(hidden)]
    MemberLost,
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
}

/// One node's part in a job.
pub struct Protocol {
    cx: Context,
    ranks: LocalRanks,
    collectives: Collectives,
    modex: Modex,
    waits: Waits,
    peers: Peers,
    children: Children,
    censuses: Censuses,
    apps: Vec<App>,
    spawner: Option<Address>,
    /// Local ranks that may have left something with the name service.
    name_users: IdSet,
    /// These two are in use only at a family's home.
    names: Names,
    register: Register,
    /// Only the leader has one.
    supervisor: Option<Supervisor>,
}

impl Protocol {
    pub fn new(mut config: Config) -> Self {
        let (apps, spawner) = (std::mem::take(&mut config.apps), config.spawner);
        let cx = Context::new(config);
        Self {
            ranks: LocalRanks::new(&cx),
            collectives: Collectives::default(),
            modex: Modex::default(),
            waits: Waits::default(),
            peers: Peers::default(),
            children: Children::default(),
            censuses: Censuses::default(),
            apps,
            spawner,
            name_users: IdSet::default(),
            names: Names::default(),
            register: Register::default(),
            supervisor: (cx.me == cx.job.leader()).then(|| Supervisor::new(&cx)),
            cx,
        }
    }

    pub fn handle(&mut self, now: Time, input: Input) {
        self.cx.now = now;
        self.handle_input(input);
        loop {
            if let Some(message) = self.cx.next_message_to_self() {
                self.handle_message(self.cx.me, message);
            } else if let Some(timer) = self.cx.timers.next_due(self.cx.now) {
                self.handle_timer(timer);
            } else {
                return self.sweep_timers();
            }
        }
    }

    /// Ends the job this long after a rank has ended without finalizing cleanly.
    #[doc(hidden)]
    pub fn set_exit_timeout(&mut self, timeout: Duration) {
        if let Some(supervisor) = &mut self.supervisor {
            supervisor.exit_timeout = Some(timeout);
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        let effect = self.cx.next_effect()?;
        if let Effect::Answer(ticket, answer) = &effect {
            self.peers.answered(*ticket, answer.is_ok());
        }
        Some(effect)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.cx.timers.deadline()
    }

    /// The jobs that local ranks have spawned and that have not ended.
    pub fn children(&self) -> Vec<Namespace> {
        self.children.names().collect()
    }

    /// Whether the node holds nothing of any request.
    pub fn is_idle(&self) -> bool {
        self.collectives.is_idle()
            && self.modex.is_idle()
            && self.peers.is_idle()
            && self.children.is_empty()
            && self.register.is_empty()
            && self.censuses.is_idle()
            && self.names.is_idle()
            && self.waits.is_idle()
    }
}

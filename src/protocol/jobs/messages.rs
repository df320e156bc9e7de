//! The messages about spawned jobs and other remote ones.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::job::mapping::Mapping;
use crate::job::spawn::InsideJob;
use crate::job::{BrokerRank, Failure, IdSet, JobMap, Namespace};
use crate::protocol::engine::context::JobState;
use crate::protocol::engine::gather::{Ask, Gatherable, Partial};
use crate::protocol::engine::io::Ticket;
use crate::protocol::engine::wire::{Message, messages};

messages! {
    JobsMessage of Jobs {
        /// To a leader: send this job's `State`, now and whenever that changes.
        1 => Subscribe { job: Namespace },
        /// To the home of a spawned job: send its `State` once.
        2 => Locate { job: Namespace },
        /// `None` if there is no such job.
        3 => State { job: Namespace, state: Option<JobState> },
        /// The answer to `Subscribe` for a job spawned inside that has left the node.
        9 => Gone { job: Namespace },
        /// From the leader of such a job, at its end.
        10 => Unsubscribe {},

        /// From the spawning node to its home, and back. `None` when the names have run out.
        4 => ReserveName { ticket: Ticket, port: Option<String> },
        5 => NameReserved { ticket: Ticket, name: Option<Namespace> },
        /// From a child's leader to the home, once all its ranks have been started.
        6 => ChildLaunched { state: JobState },
        /// From the home to the spawning node.
        7 => ChildStarted { map: Arc<JobMap> },
        /// From the spawning node to the home.
        8 => ChildEnded { name: Namespace },

        /// From the spawning node to the leader of the host's job, with each program's ranks.
        11 => FindCores { name: Namespace, programs: Vec<(u32, Mapping)> },
        /// The answers. `CoresReserved` may still follow a `NoCores`.
        12 => CoresReserved { map: Arc<JobMap> },
        13 => NoCores { name: Namespace, cause: String, hope: Hope },
        /// To that leader: these ranks of a child, or else all, need no cores any more.
        14 => ReturnCores { name: Namespace, ranks: Option<IdSet> },
        /// From the spawning node down the tree of the child's nodes.
        15 => StartInside { job: Box<InsideJob> },
        16 => AskStarted { ask: Ask },
        17 => Started { partial: Partial<StartReport> },
        /// To all nodes of a child. It is `abandoned` if its leader has been lost.
        18 => Kill { failure: Failure, abandoned: bool },
        /// To the leader of a child.
        19 => NodeLost { broker: BrokerRank },
        /// From a child's leader to all of its nodes and to the spawning node.
        20 => InsideEnded { name: Namespace, failure: Option<Failure> },
    }
}

/// What would have to end for a spawn to fit on the job's cores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hope {
    OtherChildren,
    /// Some of the job's own ranks.
    Ranks,
    None,
}

/// Whether some node could not start its ranks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StartReport {
    pub failed: bool,
}

impl Gatherable for StartReport {
    type Question = ();

    fn merge(&mut self, other: Self) {
        self.failed |= other.failed;
    }

    fn ask(ask: Ask, (): ()) -> impl Message {
        JobsMessage::AskStarted { ask }
    }

    fn partial(partial: Partial<Self>) -> impl Message {
        JobsMessage::Started { partial }
    }
}

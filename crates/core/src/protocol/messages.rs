//! The messages that pass between a node's jobs and its allocation, on one node or across two. Those
//! of a feature that talks only to itself stand with that feature.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::engine::wire::{Message, messages};
use super::engine::{Ask, Gatherable, JobState, Partial};
use crate::input::Ticket;
use crate::job::{BrokerRank, Child, Failure, JobMap, Mapping, Namespace};
use crate::notation::IdSet;

messages! {
    AllocationMessage of Allocation {
        /// From a spawning node to its home, which answers `NameReserved`.
        1 => ReserveName { ticket: Ticket, port: Option<String> },
        /// From a child's leader to the home, once all its ranks have been started.
        2 => ChildLaunched { state: JobState },
        /// From the spawning node to the home.
        3 => ChildEnded { name: Namespace, has_run: bool, failure: Option<Failure> },
        /// From the home to every node of the jobs that it has named, and of its own.
        4 => JobEnd { name: Namespace, failure: Option<Failure> },
        /// To the home of a spawned job: send its `State` once.
        5 => Locate { job: Namespace },
        /// To a home, which answers `Family`.
        6 => AskFamily { ticket: Ticket },

        /// From the spawning node to the allocation's leader, with each program's ranks.
        7 => FindCores { name: Namespace, programs: Vec<(u32, Mapping)> },
        /// To that leader: these ranks of a job, or else all, need no cores any more.
        8 => ReturnCores { name: Namespace, ranks: Option<IdSet> },
        /// From the spawning node down the tree of the child's nodes. Each has its host check the
        /// `signature` of the child before it starts anything.
        9 => StartChild { child: Box<Child>, map: Arc<JobMap>, signature: String },
        /// From the allocation's leader to all: no node is needed any more.
        10 => Release {},
    }
}

messages! {
    /// To the job whose rank spawns, on that rank's node.
    ChildrenMessage of Children {
        /// `None` when the names have run out.
        1 => NameReserved { ticket: Ticket, name: Option<Namespace> },
        /// The answers to `FindCores`. `CoresReserved` may still follow a `NoCores`.
        2 => CoresReserved { map: Arc<JobMap> },
        3 => NoCores { name: Namespace, cause: String, blocker: Blocker },
        /// From the home, which has had `ChildLaunched`.
        4 => Started { map: Arc<JobMap> },
        /// From the leader of a child on the allocation's cores. The host reports any other's end.
        5 => Ended { name: Namespace, failure: Option<Failure> },
    }
}

messages! {
    /// To a child that runs on the allocation's cores.
    LifecycleMessage of Lifecycle {
        1 => AskStarted { ask: Ask },
        2 => Started { partial: Partial<StartReport> },
        /// To all of its nodes. It is `abandoned` if its leader has been lost.
        3 => Kill { failure: Failure, abandoned: bool },
        /// To its leader.
        4 => NodeLost { broker: BrokerRank },
        /// From its leader to all of its nodes.
        5 => Ended { failure: Option<Failure> },
    }
}

messages! {
    RemoteJobsMessage of RemoteJobs {
        /// To a leader: send this job's `State`, now and whenever that changes.
        1 => Subscribe { job: Namespace },
        /// `None` if there is no such job.
        2 => State { job: Namespace, state: Option<JobState> },
        /// The answer to `Subscribe` for a child that has left the node.
        3 => Gone { job: Namespace },
        /// From the leader of such a child, at its end.
        4 => Unsubscribe {},
        /// A home's own job, and those that descend from it and still run.
        5 => Family { ticket: Ticket, maps: Vec<Arc<JobMap>> },
    }
}

/// What would have to end for a spawn to fit on the allocation's cores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blocker {
    OtherChildren,
    /// Some ranks of the host's own job.
    Ranks,
    /// No end would make room.
    TooFewCores,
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
        LifecycleMessage::AskStarted { ask }
    }

    fn partial(partial: Partial<Self>) -> impl Message {
        LifecycleMessage::Started { partial }
    }
}

//! The messages that pass between different features, on one node or across two: mostly those of
//! spawning. Messages that a feature sends only to itself are declared in that feature's module.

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
        /// From a child's leader to the home, once all of the child's ranks have been started.
        2 => ChildLaunched { state: JobState },
        /// From the spawning node to the home: a child has ended, or will never start.
        3 => ChildEnded { name: Namespace, has_run: bool, failure: Option<Failure> },
        /// From the home to every node of its own job and of the running spawned jobs, so that libpmix
        /// can tell the ranks that a spawned job has ended.
        4 => JobEnd { name: Namespace, failure: Option<Failure> },
        /// To the home of a spawned job, which answers once with that job's `State`.
        5 => Locate { job: Namespace },
        /// To a home, which answers `Family`.
        6 => AskFamily { ticket: Ticket },

        /// From the spawning node to the allocation's leader, with each program's number of ranks and
        /// mapping.
        7 => FindCores { name: Namespace, programs: Vec<(u32, Mapping)> },
        /// To the allocation's leader: these ranks of a job (all, if `None`) no longer need their cores.
        8 => ReturnCores { name: Namespace, ranks: Option<IdSet> },
        /// From the spawning node down the tree of the child's nodes. Each has its host check the
        /// `signature` of the child before it starts anything.
        9 => StartChild { child: Box<Child>, map: Arc<JobMap>, signature: String },
        /// From the allocation's leader to all nodes: no node is needed any more, so the hosts may exit.
        10 => Release {},
    }
}

messages! {
    /// To the job whose rank spawns, on that rank's node.
    ChildrenMessage of Children {
        /// The answer to `ReserveName`. `name` is `None` when the home has run out of names.
        1 => NameReserved { ticket: Ticket, name: Option<Namespace> },
        /// The answers to `FindCores`. `CoresReserved` may still follow a `NoCores`.
        2 => CoresReserved { map: Arc<JobMap> },
        3 => NoCores { name: Namespace, cause: String, blocker: Blocker },
        /// From the home, once it has received `ChildLaunched`.
        4 => Started { map: Arc<JobMap> },
        /// From the leader of a child on the allocation's cores. The end of a child that runs as a
        /// separate job is reported by the host instead.
        5 => Ended { name: Namespace, failure: Option<Failure> },
    }
}

messages! {
    /// To a child that runs on the allocation's cores.
    LifecycleMessage of Lifecycle {
        1 => AskStarted { ask: Ask },
        2 => Started { partial: Partial<StartReport> },
        /// To all of the child's nodes: kill the ranks. `abandoned` means that no `Ended` can be relied
        /// on, as the leader is lost or a node is silent, so each node drops the job by itself.
        3 => Kill { failure: Failure, abandoned: bool },
        /// To the child's leader: one of the child's nodes has been lost.
        4 => NodeLost { broker: BrokerRank },
        /// From the child's leader to all of its nodes: the job is over, and they can drop it.
        5 => Ended { failure: Option<Failure> },
    }
}

messages! {
    RemoteJobsMessage of RemoteJobs {
        /// To a leader: send this job's `State`, now and whenever that changes.
        1 => Subscribe { job: Namespace },
        /// The answer to `Subscribe` or `Locate`. `state` is `None` if there is no such job.
        2 => State { job: Namespace, state: Option<JobState> },
        /// The answer to `Subscribe` for a child that has ended and been removed from the node.
        3 => Gone { job: Namespace },
        /// From the leader of a child on the allocation's cores, when the child ends: send no more
        /// states.
        4 => Unsubscribe {},
        /// The answer to `AskFamily`: the home's own job, and its descendants that still run.
        5 => Family { ticket: Ticket, maps: Vec<Arc<JobMap>> },
    }
}

/// What would have to end for a spawn to fit on the allocation's cores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blocker {
    OtherChildren,
    /// Some ranks of the host's own job.
    Ranks,
    /// Nothing: the spawn would not fit even if those ended.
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

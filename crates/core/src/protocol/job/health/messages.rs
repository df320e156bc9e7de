//! The messages about a job's health, and what they carry.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::exits::RankExits;
use crate::exchange::{Kind, Stage};
use crate::job::{BrokerRank, Ending, Failure, Namespace, Rank};
use crate::notation::IdSet;
use crate::protocol::engine::wire::{Message, messages};
use crate::protocol::engine::{Ask, Gatherable, Partial};
use crate::protocol::job::collective::Key;

messages! {
    HealthMessage of Health {
        /// Up the tree. With `last`, nothing more will come from the sender's branch.
        1 => Progress { progress: Progress, last: bool },
        /// Up the tree, once between two gathers: some node's ranks wait for something new.
        2 => WaitsChanged {},
        /// Up the tree: the digest of the first command line that the sender has seen in its branch.
        20 => Arguments { rank: Rank, digest: u64 },
        3 => AskWaits { ask: Ask },
        4 => Waits { partial: Partial<NodeReports> },

        /// This and the following messages go to the leader. These ranks have failed, beginning with
        /// `first`.
        5 => RanksFailed { exits: RankExits, first: Rank },
        /// A rank that had dropped its connection has made a new one.
        6 => Reconnected { rank: Rank },
        7 => Abort { rank: Rank, status: u8 },
        /// The job cannot end well without this rank, which is gone.
        8 => RankNeeded { rank: Rank },
        /// The job is to end, for a cause other than the exit of one of its ranks.
        9 => Fail { failure: Failure },
        /// The host is ending the job with a signal, so no rank is to blame for dying.
        14 => Terminating { cause: Failure },
        /// The sender's server has started, in a job that was not known to use PMIx.
        15 => Woke {},
        /// The sender's last `Progress`. As far as it knows the job does not use PMIx, so its host will
        /// exit.
        16 => Left { progress: Progress },
        /// The plugin does not run on the node with this broker rank.
        18 => NodeAbsent { broker: BrokerRank },
        21 => ArgumentsDiffer { ranks: (Rank, Rank) },

        /// This and the following messages go from the leader to all nodes. Each of these collectives has
        /// a member that is gone.
        10 => MembersGone { members: Vec<(Key, Rank)> },
        /// This rank left without finalizing a second ago. A node that still has connected ranks or
        /// spawned jobs answers `RankNeeded`.
        11 => WhoIsConnected { gone: Rank },
        /// A fault-tolerant job goes on without these ranks.
        12 => RanksDead { ranks: IdSet, ending: Option<Ending> },
        /// The cause of the failure is settled, so the ranks that wait in `PMIx_Abort` may exit. There is a
        /// `culprit` if the cause is that rank's abort.
        13 => LetAbort { culprit: Option<Rank> },
        /// The job uses PMIx.
        17 => Engage { tree_broken: bool },

        /// Down the tree: the plugin does not run on the job's first node.
        19 => LeaderAbsent {},
    }
}

/// Which ranks and nodes have ended. Reports only add to each other, so they may arrive twice and in any
/// order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The ranks whose processes have ended.
    pub exits: RankExits,
    /// The broker ranks of the nodes whose ranks have all ended.
    pub without_ranks: IdSet,
    /// The broker ranks of the nodes whose ranks have all ended, as have the jobs that those spawned.
    pub ended: IdSet,
    /// The failure of a spawned job, which becomes this job's if it has none of its own.
    pub child_failure: Option<Failure>,
}

impl Progress {
    /// Says that a node has ended, for a node that is lost or absent and cannot say so itself.
    pub fn end_of(BrokerRank(broker): BrokerRank) -> Self {
        Self { without_ranks: IdSet::one(broker), ended: IdSet::one(broker), ..Self::default() }
    }

    pub fn merge(&mut self, other: &Self) {
        self.exits.merge(&other.exits);
        self.without_ranks.insert_all(&other.without_ranks);
        self.ended.insert_all(&other.ended);
        if self.child_failure.is_none() {
            self.child_failure.clone_from(&other.child_failure);
        }
    }
}

/// The ranks that wait in one collective, or in any get.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WaitGroup {
    /// `None` for gets, whose targets are then the members.
    pub kind: Option<Kind>,
    pub stage: Option<Stage>,
    pub members: IdSet,
    pub other_jobs: Vec<Namespace>,
    pub waiting: IdSet,
    /// How long the longest of these waits has lasted.
    pub age: Duration,
}

/// What the leader gathers from the nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeReports {
    pub waits: BTreeMap<Key, WaitGroup>,
    /// The nodes' own progress again, which makes up for any `Progress` message that a lost node was
    /// holding.
    pub progress: Progress,
}

impl Gatherable for NodeReports {
    type Question = ();

    fn merge(&mut self, other: Self) {
        self.progress.merge(&other.progress);
        for (key, theirs) in other.waits {
            let Some(ours) = self.waits.get_mut(&key) else {
                self.waits.insert(key, theirs);
                continue;
            };
            ours.members.insert_all(&theirs.members);
            ours.waiting.insert_all(&theirs.waiting);
            (ours.stage, ours.age) = (ours.stage.max(theirs.stage), ours.age.max(theirs.age));
        }
    }

    fn ask(ask: Ask, (): ()) -> impl Message {
        HealthMessage::AskWaits { ask }
    }

    fn partial(partial: Partial<Self>) -> impl Message {
        HealthMessage::Waits { partial }
    }
}

/// One of each message, with every field in use.
#[cfg(test)]
pub fn samples(ask: Ask) -> Vec<HealthMessage> {
    use super::exits::{Cause, Phase, RankExit};

    let (mut exits, ranks) = (RankExits::default(), IdSet::span(1, 2));
    let phase = Phase::InCollective(Kind::Group("g".into()));
    exits.record(RankExit { cause: Cause::Ended(Ending::Signal(9)), phase }, &ranks);
    let failure = Failure { status: 2, note: "n".into() };
    let progress = Progress {
        exits: exits.clone(),
        without_ranks: IdSet::one(1),
        ended: IdSet::one(2),
        child_failure: Some(failure.clone()),
    };
    let group = WaitGroup {
        kind: Some(Kind::Fence),
        stage: Some(Stage::Finalize),
        members: ranks.clone(),
        other_jobs: Vec::new(),
        waiting: IdSet::one(1),
        age: Duration::from_secs(3),
    };
    let answer = NodeReports { waits: [(4, group)].into(), progress: Progress::default() };
    let partial =
        Partial { round: ask.round, answered: IdSet::one(1), silent: IdSet::default(), answer };
    vec![
        HealthMessage::Progress { progress, last: true },
        HealthMessage::WaitsChanged {},
        HealthMessage::AskWaits { ask },
        HealthMessage::Waits { partial },
        HealthMessage::RanksFailed { exits, first: 1 },
        HealthMessage::Reconnected { rank: 1 },
        HealthMessage::Abort { rank: 1, status: 2 },
        HealthMessage::RankNeeded { rank: 1 },
        HealthMessage::Fail { failure: failure.clone() },
        HealthMessage::Terminating { cause: failure },
        HealthMessage::MembersGone { members: vec![(4, 1)] },
        HealthMessage::WhoIsConnected { gone: 1 },
        HealthMessage::RanksDead { ranks, ending: Some(Ending::Code(3)) },
        HealthMessage::LetAbort { culprit: Some(1) },
        HealthMessage::Woke {},
        HealthMessage::Left { progress: Progress::default() },
        HealthMessage::Engage { tree_broken: true },
        HealthMessage::NodeAbsent { broker: BrokerRank(2) },
        HealthMessage::LeaderAbsent {},
        HealthMessage::Arguments { rank: 1, digest: 2 },
        HealthMessage::ArgumentsDiffer { ranks: (1, 2) },
    ]
}

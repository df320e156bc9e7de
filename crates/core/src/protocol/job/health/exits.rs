//! How a rank has left the job, and how to say it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::exchange::Kind;
use crate::job::{Ending, Rank};
use crate::notation::IdSet;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankExit {
    pub cause: Cause,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    Ended(Ending),
    /// The PMIx program is gone, but the script that started it runs on.
    Dropped,
    NodeLost,
    /// Its node has no plugin, so the rank may still run, but takes no part.
    Unserved,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    BeforeInit,
    InCollective(Kind),
    Unfinalized,
    Finalized,
}

impl Phase {
    pub fn is_unfinalized(&self) -> bool {
        matches!(self, Self::InCollective(_) | Self::Unfinalized)
    }
}

impl RankExit {
    pub const DROPPED: Self = Self { cause: Cause::Dropped, phase: Phase::Unfinalized };
    pub const NODE_LOST: Self = Self { cause: Cause::NodeLost, phase: Phase::Unfinalized };
    pub const UNSERVED: Self = Self { cause: Cause::Unserved, phase: Phase::BeforeInit };

    pub fn is_clean(&self) -> bool {
        self.cause == Cause::Ended(Ending::Code(0)) && !self.phase.is_unfinalized()
    }

    /// Whether SIGKILL or the loss of its node ended the rank, neither of which another rank causes.
    pub fn is_from_outside(&self) -> bool {
        self.phase.is_unfinalized() && (self.is_by(libc::SIGKILL) || self.cause == Cause::NodeLost)
    }

    /// Whether the rank has ended as MPI libraries do when they lose a peer.
    pub fn may_follow_a_loss(&self) -> bool {
        self.is_by(libc::SIGPIPE) || self.is_by(libc::SIGABRT)
    }

    /// Whether this signal ended the rank. Statuses are compared, as a wrapper script reports its
    /// program's signal as an exit code.
    fn is_by(&self, signal: i32) -> bool {
        self.status() == Ending::Signal(signal as u8).status()
    }

    pub fn is_failure(&self) -> bool {
        self.ending().is_some_and(|ending| ending.status() > 0)
    }

    /// A rank that has finalized and succeeded leaves nobody waiting, however long others work on.
    pub fn has_finished(&self) -> bool {
        self.phase == Phase::Finalized && self.is_clean()
    }

    pub fn ending(&self) -> Option<Ending> {
        match self.cause {
            Cause::Ended(ending) => Some(ending),
            Cause::Dropped | Cause::NodeLost | Cause::Unserved => None,
        }
    }

    /// The exit status of a job that fails because of this exit.
    pub fn status(&self) -> u8 {
        match self.cause {
            Cause::Ended(ending) => ending.status().max(1),
            Cause::Dropped | Cause::NodeLost | Cause::Unserved => 1,
        }
    }
}

impl fmt::Display for RankExit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause {
            Cause::Ended(ending) => write!(f, "{ending}")?,
            Cause::Dropped => f.write_str("closed its PMIx connection")?,
            Cause::NodeLost => return f.write_str("was lost with its shell or broker"),
            Cause::Unserved => {
                return f.write_str("has no PMIx server, as flux-pmix does not run there");
            }
        }
        match &self.phase {
            Phase::BeforeInit => f.write_str(" before PMIx_Init"),
            Phase::InCollective(kind) => write!(f, " in {kind}"),
            Phase::Unfinalized => f.write_str(" without finalizing (no PMIx_Finalize)"),
            Phase::Finalized => f.write_str(" after PMIx_Finalize"),
        }
    }
}

/// Ranks grouped by how they have left, so that the table stays small when a million end alike.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankExits(BTreeMap<RankExit, IdSet>);

impl RankExits {
    pub fn record(&mut self, exit: RankExit, ranks: &IdSet) {
        self.forget(ranks);
        self.0.entry(exit).or_default().insert_all(ranks);
    }

    pub fn merge(&mut self, other: &Self) {
        for (exit, ranks) in other.iter() {
            self.record(exit.clone(), ranks);
        }
    }

    pub fn forget(&mut self, ranks: &IdSet) {
        self.0.retain(|_, known| {
            known.remove_all(ranks);
            !known.is_empty()
        });
    }

    pub fn ranks_where(&self, matches: impl Fn(&RankExit) -> bool) -> IdSet {
        let mut found = IdSet::default();
        for (_, ranks) in self.iter().filter(|(exit, _)| matches(exit)) {
            found.insert_all(ranks);
        }
        found
    }

    pub fn of(&self, rank: Rank) -> Option<&RankExit> {
        self.iter().find(|(_, ranks)| ranks.contains(rank)).map(|(exit, _)| exit)
    }

    /// One of `ranks` that has left, preferring one that failed.
    pub fn first_among(&self, ranks: &IdSet) -> Option<(Rank, &RankExit)> {
        let found = self
            .iter()
            .filter_map(|(exit, known)| Some((known.intersection(ranks).first()?, exit)));
        found.min_by_key(|&(rank, exit)| (exit.is_clean(), rank))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&RankExit, &IdSet)> {
        self.0.iter()
    }
}

//! PMIx's collectives, and what ranks wait for.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::job::{Namespace, Proc, Rank};
use crate::notation::IdSet;

/// Identifies a collective by its kind and members, because PMIx gives it no id.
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

/// Ranks of one job or of several. `None` stands for all ranks of a job.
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

    pub fn lowest(&self) -> Option<Proc> {
        let (&job, ranks) = self.0.first_key_value()?;
        Some(Proc { job, rank: ranks.as_ref().map_or(Some(0), IdSet::first)? })
    }

    pub fn contains(&self, proc: Proc) -> bool {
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
    /// A fence that is recognised as part of MPI's start-up or of `MPI_Finalize`.
    Stage(Stage, Collective),
    Get(Proc),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    StartUp,
    Finalize,
}

impl Awaited {
    pub fn collective(&self) -> Option<&Collective> {
        match self {
            Self::Collective(what) | Self::Stage(_, what) => Some(what),
            Self::Get(_) => None,
        }
    }

    pub fn needs(&self, proc: Proc) -> bool {
        match self {
            Self::Collective(what) | Self::Stage(_, what) => what.members.contains(proc),
            Self::Get(target) => *target == proc,
        }
    }
}

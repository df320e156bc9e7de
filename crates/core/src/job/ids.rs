//! How jobs, nodes and processes are named.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};

pub type Rank = u32;

/// The host's number for a job. Under Flux, the job id.
pub type JobId = u64;

/// A node's number in the whole Flux instance: its broker's rank. Under `flux-pmix run`, the number of the
/// simulated node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BrokerRank(pub u32);

/// A node's number within its job, from 0: its shell's rank, and its `PMIX_NODEID`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeIndex(pub u32);

/// One node of one job: enough for a host to deliver a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub job: JobId,
    /// The broker's rank.
    pub node: u32,
}

impl Address {
    pub fn broker(self) -> BrokerRank {
        BrokerRank(self.node)
    }
}

/// Tells apart the jobs that share shells: the host's own, and those spawned inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobKey {
    /// The host's job.
    pub id: JobId,
    /// The same as [`Namespace::index`].
    pub index: u16,
}

/// One job's part of one node: what sends and receives the protocol's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub job: JobKey,
    /// The broker's rank.
    pub node: u32,
}

impl Endpoint {
    pub fn at(address: Address, index: u16) -> Self {
        Self { job: JobKey { id: address.job, index }, node: address.node }
    }

    pub fn home(address: Address) -> Self {
        Self::at(address, 0)
    }

    pub fn address(self) -> Address {
        Address { job: self.job.id, node: self.node }
    }

    pub fn broker(self) -> BrokerRank {
        BrokerRank(self.node)
    }
}

/// A job's PMIx namespace, `flux-JOB-NODE@INDEX`.
///
/// Open MPI hashes the text before the `@` to 16 bits, so a job shares that hash with the jobs that it
/// spawns. The text is the address of the home, so anyone who has the name knows whom to ask about the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Namespace {
    /// The leader of the job that the user started.
    pub home: Address,
    /// 0 for that job; the jobs that descend from it count up.
    pub index: u16,
}

impl Namespace {
    pub fn of_leader(home: Address) -> Self {
        Self { home, index: 0 }
    }

    /// The name without its index.
    pub fn base(&self) -> String {
        format!("flux-{}-{}", self.home.job, self.home.node)
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.base(), self.index)
    }
}

impl FromStr for Namespace {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (base, index) = text.strip_prefix("flux-")?.split_once('@')?;
            let (job, node) = base.split_once('-')?;
            let home = Address { job: job.parse().ok()?, node: node.parse().ok()? };
            Some(Self { home, index: index.parse().ok()? })
        };
        parse().with_context(|| format!("{text:?} is not the namespace of a job"))
    }
}

/// One rank of one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Proc {
    pub job: Namespace,
    pub rank: Rank,
}

impl fmt::Display for Proc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namespace_gives_back_its_home() {
        let name = Namespace { home: Address { job: u64::MAX, node: 7 }, index: 3 };
        assert_eq!(name.to_string(), "flux-18446744073709551615-7@3");
        assert_eq!(name.to_string().parse::<Namespace>().unwrap(), name);
        assert!("prterun-host-1@1".parse::<Namespace>().is_err());
    }
}

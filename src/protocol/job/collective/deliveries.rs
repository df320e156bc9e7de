//! Which nodes have which of the local ranks' data, so that a fence need not send it again.
//!
//! libpmix gives all of a rank's data to every fence that collects, and keeps what it has once been given.
//! Only the sender remembers, and it compares contents, not digests. In any doubt the data is sent.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::contribution::{Content, Contribution};
use crate::model::{IdSet, Rank, Ticket};

/// The most that is kept for comparison, in each job. Ranks beyond it send their data every time.
const MOST_KEPT: usize = 16 << 20;

/// Counts the contents that local ranks have had.
type Version = u64;

#[derive(Default)]
pub struct Deliveries {
    latest: BTreeMap<Rank, Latest>,
    kept: usize,
    last_version: Version,
    /// For each fence that has yet to complete: its nodes, and what it carries.
    under_way: BTreeMap<Ticket, (IdSet, Vec<(Rank, Version)>)>,
    /// Once data of an unknown form has been sent, there is no telling what a node has.
    has_lost_track: bool,
}

struct Latest {
    content: Content,
    version: Version,
    /// The brokers of the nodes that have it.
    holders: IdSet,
}

impl Deliveries {
    /// What of this data some of the fence's `nodes` lack.
    pub fn news(&mut self, ticket: Ticket, nodes: &IdSet, data: Bytes) -> Bytes {
        if data.is_empty() || self.has_lost_track {
            return data;
        }
        let Some(mut contribution) = Contribution::read(&data) else {
            *self = Self { has_lost_track: true, ..Self::default() };
            return data;
        };
        let (count, mut carried) = (contribution.ranks.len(), Vec::new());
        contribution.ranks.retain_mut(|given| {
            let content = std::mem::replace(&mut given.content, Content::Opaque(Vec::new()));
            let version = match self.latest.get(&given.rank).filter(|it| it.content == content) {
                Some(latest) if nodes.without(&latest.holders).is_empty() => return false,
                Some(latest) => latest.version,
                None => self.keep(given.rank, content),
            };
            carried.push((given.rank, version));
            true
        });
        self.under_way.insert(ticket, (nodes.clone(), carried));
        let is_whole = contribution.ranks.len() == count && count > 0;
        if is_whole { data } else { contribution.write().unwrap_or_else(|| data.clone()) }
    }

    fn keep(&mut self, rank: Rank, content: Content) -> Version {
        self.forget(rank);
        self.last_version += 1;
        if self.kept + content.size() <= MOST_KEPT {
            self.kept += content.size();
            let (version, holders) = (self.last_version, IdSet::default());
            self.latest.insert(rank, Latest { content, version, holders });
        }
        self.last_version
    }

    /// For when a node may have been given other data of this rank than its latest.
    pub fn forget(&mut self, rank: Rank) {
        self.kept -= self.latest.remove(&rank).map_or(0, |latest| latest.content.size());
    }

    pub fn on_completed(&mut self, ticket: Ticket) {
        let Some((nodes, carried)) = self.under_way.remove(&ticket) else { return };
        for (rank, version) in carried {
            match self.latest.get_mut(&rank) {
                Some(latest) if latest.version == version => latest.holders.insert_all(&nodes),
                // Older data has arrived after newer.
                _ => self.forget(rank),
            }
        }
    }

    /// Drops the fences that have been left. No node has got their data.
    pub fn retain(&mut self, is_under_way: impl Fn(Ticket) -> bool) {
        self.under_way.retain(|&ticket, _| is_under_way(ticket));
    }
}

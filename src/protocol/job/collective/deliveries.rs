//! Which nodes have which of the local ranks' keys, so that a fence need not send them again.
//!
//! libpmix gives all of a rank's keys to every fence that collects, and keeps what it has once been given.
//! Only the sender remembers, and it compares values, not digests. In any doubt a key is sent.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::model::contribution::{Contribution, Pair};
use crate::model::{IdSet, Rank, Ticket};

/// The most that is kept for comparison, in each job. Keys beyond it are sent every time.
const MOST_KEPT: usize = 16 << 20;

/// Counts the values that the local ranks' keys have had.
type Version = u64;

/// As in a [`Pair`].
type Key = Option<Vec<u8>>;

#[derive(Default)]
pub struct Deliveries {
    latest: BTreeMap<Rank, BTreeMap<Key, Latest>>,
    kept: usize,
    last_version: Version,
    under_way: BTreeMap<Ticket, UnderWay>,
    /// Once data of an unknown form has been sent, there is no telling what a node has.
    has_lost_track: bool,
}

struct Latest {
    value: Vec<u8>,
    version: Version,
    /// The brokers of the nodes that have it.
    holders: IdSet,
}

/// A fence that has yet to complete.
struct UnderWay {
    nodes: IdSet,
    /// With no version for a value that has not been kept.
    carried: Vec<(Rank, Key, Option<Version>)>,
}

/// What a node, or a branch of nodes, gives to a collective.
pub struct Offer {
    pub data: Bytes,
    /// Whether each libpmix is known to store the result. One whose ranks collect nothing does not.
    pub stores: bool,
}

fn size_of_entry(key: &Key, value: &[u8]) -> usize {
    size_of::<(Key, Latest)>() + key.as_ref().map_or(0, Vec::len) + value.len()
}

impl Deliveries {
    /// What of this data some of the fence's `nodes` lack.
    pub fn offer(&mut self, ticket: Ticket, nodes: &IdSet, data: Bytes, series: u8) -> Offer {
        if data.is_empty() || self.has_lost_track {
            return Offer { data, stores: false };
        }
        let unwrapped = Contribution::unwrapped(&data, series);
        let read = unwrapped.as_ref().and_then(|unwrapped| Contribution::read(unwrapped, series));
        let Some(mut contribution) = read else {
            *self = Self { has_lost_track: true, ..Self::default() };
            return Offer { data: data.clone(), stores: false };
        };
        let (mut fence, mut is_whole) = (UnderWay { nodes: nodes.clone(), carried: vec![] }, true);
        for given in &mut contribution.ranks {
            given.pairs.retain(|pair| {
                let is_news = self.carry_if_news(given.rank, pair, &mut fence);
                is_whole &= is_news;
                is_news
            });
        }
        self.under_way.insert(ticket, fence);
        let news = if is_whole { None } else { contribution.write() };
        Offer { data: news.unwrap_or_else(|| data.clone()), stores: contribution.collects }
    }

    fn carry_if_news(&mut self, rank: Rank, pair: &Pair, fence: &mut UnderWay) -> bool {
        let key = pair.key.map(<[u8]>::to_vec);
        let latest = self.latest.get(&rank).and_then(|keys| keys.get(&key));
        let version = match latest.filter(|latest| latest.value == *pair.value) {
            Some(latest) if fence.nodes.without(&latest.holders).is_empty() => return false,
            Some(latest) => Some(latest.version),
            None => self.keep(rank, &key, &pair.value),
        };
        fence.carried.push((rank, key, version));
        true
    }

    fn keep(&mut self, rank: Rank, key: &Key, value: &[u8]) -> Option<Version> {
        self.forget_key(rank, key);
        let size = size_of_entry(key, value);
        if self.kept + size > MOST_KEPT {
            return None;
        }
        self.kept += size;
        self.last_version += 1;
        let latest =
            Latest { value: value.into(), version: self.last_version, holders: IdSet::default() };
        self.latest.entry(rank).or_default().insert(key.clone(), latest);
        Some(self.last_version)
    }

    /// For when a node may have been given other data of this rank than its latest.
    pub fn forget(&mut self, rank: Rank) {
        for (key, latest) in self.latest.remove(&rank).unwrap_or_default() {
            self.kept -= size_of_entry(&key, &latest.value);
        }
    }

    /// The key `None` overlaps all others of its rank.
    fn forget_key(&mut self, rank: Rank, key: &Key) {
        let Some(keys) = self.latest.get_mut(&rank) else { return };
        if key.is_none() || keys.contains_key(&None) {
            self.forget(rank);
        } else if let Some(latest) = keys.remove(key) {
            self.kept -= size_of_entry(key, &latest.value);
        }
    }

    pub fn on_completed(&mut self, ticket: Ticket, all_store: bool) {
        let Some(UnderWay { nodes, carried }) = self.under_way.remove(&ticket) else { return };
        for (rank, key, version) in carried {
            let latest = self.latest.get_mut(&rank).and_then(|keys| keys.get_mut(&key));
            match latest.filter(|latest| Some(latest.version) == version) {
                Some(latest) if all_store => latest.holders.insert_all(&nodes),
                Some(_) => {}
                // An older value may have arrived after a newer one.
                None => self.forget_key(rank, &key),
            }
        }
    }

    /// Drops the fences that have been left. No node has got their data.
    pub fn retain(&mut self, is_under_way: impl Fn(Ticket) -> bool) {
        self.under_way.retain(|&ticket, _| is_under_way(ticket));
    }
}

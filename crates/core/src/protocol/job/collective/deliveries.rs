//! Tracks which nodes already have which of the local ranks' keys, so that a fence need not send them
//! again.
//!
//! libpmix hands all of a rank's keys to every fence that collects data, and keeps the keys that it has
//! received. Only the sending node keeps track, and it compares whole values, not digests.
//!
//! A node gets the results of one collective in order, but those of different collectives in any order.
//! So a key that one collective has carried is left out of another only after a further round of the
//! first has shown that all nodes received it. And a key that has changed is always sent if its rank is
//! in several collectives, as its old value may yet arrive by one of them.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::messages::Key;
use crate::exchange::contribution::{Contribution, Pair};
use crate::input::Ticket;
use crate::job::Rank;
use crate::notation::IdSet;

/// The most bytes that are kept for comparison, in each job. Keys beyond that are sent every time.
const MAX_KEPT_BYTES: usize = 16 << 20;

/// The most collectives whose last round is remembered.
const MAX_LAST_ROUNDS: usize = 16;

/// Numbers the values that the local ranks' keys have had. No two values share a number.
type Version = u64;

/// The key of a [`Pair`].
type Name = Option<Vec<u8>>;

#[derive(Default)]
pub struct Deliveries {
    ranks: BTreeMap<Rank, SentKeys>,
    kept: usize,
    last_version: Version,
    under_way: BTreeMap<Ticket, Round>,
    /// Each collective's last round. It has completed here, but its result may still be on the way to
    /// some nodes.
    last_rounds: BTreeMap<Key, Round>,
    /// Set once data of an unknown format has been sent. What a node has is unknown from then on, so all
    /// data is sent.
    has_lost_track: bool,
}

/// What one local rank has given to fences.
struct SentKeys {
    keys: BTreeMap<Name, LatestValue>,
    /// The only collective that the rank has given data to. `None` once it has given data to a second.
    only_collective: Option<Key>,
    /// Whether a key that is not among `keys` may have been sent with another value.
    has_forgotten: bool,
}

struct LatestValue {
    value: Vec<u8>,
    version: Version,
    has_changed: bool,
    /// The broker ranks of the nodes that are known to have this value.
    holders: IdSet,
}

struct Round {
    nodes: IdSet,
    carried: BTreeSet<Version>,
}

/// What a node, or a branch of nodes, gives to a collective.
pub struct Offer {
    pub data: Bytes,
    /// Whether the libpmix of each of these nodes will store the result. A libpmix whose ranks do not
    /// collect data discards it.
    pub all_store: bool,
}

fn size_of_entry(name: &Name, value: &[u8]) -> usize {
    size_of::<(Name, LatestValue)>() + name.as_ref().map_or(0, Vec::len) + value.len()
}

impl Deliveries {
    /// Cuts the local ranks' data down to the keys that some of the fence's `nodes` may lack.
    pub fn offer(
        &mut self,
        fence: Key,
        ticket: Ticket,
        nodes: &IdSet,
        data: Bytes,
        series: u8,
    ) -> Offer {
        if data.is_empty() || self.has_lost_track {
            return Offer { data, all_store: false };
        }
        let unwrapped = Contribution::unwrapped(&data, series);
        let read = unwrapped.as_ref().and_then(|unwrapped| Contribution::read(unwrapped, series));
        let Some(mut contribution) = read else {
            *self = Self { has_lost_track: true, ..Self::default() };
            return Offer { data: data.clone(), all_store: false };
        };
        let (mut round, mut is_whole) =
            (Round { nodes: nodes.clone(), carried: BTreeSet::new() }, true);
        for given in &mut contribution.ranks {
            given.pairs.retain(|pair| {
                let version = self.version_of(given.rank, pair, fence);
                let is_delivered =
                    version.is_some() && self.is_delivered(given.rank, pair, fence, nodes);
                round.carried.extend(version.filter(|_| !is_delivered));
                is_whole &= !is_delivered;
                !is_delivered
            });
        }
        self.under_way.insert(ticket, round);
        let news = if is_whole { None } else { contribution.write() };
        Offer { data: news.unwrap_or_else(|| data.clone()), all_store: contribution.collects }
    }

    /// Returns the version of a key's value, and keeps the value as the key's latest. `None` if there is
    /// no room.
    fn version_of(&mut self, rank: Rank, pair: &Pair, fence: Key) -> Option<Version> {
        let name = pair.key.map(<[u8]>::to_vec);
        // The name `None` stands for all of a rank's keys, so it cannot be kept beside others.
        let known = self.ranks.get(&rank).and_then(|sender| sender.keys.keys().next());
        if known.is_some_and(|known| known.is_none() != name.is_none()) {
            self.forget(rank);
        }
        let sender = self.ranks.entry(rank).or_insert_with(|| SentKeys {
            keys: BTreeMap::new(),
            only_collective: Some(fence),
            has_forgotten: false,
        });
        sender.only_collective.take_if(|only| *only != fence);
        if let Some(latest) = sender.keys.get(&name).filter(|latest| latest.value == *pair.value) {
            return Some(latest.version);
        }
        let earlier = sender.keys.remove(&name);
        self.kept -= earlier.as_ref().map_or(0, |earlier| size_of_entry(&name, &earlier.value));
        let size = size_of_entry(&name, &pair.value);
        if self.kept + size > MAX_KEPT_BYTES {
            sender.has_forgotten = true;
            return None;
        }
        self.kept += size;
        self.last_version += 1;
        let latest = LatestValue {
            value: pair.value.to_vec(),
            version: self.last_version,
            has_changed: earlier.is_some() || sender.has_forgotten,
            holders: IdSet::default(),
        };
        sender.keys.insert(name, latest);
        Some(self.last_version)
    }

    /// Whether all `nodes` will hold the key's latest value when they get the result of this fence.
    fn is_delivered(&self, rank: Rank, pair: &Pair, fence: Key, nodes: &IdSet) -> bool {
        let Some(sender) = self.ranks.get(&rank) else { return false };
        let Some(latest) = sender.keys.get(&pair.key.map(<[u8]>::to_vec)) else { return false };
        let may_be_overwritten = latest.has_changed && sender.only_collective.is_none();
        let was_in_last_round =
            self.last_rounds.get(&fence).is_some_and(|last| last.carried.contains(&latest.version));
        !may_be_overwritten && (was_in_last_round || nodes.without(&latest.holders).is_empty())
    }

    /// Forgets what has been sent of a rank's keys. A node may have been given other values, as by a get.
    pub fn forget(&mut self, rank: Rank) {
        let Some(sender) = self.ranks.get_mut(&rank) else { return };
        sender.has_forgotten = true;
        for (name, latest) in std::mem::take(&mut sender.keys) {
            self.kept -= size_of_entry(&name, &latest.value);
        }
    }

    /// Notes that a round of any collective has completed. All of its nodes have entered it, which shows
    /// that they received the round before.
    pub fn on_completed(&mut self, collective: Key, ticket: Ticket, all_store: bool) {
        if let Some(Round { nodes, carried }) = self.last_rounds.remove(&collective) {
            let all = self.ranks.values_mut().flat_map(|sender| sender.keys.values_mut());
            for latest in all.filter(|latest| carried.contains(&latest.version)) {
                latest.holders.insert_all(&nodes);
            }
        }
        let round = self.under_way.remove(&ticket);
        if let Some(round) = round.filter(|round| all_store && !round.carried.is_empty()) {
            if self.last_rounds.len() == MAX_LAST_ROUNDS {
                self.last_rounds.pop_first();
            }
            self.last_rounds.insert(collective, round);
        }
    }

    /// Drops the records of the fences that this node has left without a result. No node has got their
    /// data.
    pub fn retain(&mut self, is_under_way: impl Fn(Ticket) -> bool) {
        self.under_way.retain(|&ticket, _| is_under_way(ticket));
    }
}

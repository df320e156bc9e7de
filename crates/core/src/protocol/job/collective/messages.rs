//! The messages of a collective.
//!
//! The same collective, and so the same `key`, can run many times, and nodes do not count its rounds.
//! Instead each node has a logical clock. It ticks when the node's ranks enter a collective, and advances
//! to the `stamp` of each `Down`. A `Down` has the highest stamp at which any node entered, so a message
//! with a lower or equal stamp belongs to that round or an earlier one.
//!
//! `view` is a digest of the nodes that the sender takes to be in the collective. `all_store` says that
//! libpmix will store the result on all nodes of the branch (`Up`) or of the collective (`Down`).

use super::pieces::Ahead;
use crate::protocol::engine::wire::messages;

/// The digest of a collective's kind and members, as PMIx gives collectives no id.
pub type Key = u128;

messages! {
    CollectiveMessage of Collective {
        /// The ranks of the sender and of all nodes below it have arrived. `after` is the stamp of
        /// the last round, if the sender still remembers that.
        1 => Up { key: Key, stamp: u64, after: u64, view: u64, all_store: bool, ahead: Option<Ahead> } + data,
        /// All ranks have arrived. `context` is a new `PMIX_GROUP_CONTEXT_ID`.
        2 => Down { key: Key, stamp: u64, context: u64, all_store: bool, ahead: Option<Ahead> } + data,
        /// The sender wants to take its `Up` back. If a `Down` is already on its way, the round completes
        /// instead.
        3 => Retract { key: Key },
        4 => Retracted { key: Key, view: u64 },
        /// The tree has changed under the sender, which may have missed this round's `Down`.
        5 => WasItCompleted { key: Key, stamp: u64 },
        /// Some of the data of the `Up` that follows.
        6 => PieceOfUp { key: Key, stamp: u64, offset: u64 } + data,
        /// Some of the data of the `Down` that follows. Nodes forward it unchanged, so its sender is the
        /// root.
        7 => PieceOfDown { key: Key, stamp: u64, offset: u64 } + data,
        /// Only in fault-tolerant collectives: the sender and all nodes below it have had this round's
        /// `Down`.
        8 => Completed { key: Key, stamp: u64 },
        /// From the root down: all nodes have had this round's `Down`, so none will ask about it again.
        9 => Forget { key: Key, stamp: u64 },
    }
}

impl CollectiveMessage {
    pub fn key(&self) -> Key {
        match *self {
            Self::Up { key, .. }
            | Self::Down { key, .. }
            | Self::PieceOfUp { key, .. }
            | Self::PieceOfDown { key, .. }
            | Self::Completed { key, .. }
            | Self::Forget { key, .. }
            | Self::Retract { key }
            | Self::Retracted { key, .. }
            | Self::WasItCompleted { key, .. } => key,
        }
    }
}

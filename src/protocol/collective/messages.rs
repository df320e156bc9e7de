//! The messages of a collective.
//!
//! `round` counts the completions of a key whose members may die, and `view` is a digest of the
//! nodes that the sender takes to be in the collective.

use super::pieces::Ahead;
use crate::protocol::engine::wire::messages;

/// The digest of a collective's kind and members, as PMIx gives collectives no id.
pub type Key = u128;

messages! {
    CollectiveMessage of Collective {
        /// The ranks of the sender and of all nodes below it have arrived.
        1 => Up { key: Key, round: u64, view: u64, ahead: Option<Ahead> } + data,
        /// All ranks have arrived. `context` is a new `PMIX_GROUP_CONTEXT_ID`.
        2 => Down { key: Key, round: u64, next_round: u64, context: u64, ahead: Option<Ahead> } + data,
        /// The sender wants to take its `Up` back. A `Down` that crosses this wins.
        3 => Retract { key: Key },
        4 => Retracted { key: Key, view: u64 },
        /// The tree has changed under the sender, which may have missed this round's `Down`.
        5 => WasItCompleted { key: Key, round: u64 },
        /// Some of the data of the `Up` that follows.
        6 => PieceOfUp { key: Key, round: u64, offset: u64 } + data,
        /// The same for a `Down`. It is passed on as it is, so its sender is the root.
        7 => PieceOfDown { key: Key, round: u64, offset: u64 } + data,
    }
}

impl CollectiveMessage {
    pub fn key(&self) -> Key {
        match *self {
            Self::Up { key, .. }
            | Self::Down { key, .. }
            | Self::PieceOfUp { key, .. }
            | Self::PieceOfDown { key, .. }
            | Self::Retract { key }
            | Self::Retracted { key, .. }
            | Self::WasItCompleted { key, .. } => key,
        }
    }
}

//! A large exchange travels in pieces, so that no broker is held up by one huge message, and a node
//! can pass the start of the result on while the rest is still coming.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::job::Endpoint;

/// How many pieces to aim for: enough for all levels of the tree to be sending at once, and no more, as
/// each costs the brokers a message.
const PIECES: usize = 16;
const SMALLEST_PIECE: usize = 64 << 10;
const LARGEST_PIECE: usize = 1 << 20;

/// The data that has been sent ahead of an `Up` or a `Down`, which carries only the rest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ahead {
    /// The node that cut the data up.
    pub source: Endpoint,
    pub length: u64,
}

/// The pieces that have come so far, without a gap.
#[derive(Default)]
pub struct Pieces {
    received: Option<Ahead>,
    pieces: Vec<Bytes>,
}

/// Splits data into the pieces to send ahead (each with its offset), a description of those, and the
/// rest. In a tree of `one_level` no node forwards pieces, so small ones would gain nothing.
pub fn cut(
    source: Endpoint,
    mut data: Bytes,
    one_level: bool,
) -> (Vec<(u64, Bytes)>, Option<Ahead>, Bytes) {
    let (mut pieces, mut length) = (Vec::new(), 0);
    let smallest = if one_level { LARGEST_PIECE } else { SMALLEST_PIECE };
    let size = (data.len() / PIECES).clamp(smallest, LARGEST_PIECE);
    while data.len() > size + size / 2 {
        pieces.push((length, data.split_to(size)));
        length += size as u64;
    }
    (pieces, (length > 0).then_some(Ahead { source, length }), data)
}

impl Pieces {
    /// Returns whether the piece is the next one. After a death, a node may get pieces from a second
    /// parent, or miss the first ones.
    pub fn add(&mut self, source: Endpoint, offset: u64, piece: Bytes) -> bool {
        if offset == 0 {
            self.pieces.clear();
        } else if self.received != Some(Ahead { source, length: offset }) {
            return false;
        }
        self.received = Some(Ahead { source, length: offset + piece.len() as u64 });
        self.pieces.push(piece);
        true
    }

    /// All of the data, unless some that was sent `ahead` is missing.
    pub fn end_with(mut self, ahead: Option<Ahead>, rest: Bytes) -> Option<Vec<Bytes>> {
        if ahead.is_none() {
            return Some(vec![rest]);
        }
        self.pieces.push(rest);
        (self.received == ahead).then_some(self.pieces)
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }
}

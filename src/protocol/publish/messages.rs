//! The messages of the name service.

use super::store::Stored;
use crate::job::publish::{Lookup, NameRequest, Published};
use crate::job::{BrokerRank, Proc, Refusal};
use crate::protocol::engine::io::Ticket;
use crate::protocol::engine::wire::messages;

/// A home's number for a lookup that it is working on.
pub type SearchId = u64;

messages! {
    PublishMessage of Publish {
        /// From a rank's node to its home, and back.
        1 => Request { ticket: Ticket, request: NameRequest },
        2 => Answer { ticket: Ticket, found: Result<Vec<Published>, Refusal> },
        /// To the home, which drops what was to last as long as the process.
        3 => RankExited { proc: Proc },
        /// From one home to another, and back. The asker runs at `broker`.
        4 => RemoteLookup { search: SearchId, lookup: Lookup, broker: BrokerRank, publisher: Option<Proc> },
        5 => RemoteNames { search: SearchId, found: Vec<Stored> },
        /// Gives back names for one reading that came too late for their lookup.
        6 => Unread { names: Vec<Stored> },
        /// Once, to a home that has had `RemoteNames` for a lookup that waits: ask again.
        7 => NamesChanged {},
    }
}

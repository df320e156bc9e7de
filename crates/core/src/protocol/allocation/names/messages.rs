//! The messages of the name service.

use super::store::Stored;
use crate::input::Ticket;
use crate::job::{BrokerRank, Proc};
use crate::protocol::engine::wire::messages;
use crate::requests::{Lookup, NameRequest, Published, Refusal};

/// A home's number for a lookup that it is working on.
pub type LookupId = u64;

messages! {
    NameAnswer of NameAnswers {
        /// From the home to the job that has sent `Request`.
        1 => Answer { ticket: Ticket, found: Result<Vec<Published>, Refusal> },
    }
}

messages! {
    NamesMessage of Names {
        /// From a rank's node to its home.
        1 => Request { ticket: Ticket, request: NameRequest },
        /// To the home, which drops what was to last as long as the process.
        2 => RankExited { proc: Proc },
        /// From one home to another, and back. The asker runs at `broker`.
        3 => RemoteLookup { search: LookupId, lookup: Lookup, broker: BrokerRank, publisher: Option<Proc> },
        4 => RemoteNames { search: LookupId, found: Vec<Stored> },
        /// Gives back names for one reading that came too late for their lookup.
        5 => Unread { names: Vec<Stored> },
        /// Once, to a home that has had `RemoteNames` for a lookup that waits: ask again.
        6 => NamesChanged {},
    }
}

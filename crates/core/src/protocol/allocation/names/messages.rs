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
        /// To the home, which drops the names that were to last only as long as this process.
        2 => RankExited { proc: Proc },
        /// From one home to another, which answers `RemoteNames`. The asking rank runs at `broker`.
        3 => RemoteLookup { search: LookupId, lookup: Lookup, broker: BrokerRank, publisher: Option<Proc> },
        4 => RemoteNames { search: LookupId, found: Vec<Stored> },
        /// Gives back read-once names that came too late for their lookup, so that another can read them.
        5 => Unread { names: Vec<Stored> },
        /// Tells a home whose waiting lookup has been answered with `RemoteNames` to ask again. It is
        /// sent once, at the next change.
        6 => NamesChanged {},
    }
}

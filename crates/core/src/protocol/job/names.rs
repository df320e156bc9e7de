//! The requests that local ranks make of the name service, which their home keeps
//! (`allocation/names`).

use std::collections::BTreeMap;
use std::time::Duration;

use crate::input::Ticket;
use crate::job::{Proc, Rank};
use crate::notation::IdSet;
use crate::protocol::allocation::names::{NameAnswer, NamesMessage};
use crate::protocol::engine::Context;
use crate::requests::{NameRequest, Refusal, Reply};

/// The home ends a lookup at its `PMIX_TIMEOUT`, so that no name for one reading is lost on the way.
/// The asker's node waits this much longer, in case the home is silent.
const HOME_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct NameRequests {
    /// The requests that have gone to the home, and whose they are.
    pending: BTreeMap<Ticket, Rank>,
    /// The local ranks that may have left something there.
    users: IdSet,
}

pub fn time_limit(request: &NameRequest) -> Option<Duration> {
    let NameRequest::Lookup(lookup) = request else { return None };
    Some(lookup.timeout?.saturating_add(HOME_PATIENCE))
}

impl NameRequests {
    pub fn request(&mut self, cx: &mut Context, ticket: Ticket, request: NameRequest) {
        self.pending.insert(ticket, request.rank());
        self.users.insert(request.rank());
        cx.send(cx.home(), NamesMessage::Request { ticket, request });
    }

    pub fn rank_exited(&mut self, cx: &mut Context, proc: Proc) {
        if self.users.contains(proc.rank) {
            cx.send(cx.home(), NamesMessage::RankExited { proc });
            for (ticket, _) in self.pending.extract_if(.., |_, asker| *asker == proc.rank) {
                cx.answer(ticket, Err(Refusal::Unreachable));
            }
        }
    }

    pub fn on_answer(
        &mut self,
        cx: &mut Context,
        NameAnswer::Answer { ticket, found }: NameAnswer,
    ) {
        if self.pending.remove(&ticket).is_some() {
            cx.answer(ticket, found.map(Reply::Found));
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        self.on_answer(cx, NameAnswer::Answer { ticket, found: Err(Refusal::Timeout) });
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }
}

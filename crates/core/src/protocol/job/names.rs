//! `PMIx_Publish`, `PMIx_Lookup` and `PMIx_Unpublish` at the calling rank's node, which forwards them to
//! its home. The home keeps the names; see `allocation/names`.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::input::Ticket;
use crate::job::{Proc, Rank};
use crate::notation::IdSet;
use crate::protocol::allocation::names::{NameAnswer, NamesMessage};
use crate::protocol::engine::Context;
use crate::requests::{NameRequest, Refusal, Reply};

/// How long past a lookup's `PMIX_TIMEOUT` the asker's node waits, in case the home is silent. Normally
/// the home times the lookup out, so that no read-once name is lost in an answer that comes too late.
const HOME_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct NameRequests {
    /// The requests that have gone to the home, each with the rank that made it.
    pending: BTreeMap<Ticket, Rank>,
    /// The local ranks that have made a request, and whose exit the home must therefore hear of.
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

//! `PMIx_Publish`, `PMIx_Lookup` and `PMIx_Unpublish`: `MPI_Publish_name` and its kin, and the way in
//! which the two sides of `MPI_Comm_spawn`, `MPI_Comm_connect` and `MPI_Comm_accept` find each other.
//!
//! A job's names are kept by its home, with those of all the jobs that it spawns.
//!
//! 1. The rank's node sends `Request` to the home, which sends `Answer`.
//! 2. For a name that it lacks, the home first sends `RemoteLookup` to the homes of the user's other
//!    jobs, which send `RemoteNames`.
//! 3. A lookup that waits asks a job again only when that has sent `NamesChanged`.
//!
//! So there is no daemon, names go when their job does, and only the user's own jobs can read them.

mod home;
mod messages;
mod store;

use std::collections::BTreeMap;
use std::time::Duration;

use super::engine::context::Context;
use super::engine::io::{Ticket, Time};
use crate::job::publish::NameRequest;
use crate::job::{Endpoint, IdSet, Proc, Rank, Refusal, Reply};
pub use home::Home;
pub use messages::PublishMessage;
#[cfg(test)]
pub use store::sample_stored;

/// The home ends a lookup at its `PMIX_TIMEOUT`, so that no name for one reading is lost on the way.
/// The asker's node waits this much longer, in case the home is silent.
const HOME_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct NameService {
    /// The requests that have gone to the home, and whose they are.
    pending: BTreeMap<Ticket, Rank>,
    /// The local ranks that may have left something there.
    users: IdSet,
    /// In use only on a node that is a home.
    pub home: Home,
}

pub fn time_limit(request: &NameRequest) -> Option<Duration> {
    let NameRequest::Lookup(lookup) = request else { return None };
    Some(lookup.timeout?.saturating_add(HOME_PATIENCE))
}

impl NameService {
    pub fn request(&mut self, cx: &mut Context, ticket: Ticket, request: NameRequest) {
        self.pending.insert(ticket, request.rank());
        self.users.insert(request.rank());
        cx.send(cx.home(), PublishMessage::Request { ticket, request });
    }

    pub fn rank_exited(&mut self, cx: &mut Context, rank: Rank) {
        if self.users.contains(rank) {
            cx.send(
                cx.home(),
                PublishMessage::RankExited { proc: Proc { job: cx.job.name, rank } },
            );
            for (ticket, _) in self.pending.extract_if(.., |_, asker| *asker == rank) {
                cx.answer(ticket, Err(Refusal::Unreachable));
            }
        }
    }

    pub fn on_message(&mut self, cx: &mut Context, from: Endpoint, message: PublishMessage) {
        match message {
            PublishMessage::Answer { ticket, found } => {
                if self.pending.remove(&ticket).is_some() {
                    cx.answer(ticket, found.map(Reply::Found));
                }
            }
            PublishMessage::Request { ticket, request } => {
                self.home.on_request(cx, from, ticket, request)
            }
            PublishMessage::RankExited { proc } => self.home.on_rank_exited(proc),
            PublishMessage::RemoteLookup { search, lookup, broker, publisher } => {
                let found = self.home.store.read(&lookup, broker, publisher);
                if lookup.wait_for > 0 {
                    self.home.tell_of_next_change(cx, from);
                }
                cx.send(from, PublishMessage::RemoteNames { search, found });
            }
            PublishMessage::RemoteNames { search, found } => {
                self.home.on_remote_names(cx, from, search, found)
            }
            PublishMessage::NamesChanged {} => self.home.on_names_changed(from),
            PublishMessage::Unread { names } => self.home.on_unread(cx, names),
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        if self.pending.remove(&ticket).is_some() {
            cx.answer(ticket, Err(Refusal::Timeout));
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.home.deadline()
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.home.is_idle()
    }
}

//! `PMIx_Get` of what a rank on another node has committed: the "direct modex", by which Open MPI
//! finds a rank's network addresses when no fence has collected them.
//!
//! The asker's node sends `Get` to the rank's node. That reads the rank's data from its libpmix,
//! and answers `Data` once the key is there, or else `NotFound`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::health::LocalRanks;
use crate::input::{Ticket, Time};
use crate::job::{Endpoint, Proc, Rank};
use crate::protocol::engine::wire::messages;
use crate::protocol::engine::{Context, Deadlines, Effect};
use crate::requests::{Answer, Committed, Refusal, Reply};

/// How long a rank that has committed gets to add a missing key, unless the asker says. Asking
/// for a key that never comes is legal, and libpmix waits as long for a rank on the same node.
const KEY_PATIENCE: Duration = Duration::from_secs(2);

/// How often a rank's data is read again for a missing key; see `Quirk::ReportsFirstCommitOnly`.
const REREAD_INTERVAL: Duration = Duration::from_millis(50);

messages! {
    ModexMessage of Modex {
        1 => Get { ticket: Ticket, rank: Rank, key: Option<String>, timeout: Option<Duration> },
        2 => Data { ticket: Ticket } + data,
        3 => NotFound { ticket: Ticket },
    }
}

#[derive(Default)]
pub struct Modex {
    /// The gets of this node's ranks.
    own_gets: BTreeMap<Ticket, Proc>,
    /// The gets of other nodes, by the local rank whose data they want.
    remote_gets: BTreeMap<Rank, Vec<RemoteGet>>,
    /// The local ranks whose data libpmix is reading, or will be asked for again.
    reading: BTreeSet<Rank>,
    rereads: Deadlines<Rank>,
}

struct RemoteGet {
    from: Endpoint,
    ticket: Ticket,
    key: Option<String>,
    /// Until when the get waits for a missing key.
    patient_until: Time,
    /// Whether the asker has its own time-out, and so needs no answer after `patient_until`.
    has_timeout: bool,
}

impl Modex {
    pub fn get(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        target: Proc,
        key: Option<String>,
    ) -> Result<(), Refusal> {
        cx.check_series(target.job)?;
        let node = node_of(cx, target)?;
        self.own_gets.insert(ticket, target);
        let timeout = cx.requests.time_of(ticket).map(|deadline| deadline.saturating_sub(cx.now));
        cx.send(node, ModexMessage::Get { ticket, rank: target.rank, key, timeout });
        Ok(())
    }

    pub fn on_message(
        &mut self,
        cx: &mut Context,
        ranks: &LocalRanks,
        from: Endpoint,
        message: ModexMessage,
    ) {
        match message {
            ModexMessage::Data { ticket, data } => self.answer(cx, ticket, Ok(Reply::Data(data))),
            ModexMessage::NotFound { ticket } => self.answer(cx, ticket, Err(Refusal::NotFound)),
            ModexMessage::Get { ticket, rank, .. } if !ranks.contains(rank) => {
                cx.send(from, ModexMessage::NotFound { ticket })
            }
            ModexMessage::Get { ticket, rank, key, timeout } => {
                let gets = self.remote_gets.entry(rank).or_default();
                // Until the rank's first commit, nothing else clears away gets that have timed out.
                gets.retain(|get| !get.has_timeout || cx.now < get.patient_until);
                let patient_until = cx.after(timeout.unwrap_or(KEY_PATIENCE));
                let has_timeout = timeout.is_some();
                gets.push(RemoteGet { from, ticket, key, patient_until, has_timeout });
                if self.reading.insert(rank) {
                    read(cx, ranks, rank);
                }
            }
        }
    }

    fn answer(&mut self, cx: &mut Context, ticket: Ticket, answer: Answer) {
        if self.own_gets.remove(&ticket).is_some() {
            cx.answer(ticket, answer);
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        self.answer(cx, ticket, Err(Refusal::Timeout));
    }

    /// Fails the gets whose target has died or belongs to a job that has ended, as its node may never
    /// answer.
    pub fn refuse_unreachable_gets(&mut self, cx: &mut Context) {
        let hopeless: Vec<_> =
            self.own_gets.extract_if(.., |_, target| node_of(cx, *target).is_err()).collect();
        for (ticket, _) in hopeless {
            cx.answer(ticket, Err(Refusal::Unreachable));
        }
    }

    /// Reads an ended rank's data again, as a read that waits for its first commit would wait for ever.
    pub fn rank_exited(&mut self, cx: &mut Context, proc: Proc) {
        if self.remote_gets.contains_key(&proc.rank) {
            cx.emit(Effect::ReadCommitted { proc, ended: true });
        }
    }

    pub fn on_committed(
        &mut self,
        cx: &mut Context,
        ranks: &mut LocalRanks,
        rank: Rank,
        read: Committed,
    ) {
        self.reading.remove(&rank);
        self.rereads.cancel(rank);
        let Some(mut gets) = self.remote_gets.remove(&rank) else { return };
        let rank_failed = read.last && ranks.exit_of(rank).is_some_and(|exit| !exit.is_clean());
        gets.retain(|&RemoteGet { from, ticket, ref key, patient_until, .. }| {
            let met = read.data.as_ref().is_some_and(|data| has_key(data, key.as_deref()));
            let over = met || read.last || cx.now >= patient_until;
            if !met && rank_failed && from.job == cx.me.job && !cx.job.fault_tolerant {
                // Have the leader end the job and name the failed rank. An error would only make the
                // asker abort.
                ranks.report_needed(cx, rank);
            } else if over {
                match read.data.clone() {
                    Some(data) => cx.send(from, ModexMessage::Data { ticket, data }),
                    None => cx.send(from, ModexMessage::NotFound { ticket }),
                }
            }
            !over
        });
        if !gets.is_empty() {
            self.remote_gets.insert(rank, gets);
            self.reading.insert(rank);
            self.rereads.set(rank, cx.after(REREAD_INTERVAL));
        }
    }

    pub fn on_timers(&mut self, cx: &mut Context, ranks: &LocalRanks) {
        while let Some(rank) = self.rereads.pop_due(cx.now) {
            read(cx, ranks, rank);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.rereads.next()
    }

    pub fn is_idle(&self) -> bool {
        self.own_gets.is_empty() && self.remote_gets.is_empty()
    }
}

fn read(cx: &mut Context, ranks: &LocalRanks, rank: Rank) {
    let proc = Proc { job: cx.job.name, rank };
    cx.emit(Effect::ReadCommitted { proc, ended: ranks.exit_of(rank).is_some() });
}

fn node_of(cx: &Context, target: Proc) -> Result<Endpoint, Refusal> {
    if cx.dead_of(target.job).is_some_and(|dead| dead.contains(target.rank)) {
        return Err(Refusal::Unreachable);
    }
    let map = cx.map_of(target.job)?;
    Ok(Endpoint::at(map.address_of(target.rank).ok_or(Refusal::NotFound)?, map.name.index))
}

/// Whether a rank's packed data has the key. libpmix packs each key as a C string, so the bytes are
/// searched; a value that happens to look like the key only ends the wait early. Keys that start with
/// `pmix` count as present: only the host sets them, so it is no use waiting for a rank to.
fn has_key(data: &[u8], key: Option<&str>) -> bool {
    let Some(key) = key.filter(|key| !key.starts_with("pmix")) else { return true };
    let packed = [key.as_bytes(), b"\0"].concat();
    // A length precedes the string, which tells `card` from `postcard`.
    let lengths = [packed.len(), packed.len() * 2].map(|length| u8::try_from(length).ok());
    memchr::memmem::find_iter(data, &packed)
        .any(|at| key.len() > 62 || at > 0 && lengths.contains(&Some(data[at - 1])))
}

//! Direct modex: fetching one rank's committed data from its node when someone asks for it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;

use super::context::Context;
use super::message::{Fetch, Message};
use super::ranks::LocalRanks;
use super::timers::Timer;
use super::{Effect, Ticket, Time};
use crate::job::{Address, Committed, Proc, Rank, Refusal, Reply};

/// How long a rank that has committed gets to add a missing key, unless the asker says. Asking
/// for a key that never comes is legal, and libpmix waits as long for a rank on the same node.
const KEY_PATIENCE: Duration = Duration::from_secs(2);

/// libpmix tells its host only of a rank's first commit, so later ones have to be looked for.
const REREAD_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Modex {
    /// This node's own fetches.
    asked: HashMap<Ticket, Proc>,
    /// Other nodes' fetches, by the local rank that they are about.
    wanted: HashMap<Rank, Vec<Wish>>,
    /// Local ranks for which a read is under way or planned.
    reading: HashSet<Rank>,
}

struct Wish {
    from: Address,
    ticket: Ticket,
    key: Option<String>,
    patient_until: Time,
    /// Whether the asker stops waiting then by itself.
    timed: bool,
}

impl Modex {
    pub fn fetch(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        target: Proc,
        key: Option<String>,
        timeout: Option<Duration>,
    ) -> Result<(), Refusal> {
        let node = node_of(cx, target)?;
        self.asked.insert(ticket, target);
        if let Some(timeout) = timeout {
            cx.after(timeout, Timer::Fetch(ticket));
        }
        cx.send(node, Message::Fetch(Fetch { ticket, rank: target.rank, key, timeout }));
        Ok(())
    }

    pub fn fetched(&mut self, cx: &mut Context, ticket: Ticket, result: Result<Bytes, Refusal>) {
        if self.asked.remove(&ticket).is_some() {
            cx.answer(ticket, result.map(Reply::Data));
        }
    }

    /// Fails the fetches from jobs that have ended and from nodes that may have been lost.
    pub fn abandon_the_dead(&mut self, cx: &mut Context) {
        for (ticket, _) in
            self.asked.extract_if(|_, target| node_of(cx, *target).is_err()).collect::<Vec<_>>()
        {
            cx.answer(ticket, Err(Refusal::Unreachable));
        }
    }

    pub fn serve(&mut self, cx: &mut Context, ranks: &LocalRanks, from: Address, fetch: Fetch) {
        let Fetch { ticket, rank, key, timeout } = fetch;
        if !ranks.contains(rank) {
            return cx.send(from, Message::Fetched(ticket, Err(Refusal::NotFound)));
        }
        let patient_until = cx.now.saturating_add(timeout.unwrap_or(KEY_PATIENCE));
        let wishes = self.wanted.entry(rank).or_default();
        // Until the rank's first commit, nothing else clears those away.
        wishes.retain(|wish| !wish.timed || cx.now < wish.patient_until);
        wishes.push(Wish { from, ticket, key, patient_until, timed: timeout.is_some() });
        if !self.reading.contains(&rank) {
            self.read(cx, ranks, rank);
        }
    }

    pub fn read(&mut self, cx: &mut Context, ranks: &LocalRanks, rank: Rank) {
        if self.wanted.contains_key(&rank) {
            self.reading.insert(rank);
            cx.emit(Effect::ReadCommitted { rank, ended: ranks.fate(rank).is_some() });
        }
    }

    /// A read that waits for the rank's first commit would now wait for ever.
    pub fn rank_ended(&mut self, cx: &mut Context, rank: Rank) {
        if self.wanted.contains_key(&rank) {
            cx.emit(Effect::ReadCommitted { rank, ended: true });
        }
    }

    pub fn committed(
        &mut self,
        cx: &mut Context,
        ranks: &mut LocalRanks,
        rank: Rank,
        read: Committed,
    ) {
        self.reading.remove(&rank);
        let Some(mut wishes) = self.wanted.remove(&rank) else { return };
        wishes.retain(|wish| {
            let met = read.data.as_ref().is_some_and(|data| holds(data, wish.key.as_deref()));
            let over = met || read.last || cx.now >= wish.patient_until;
            let failed = read.last && ranks.fate(rank).is_some_and(|fate| !fate.is_clean());
            if !met && failed && wish.from.job == cx.me.job && !cx.job.fault_tolerant {
                // The cause is worth more to the user than what the asker would make of an error.
                ranks.blame(cx, rank);
            } else if over {
                let result = read.data.clone().ok_or(Refusal::NotFound);
                cx.send(wish.from, Message::Fetched(wish.ticket, result));
            }
            !over
        });
        if !wishes.is_empty() {
            self.wanted.insert(rank, wishes);
            self.reading.insert(rank);
            cx.after(REREAD_INTERVAL, Timer::Reread(rank));
        }
    }

    pub fn awaits(&self, ticket: Ticket) -> bool {
        self.asked.contains_key(&ticket)
    }

    pub fn is_idle(&self) -> bool {
        self.asked.is_empty() && self.wanted.is_empty()
    }
}

fn node_of(cx: &Context, target: Proc) -> Result<Address, Refusal> {
    if cx.dead_of(target.job).is_some_and(|dead| dead.contains(target.rank)) {
        return Err(Refusal::Unreachable);
    }
    cx.map_of(target.job)?.address_of(target.rank).ok_or(Refusal::NotFound)
}

/// libpmix packs each key as a C string. A value that happens to look like the key only ends the
/// wait early. Keys of the `pmix` prefix are the host's, so no rank will add one.
fn holds(data: &[u8], key: Option<&str>) -> bool {
    let Some(key) = key.filter(|key| !key.starts_with("pmix")) else { return true };
    let packed = [key.as_bytes(), b"\0"].concat();
    // A length precedes the string, which tells `card` from `postcard`.
    let lengths = [packed.len(), packed.len() * 2].map(|length| u8::try_from(length).ok());
    memchr::memmem::find_iter(data, &packed)
        .any(|at| key.len() > 62 || at > 0 && lengths.contains(&Some(data[at - 1])))
}

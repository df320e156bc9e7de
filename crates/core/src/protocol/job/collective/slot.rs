//! This node's part in the collectives that share a key, which run one after another.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;

use super::deliveries::Offer;
use super::last_round::LastRound;
use super::messages::CollectiveMessage::{
    self, Completed, Down, Forget, PieceOfDown, PieceOfUp, Retract, Retracted, Up, WasItCompleted,
};
use super::messages::Key;
use super::pieces::{self, Ahead, Pieces};
use super::place::Place;
use crate::exchange::{Collective, Packed};
use crate::input::{Ticket, Time};
use crate::job::{Endpoint, Rank};
use crate::protocol::engine::wire::Envelope;
use crate::protocol::engine::{Change, Context};
use crate::requests::{Refusal, Reply};

/// A time-out that is due within this time is left to end the wait; see [`Slot::give_up`].
const TIMEOUT_NEAR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Slot {
    last_round: Option<LastRound>,
    /// The highest stamp of any `Down` here, which the node's clock must pass.
    highest_stamp: u64,
    entries: VecDeque<Entry>,
    state: State,
    arrived: BTreeMap<Endpoint, Arrival>,
    /// The data of `Up`s that are still to come, and their stamps.
    arriving: BTreeMap<Endpoint, (u64, Pieces)>,
    /// The data of the `Down` that is still to come.
    result: Pieces,
    /// Children that wait to get their `Up` back.
    leaving: BTreeSet<Endpoint>,
    /// Neighbours that have sent `WasItCompleted`, and their stamps.
    asking: BTreeMap<Endpoint, u64>,
    /// The requests that have just succeeded, each with whether all nodes store its result.
    pub answered: Vec<(Ticket, bool)>,
}

#[derive(Default, PartialEq)]
enum State {
    /// This node's parent holds no `Up` from it.
    #[default]
    Gathering,
    /// `Up` has gone to the parent.
    Sent,
    /// `Retract` has gone to the parent, which has yet to answer.
    Retracting,
}

/// The local ranks' arrival in one round.
struct Entry {
    ticket: Ticket,
    offer: Offer,
    what: Collective,
    place: Place,
    since: Time,
    /// Taken from the node's clock when the entry reaches the front of the queue.
    stamp: Option<u64>,
    tree_has_changed: bool,
    quitting: Option<Quit>,
}

/// Why this node is withdrawing.
#[derive(Clone, Copy, PartialEq)]
enum Quit {
    Timeout,
    /// A member is gone. The ranks get no answer, and the job ends; see `Quirk::IgnoresFenceErrors`.
    Gone(Rank),
    /// The node has withdrawn over a member that is gone, and the leader has been told.
    Stranded,
}

/// A child's `Up`.
struct Arrival {
    stamp: u64,
    after: u64,
    view: u64,
    all_store: bool,
    data: Vec<Bytes>,
}

/// What a `Down` says.
struct Outcome {
    stamp: u64,
    context: u64,
    all_store: bool,
    ahead: Option<Ahead>,
    rest: Bytes,
}

impl Slot {
    pub fn enter(
        &mut self,
        cx: &Context,
        ticket: Ticket,
        what: Collective,
        place: Place,
        offer: Offer,
    ) {
        self.entries.push_back(Entry {
            ticket,
            offer,
            what,
            place,
            since: cx.now,
            stamp: None,
            tree_has_changed: false,
            quitting: None,
        });
    }

    /// The collective that the local ranks are in, and since when.
    pub fn current(&self) -> Option<(&Collective, Time)> {
        self.entries.front().map(|entry| (&entry.what, entry.since))
    }

    pub fn holds(&self, ticket: Ticket) -> bool {
        self.entries.iter().any(|entry| entry.ticket == ticket)
    }

    pub fn is_idle(&self) -> bool {
        self.entries.is_empty()
            && self.last_round.is_none()
            && self.arrived.is_empty()
            && self.asking.is_empty()
            && self.arriving.is_empty()
            && self.result.is_empty()
    }

    /// The local ranks' arrival, if the round with this stamp includes it.
    fn entry_in_round(&self, stamp: u64) -> Option<&Entry> {
        self.entries.front().filter(|entry| entry.stamp.is_some_and(|own| own <= stamp))
    }

    fn last_stamp(&self) -> u64 {
        self.last_round.as_ref().map_or(0, |last| last.stamp)
    }

    fn confirm(&mut self, cx: &mut Context, key: Key, child: Option<Endpoint>) {
        if let Some(last) = self.last_round.take_if(|last| last.confirm(cx, key, child)) {
            last.forget(cx, key);
        }
    }

    pub fn time_out(&mut self, ticket: Ticket) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.ticket == ticket) {
            entry.quitting = Some(Quit::Timeout);
        }
    }

    /// Starts to withdraw because a member is `gone`, unless the caller's own time-out is about to end
    /// the wait.
    pub fn give_up(&mut self, cx: &Context, gone: Rank) {
        let is_far = |deadline| deadline > cx.after(TIMEOUT_NEAR);
        if let Some(entry) = self.entries.front_mut()
            && cx.requests.time_of(entry.ticket).is_none_or(is_far)
        {
            entry.quitting.get_or_insert(Quit::Gone(gone));
        }
    }

    pub fn on_message(
        &mut self,
        cx: &mut Context,
        envelope: &Envelope,
        message: CollectiveMessage,
    ) {
        let from = envelope.header.from;
        match message {
            Up { key, stamp, .. } | WasItCompleted { key, stamp } if stamp <= self.last_stamp() => {
                if let Some(LastRound { stamp, context, .. }) = self.last_round {
                    let (all_store, ahead, data) = (false, None, Bytes::new());
                    cx.send(from, Down { key, stamp, context, all_store, ahead, data });
                }
            }
            PieceOfUp { stamp, offset, data, .. } if stamp > self.last_stamp() => {
                let (of_pieces, pieces) = self.arriving.entry(from).or_default();
                *of_pieces = stamp;
                pieces.add(from, offset, data);
            }
            Up { stamp, after, view, all_store, ahead, data, .. } => {
                // Pieces are missing only if `reshape` has emptied the slot since they came. That drops
                // any `Up`, so this one is dropped too.
                let (_, pieces) = self.arriving.remove(&from).unwrap_or_default();
                if let Some(data) = pieces.end_with(ahead, data) {
                    self.arrived.insert(from, Arrival { stamp, after, view, all_store, data });
                }
            }
            WasItCompleted { stamp, .. } => {
                self.asking.insert(from, stamp);
            }
            PieceOfDown { stamp, offset, data, .. } => {
                if let Some(children) =
                    self.entry_in_round(stamp).map(|entry| entry.place.children.clone())
                    && self.result.add(from, offset, data)
                {
                    cx.pass_on(children, envelope);
                }
            }
            Down { key, stamp, context, all_store, ahead, data }
                if self.entry_in_round(stamp).is_some() =>
            {
                // A node that has missed pieces has no data, like one that has missed the round.
                let all = std::mem::take(&mut self.result).end_with(ahead, data.clone());
                let outcome = Outcome { stamp, context, all_store, ahead, rest: data };
                self.complete(cx, key, Some(from), outcome, all.unwrap_or_default());
            }
            Completed { key, stamp } if stamp == self.last_stamp() => {
                self.confirm(cx, key, Some(from))
            }
            Forget { key, stamp } => {
                if let Some(last) = self.last_round.take_if(|last| last.stamp == stamp) {
                    last.forget(cx, key);
                }
            }
            Retract { .. } if self.arrived.contains_key(&from) => {
                self.leaving.insert(from);
            }
            Retracted { view, .. } if self.state == State::Retracting => {
                if self.entries.front().is_some_and(|entry| entry.place.view == view) {
                    self.state = State::Gathering;
                }
            }
            // The round that these belong to has completed meanwhile.
            Down { .. }
            | PieceOfUp { .. }
            | Completed { .. }
            | Retract { .. }
            | Retracted { .. } => {}
        }
    }

    pub fn reshape(&mut self, cx: &mut Context, key: Key) {
        let Some(entry) = self.entries.front() else { return };
        match Place::in_collective(cx, &entry.what) {
            Ok(place) if place.view == entry.place.view => {}
            Ok(place) => {
                let neighbours = place.parent.iter().chain(&place.children).copied().collect();
                cx.send_to_all(neighbours, WasItCompleted { key, stamp: entry.stamp.unwrap_or(0) });
                for entry in &mut self.entries {
                    entry.place = place.clone();
                }
                self.entries[0].tree_has_changed = true;
                self.state = State::Gathering;
            }
            // Another job has ended, or all of this node's members have died.
            Err(refusal) => {
                let (last_round, highest_stamp) = (self.last_round.take(), self.highest_stamp);
                let emptied = Self { last_round, highest_stamp, ..Self::default() };
                for entry in std::mem::replace(self, emptied).entries {
                    cx.answer(entry.ticket, Err(refusal));
                }
            }
        }
    }

    /// Does all that can be done now. At the root, returns the stamp and the data once everyone has
    /// arrived.
    pub fn advance(&mut self, cx: &mut Context, key: Key, clock: &mut u64) -> Option<(u64, Offer)> {
        if self.state == State::Gathering {
            self.finish_withdrawals(cx, key);
        }
        *clock = self.highest_stamp.max(*clock);
        self.entries.front_mut()?.stamp.get_or_insert_with(|| {
            *clock = clock.saturating_add(1);
            *clock
        });
        let entry = self.entries.front()?;
        let message = match self.state {
            State::Gathering => {
                let (stamp, offer) = self.branch(entry)?;
                let Some(parent) = entry.place.parent else { return Some((stamp, offer)) };
                let (pieces, ahead, data) = pieces::cut(cx.me, offer.data, false);
                for (offset, data) in pieces {
                    cx.send(parent, PieceOfUp { key, stamp, offset, data });
                }
                self.state = State::Sent;
                let (after, view) = (self.last_stamp(), entry.place.view);
                Up { key, stamp, after, view, all_store: offer.all_store, ahead, data }
            }
            State::Sent if entry.quitting.is_some() || !self.leaving.is_empty() => {
                self.state = State::Retracting;
                Retract { key }
            }
            State::Sent | State::Retracting => return None,
        };
        cx.send(entry.place.parent?, message);
        None
    }

    /// Releases the children and local ranks that want to leave, which is safe while our parent
    /// holds no `Up` of ours.
    fn finish_withdrawals(&mut self, cx: &mut Context, key: Key) {
        for child in std::mem::take(&mut self.leaving) {
            if let Some(Arrival { view, .. }) = self.arrived.remove(&child) {
                cx.send(child, Retracted { key, view });
            }
        }
        for entry in &mut self.entries {
            if let Some(Quit::Gone(rank)) = entry.quitting {
                cx.note(Change::Stranded(rank));
                entry.quitting = Some(Quit::Stranded);
            } else if entry.quitting == Some(Quit::Timeout) {
                cx.answer(entry.ticket, Err(Refusal::Timeout));
            }
        }
        self.entries.retain(|entry| entry.quitting != Some(Quit::Timeout));
    }

    /// The highest stamp and all data of this node's branch, once its ranks and children have arrived.
    fn branch(&self, entry: &Entry) -> Option<(u64, Offer)> {
        if entry.quitting.is_some() || self.arrived.len() < entry.place.children.len() {
            return None;
        }
        let (own, mut children) = (entry.stamp?, Packed::default());
        let (mut stamp, mut all_store) = (own, entry.offer.all_store);
        for child in &entry.place.children {
            // A child that has had a `Down` which this node has missed is in the next round already.
            let is_current =
                |arrival: &&Arrival| arrival.after < own && arrival.view == entry.place.view;
            let arrival = self.arrived.get(child).filter(is_current)?;
            stamp = stamp.max(arrival.stamp);
            all_store &= arrival.all_store;
            children.0.extend(arrival.data.iter().cloned());
        }
        Some((stamp, Offer { data: Packed::merge(&entry.offer.data, &children), all_store }))
    }

    pub fn complete_as_root(
        &mut self,
        cx: &mut Context,
        key: Key,
        stamp: u64,
        context: u64,
        Offer { data: all, all_store }: Offer,
    ) {
        let Some(Entry { place, .. }) = self.entries.front() else { return };
        let (pieces, ahead, rest) = pieces::cut(cx.me, all.clone(), place.is_parent_of_all);
        for (offset, data) in pieces {
            cx.send_to_all(place.children.clone(), PieceOfDown { key, stamp, offset, data });
        }
        self.complete(cx, key, None, Outcome { stamp, context, all_store, ahead, rest }, vec![all]);
    }

    fn complete(
        &mut self,
        cx: &mut Context,
        key: Key,
        from: Option<Endpoint>,
        Outcome { stamp, context, all_store, ahead, rest }: Outcome,
        pieces: Vec<Bytes>,
    ) {
        let Some(entry) = self.entries.pop_front() else { return };
        let arrived = self.arrived.extract_if(.., |_, arrival| arrival.stamp <= stamp);
        let mut waiting: BTreeSet<Endpoint> = arrived.map(|(child, _)| child).collect();
        waiting
            .extend(self.asking.extract_if(.., |_, asked| *asked <= stamp).map(|(node, _)| node));
        self.leaving.retain(|child| self.arrived.contains_key(child));
        self.arriving.retain(|_, (of_pieces, _)| *of_pieces > stamp);
        let waiting: Vec<_> = waiting.into_iter().filter(|&node| Some(node) != from).collect();
        cx.send_to_all(waiting.clone(), Down { key, stamp, context, all_store, ahead, data: rest });

        (self.highest_stamp, self.state, self.result) =
            (stamp, State::Gathering, Pieces::default());
        cx.answer(entry.ticket, Ok(Reply::Gathered { data: Packed(pieces), context }));
        self.answered.push((entry.ticket, all_store));
        if entry.place.members_may_die {
            self.last_round =
                Some(LastRound::new(cx, (stamp, context), from, waiting, entry.tree_has_changed));
            self.confirm(cx, key, None);
        }
    }
}

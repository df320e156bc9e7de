//! This node's part in the collectives that share a key, which run one after another.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;

use super::messages::CollectiveMessage::{
    self, Down, PieceOfDown, PieceOfUp, Retract, Retracted, Up, WasItCompleted,
};
use super::messages::Key;
use super::pieces::{self, Ahead, Pieces};
use super::place::Place;
use crate::job::{Collective, Endpoint, Rank, Refusal, Reply};
use crate::protocol::engine::context::{Change, Context};
use crate::protocol::engine::io::{Ticket, Time};
use crate::protocol::engine::wire::Envelope;

const TIMEOUT_NEAR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Slot {
    round: u64,
    /// The context id of the last round, for a neighbour that missed it.
    context: u64,
    entries: VecDeque<Entry>,
    state: State,
    arrived: BTreeMap<Endpoint, Arrival>,
    /// The data of `Up`s that are still to come, and their rounds.
    arriving: BTreeMap<Endpoint, (u64, Pieces)>,
    /// The data of the `Down` that is still to come.
    result: Pieces,
    /// Children that wait to get their `Up` back.
    leaving: BTreeSet<Endpoint>,
    /// Neighbours that have sent `WasItCompleted`, and about which round.
    asking: BTreeMap<Endpoint, u64>,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Gathering,
    Sent,
    Retracting,
}

/// The local ranks' arrival.
struct Entry {
    ticket: Ticket,
    data: Bytes,
    what: Collective,
    place: Place,
    since: Time,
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

struct Arrival {
    round: u64,
    view: u64,
    data: Vec<Bytes>,
}

/// What a `Down` says.
struct Outcome {
    next_round: u64,
    context: u64,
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
        data: Bytes,
    ) {
        self.entries.push_back(Entry { ticket, data, what, place, since: cx.now, quitting: None });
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
            && self.arrived.is_empty()
            && self.asking.is_empty()
            && self.arriving.is_empty()
            && self.result.is_empty()
    }

    pub fn is_as_new(&self) -> bool {
        self.is_idle() && self.round == 0
    }

    pub fn time_out(&mut self, ticket: Ticket) {
        if let Some(entry) = self.entries.iter_mut().find(|entry| entry.ticket == ticket) {
            entry.quitting = Some(Quit::Timeout);
        }
    }

    /// A caller whose own time-out is about to end the wait gets that instead.
    pub fn give_up(&mut self, cx: &Context, gone: Rank) {
        if let Some(entry) = self.entries.front_mut()
            && cx
                .requests
                .time_of(entry.ticket)
                .is_none_or(|deadline| deadline > cx.after(TIMEOUT_NEAR))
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
            Up { key, round, .. } | WasItCompleted { key, round } if round < self.round => {
                let (context, data) = (self.context, Bytes::new());
                cx.send(
                    from,
                    Down { key, round, next_round: round + 1, context, ahead: None, data },
                );
            }
            PieceOfUp { round, offset, data, .. } if round >= self.round => {
                let (of_round, pieces) = self.arriving.entry(from).or_default();
                *of_round = round;
                pieces.add(from, offset, data);
            }
            Up { round, view, ahead, data, .. } => {
                // Pieces are missing only if the slot has been given up since, as an `Up` would be.
                let (_, pieces) = self.arriving.remove(&from).unwrap_or_default();
                if let Some(data) = pieces.end_with(ahead, data) {
                    self.arrived.insert(from, Arrival { round, view, data });
                }
            }
            WasItCompleted { round, .. } => {
                self.asking.insert(from, round);
            }
            PieceOfDown { round, offset, data, .. } if round == self.round => {
                if let Some(entry) = self.entries.front()
                    && self.result.add(from, offset, data)
                {
                    cx.pass_on(entry.place.children.clone(), envelope);
                }
            }
            Down { key, round, next_round, context, ahead, data } if round == self.round => {
                // A node that has missed pieces has no data, like one that has missed the round.
                let all = std::mem::take(&mut self.result).end_with(ahead, data.clone());
                let outcome = Outcome { next_round, context, ahead, rest: data };
                self.complete(cx, key, Some(from), outcome, all.unwrap_or_default());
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
            | PieceOfDown { .. }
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
                cx.send_to_all(neighbours, WasItCompleted { key, round: self.round });
                for entry in &mut self.entries {
                    entry.place = place.clone();
                }
                self.state = State::Gathering;
            }
            // Another job has ended, or all of this node's members have died.
            Err(refusal) => {
                for entry in std::mem::take(self).entries {
                    cx.answer(entry.ticket, Err(refusal));
                }
            }
        }
    }

    /// Does all that can be done now. At the root, returns the data once everyone has arrived.
    pub fn advance(&mut self, cx: &mut Context, key: Key) -> Option<Bytes> {
        if self.state == State::Gathering {
            self.let_go(cx, key);
        }
        let entry = self.entries.front()?;
        let message = match self.state {
            State::Gathering => {
                let data = self.data_of_branch(entry)?;
                let Some(parent) = entry.place.parent else { return Some(data) };
                let round = self.round;
                let (pieces, ahead, data) = pieces::cut(cx.me, data, false);
                for (offset, data) in pieces {
                    cx.send(parent, PieceOfUp { key, round, offset, data });
                }
                self.state = State::Sent;
                Up { key, round, view: entry.place.view, ahead, data }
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
    fn let_go(&mut self, cx: &mut Context, key: Key) {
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

    /// Once the local ranks and all children have arrived.
    fn data_of_branch(&self, entry: &Entry) -> Option<Bytes> {
        if entry.quitting.is_some() || self.arrived.len() < entry.place.children.len() {
            return None;
        }
        let mut parts = vec![&entry.data[..]];
        for child in &entry.place.children {
            let arrival = self.arrived.get(child)?;
            let current = (arrival.round, arrival.view) == (self.round, entry.place.view);
            parts.extend(current.then_some(&arrival.data)?.iter().map(|piece| &piece[..]));
        }
        Some(if parts.len() == 1 { entry.data.clone() } else { parts.concat().into() })
    }

    pub fn complete_as_root(&mut self, cx: &mut Context, key: Key, context: u64, all: Bytes) {
        let Some(Entry { place, .. }) = self.entries.front() else { return };
        let round = self.round;
        let (pieces, ahead, rest) = pieces::cut(cx.me, all.clone(), place.is_parent_of_all);
        if !place.children.is_empty() {
            for (offset, data) in pieces {
                cx.send_to_all(place.children.clone(), PieceOfDown { key, round, offset, data });
            }
        }
        let next_round = round.saturating_add(place.changeable.into());
        self.complete(cx, key, None, Outcome { next_round, context, ahead, rest }, vec![all]);
    }

    fn complete(
        &mut self,
        cx: &mut Context,
        key: Key,
        from: Option<Endpoint>,
        Outcome { next_round, context, ahead, rest }: Outcome,
        pieces: Vec<Bytes>,
    ) {
        let round = std::mem::replace(&mut self.round, next_round);
        let arrived = self.arrived.extract_if(.., |_, arrival| arrival.round <= round);
        let mut waiting: BTreeSet<Endpoint> = arrived.map(|(child, _)| child).collect();
        waiting
            .extend(self.asking.extract_if(.., |_, asked| *asked <= round).map(|(node, _)| node));
        self.leaving.retain(|child| self.arrived.contains_key(child));
        self.arriving.retain(|_, (of_round, _)| *of_round > round);
        waiting.retain(|&node| Some(node) != from);
        let down = Down { key, round, next_round, context, ahead, data: rest };
        cx.send_to_all(waiting.into_iter().collect(), down);

        (self.context, self.state, self.result) = (context, State::Gathering, Pieces::default());
        if let Some(entry) = self.entries.pop_front() {
            cx.answer(entry.ticket, Ok(Reply::GatheredInPieces { pieces, context }));
        }
    }
}

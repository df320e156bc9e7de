//! One gather and broadcast over any set of nodes, of one job or several, many at once.
//!
//! A node sends `Up` when its own ranks and all its children have arrived, and the root sends
//! `Down`. A node leaves early only once its parent has given its `Up` back, so a time-out and a
//! completion can never both count. When deaths change the set of nodes, the survivors start the
//! gather again, and ask their new neighbours whether it had already completed.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;

use super::context::Context;
use super::message::{Key, Message, Report, Step};
use super::place::Place;
use super::timers::Timer;
use super::{Ticket, Time, wire};
use crate::job::{Address, Collective, Rank, Refusal, Reply};

const TIMEOUT_NEAR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Collectives {
    slots: HashMap<Key, Slot>,
    /// How many collectives have completed with this node as their root.
    completed: u64,
}

/// This node's part in the collectives that share a key, which run one after another.
#[derive(Default)]
struct Slot {
    round: u64,
    /// The outcome of the last round, for a neighbour that missed it.
    context: u64,
    entries: VecDeque<Entry>,
    state: State,
    arrived: BTreeMap<Address, Arrival>,
    /// Children that wait to get their `Up` back.
    leaving: BTreeSet<Address>,
    /// Neighbours that asked for the end of a round.
    asking: BTreeMap<Address, u64>,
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
    deadline: Option<Time>,
    quitting: Option<Quit>,
}

/// Why this node is withdrawing.
#[derive(Clone, Copy, PartialEq)]
enum Quit {
    Timeout,
    /// The ranks get no answer, as Open MPI would carry on after an error. The job ends instead.
    Gone(Rank),
    /// The leader has been told of that.
    Stranded,
}

struct Arrival {
    round: u64,
    view: u64,
    data: Bytes,
}

impl Collectives {
    pub fn enter(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        what: Collective,
        data: Bytes,
        timeout: Option<Duration>,
    ) -> Result<(), Refusal> {
        let (key, place) = (wire::digest(&what), Place::in_collective(cx, &what)?);
        if let Some(timeout) = timeout {
            cx.after(timeout, Timer::Collective(key, ticket));
        }
        let deadline = timeout.map(|timeout| cx.now.saturating_add(timeout));
        let entry = Entry { ticket, data, what, place, since: cx.now, deadline, quitting: None };
        self.update(cx, key, |slot, _| slot.entries.push_back(entry));
        Ok(())
    }

    pub fn time_out(&mut self, cx: &mut Context, key: Key, ticket: Ticket) {
        self.update(cx, key, |slot, _| {
            let entry = slot.entries.iter_mut().find(|entry| entry.ticket == ticket);
            entry.into_iter().for_each(|entry| entry.quitting = Some(Quit::Timeout));
        });
    }

    /// Withdraws because a member is `gone`, unless the caller's own time-out is about to end the
    /// wait. Returns whether this node had entered the collective at all.
    pub fn give_up(&mut self, cx: &mut Context, key: Key, gone: Rank) -> bool {
        let mut entered = false;
        self.update(cx, key, |slot, cx| {
            let Some(entry) = slot.entries.front_mut() else { return };
            entered = true;
            if entry.deadline.is_none_or(|deadline| deadline > cx.now + TIMEOUT_NEAR) {
                entry.quitting.get_or_insert(Quit::Gone(gone));
            }
        });
        entered
    }

    /// Rebuilds the trees without those who are now gone.
    pub fn reshape(&mut self, cx: &mut Context) {
        let entered = self.slots.iter().filter(|(_, slot)| !slot.entries.is_empty());
        for key in entered.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.update(cx, key, |slot, cx| slot.reshape(cx, key));
        }
    }

    /// The collectives that this node is in, and since when.
    pub fn entered(&self) -> impl Iterator<Item = (&Collective, Time)> {
        self.slots
            .values()
            .filter_map(|slot| slot.entries.front())
            .map(|entry| (&entry.what, entry.since))
    }

    pub fn handle(&mut self, cx: &mut Context, from: Address, key: Key, step: Step) {
        self.update(cx, key, |slot, cx| slot.handle(cx, from, key, step));
    }

    pub fn awaits(&self, key: Key, ticket: Ticket) -> bool {
        self.slots
            .get(&key)
            .is_some_and(|slot| slot.entries.iter().any(|entry| entry.ticket == ticket))
    }

    pub fn is_idle(&self) -> bool {
        self.slots.values().all(Slot::is_idle)
    }

    fn update(&mut self, cx: &mut Context, key: Key, change: impl FnOnce(&mut Slot, &mut Context)) {
        let slot = self.slots.entry(key).or_default();
        change(slot, cx);
        while let Some((data, changeable)) = slot.advance(cx, key) {
            // Each root counts from its own place among 2^63 numbers, so no two meet in practice.
            self.completed += 1;
            let context = (wire::digest(&cx.me) as u64 >> 1) + self.completed;
            let next_round = slot.round.saturating_add(changeable.into());
            slot.complete(cx, key, None, next_round, context, data);
        }
        if slot.is_idle() && slot.round == 0 {
            self.slots.remove(&key);
        }
    }
}

impl Slot {
    fn is_idle(&self) -> bool {
        self.entries.is_empty() && self.arrived.is_empty() && self.asking.is_empty()
    }

    fn handle(&mut self, cx: &mut Context, from: Address, key: Key, step: Step) {
        match step {
            Step::Up { round, .. } | Step::Ask { round } if round < self.round => {
                let (context, data) = (self.context, Bytes::new());
                let down = Step::Down { round, next_round: round + 1, context, data };
                cx.send(from, Message::Collective(key, down));
            }
            Step::Up { round, view, data } => {
                self.arrived.insert(from, Arrival { round, view, data });
            }
            Step::Ask { round } => {
                self.asking.insert(from, round);
            }
            Step::Down { round, next_round, context, data } if round == self.round => {
                self.complete(cx, key, Some(from), next_round, context, data);
            }
            Step::Retract if self.arrived.contains_key(&from) => {
                self.leaving.insert(from);
            }
            Step::Retracted { view } if self.state == State::Retracting => {
                if self.entries.front().is_some_and(|entry| entry.place.view == view) {
                    self.state = State::Gathering;
                }
            }
            // Overtaken by a completion.
            Step::Down { .. } | Step::Retract | Step::Retracted { .. } => {}
        }
    }

    fn reshape(&mut self, cx: &mut Context, key: Key) {
        let Some(entry) = self.entries.front() else { return };
        match Place::in_collective(cx, &entry.what) {
            Ok(place) if place.view == entry.place.view => {}
            Ok(place) => {
                let neighbours = place.parent.iter().chain(&place.children).copied().collect();
                cx.send_to_all(
                    neighbours,
                    Message::Collective(key, Step::Ask { round: self.round }),
                );
                self.entries.iter_mut().for_each(|entry| entry.place = place.clone());
                self.state = State::Gathering;
            }
            // Another job has ended, or all of this node's members have died.
            Err(refusal) => {
                let ended = std::mem::take(self).entries;
                ended.iter().for_each(|entry| cx.answer(entry.ticket, Err(refusal)));
            }
        }
    }

    /// Does all that can be done now. At the root, returns the data once everyone has arrived.
    fn advance(&mut self, cx: &mut Context, key: Key) -> Option<(Bytes, bool)> {
        if self.state == State::Gathering {
            self.let_go(cx, key);
        }
        let entry = self.entries.front()?;
        let step = match self.state {
            State::Gathering => {
                let data = self.gather(entry)?;
                if entry.place.parent.is_none() {
                    return Some((data, entry.place.changeable));
                }
                self.state = State::Sent;
                Step::Up { round: self.round, view: entry.place.view, data }
            }
            State::Sent if entry.quitting.is_some() || !self.leaving.is_empty() => {
                self.state = State::Retracting;
                Step::Retract
            }
            State::Sent | State::Retracting => return None,
        };
        cx.send(entry.place.parent?, Message::Collective(key, step));
        None
    }

    /// Releases those that want to leave, which is safe while no `Up` of ours is out.
    fn let_go(&mut self, cx: &mut Context, key: Key) {
        for child in std::mem::take(&mut self.leaving) {
            if let Some(Arrival { view, .. }) = self.arrived.remove(&child) {
                cx.send(child, Message::Collective(key, Step::Retracted { view }));
            }
        }
        for entry in &mut self.entries {
            if let Some(Quit::Gone(rank)) = entry.quitting {
                cx.tell_leader(Report::Stuck(rank));
                entry.quitting = Some(Quit::Stranded);
            } else if entry.quitting == Some(Quit::Timeout) {
                cx.answer(entry.ticket, Err(Refusal::Timeout));
            }
        }
        self.entries.retain(|entry| entry.quitting != Some(Quit::Timeout));
    }

    fn gather(&self, entry: &Entry) -> Option<Bytes> {
        if entry.quitting.is_some() || self.arrived.len() < entry.place.children.len() {
            return None;
        }
        let mut parts = vec![&entry.data[..]];
        for child in &entry.place.children {
            let arrival = self.arrived.get(child)?;
            let current = (arrival.round, arrival.view) == (self.round, entry.place.view);
            parts.push(current.then_some(&arrival.data)?);
        }
        Some(if parts.len() == 1 { entry.data.clone() } else { parts.concat().into() })
    }

    fn complete(
        &mut self,
        cx: &mut Context,
        key: Key,
        from: Option<Address>,
        next_round: u64,
        context: u64,
        data: Bytes,
    ) {
        let round = std::mem::replace(&mut self.round, next_round);
        let arrived = self.arrived.extract_if(.., |_, arrival| arrival.round <= round);
        let mut waiting: BTreeSet<Address> = arrived.map(|(child, _)| child).collect();
        waiting
            .extend(self.asking.extract_if(.., |_, asked| *asked <= round).map(|(node, _)| node));
        self.leaving.retain(|child| self.arrived.contains_key(child));
        waiting.retain(|&node| Some(node) != from);
        let down = Step::Down { round, next_round, context, data: data.clone() };
        cx.send_to_all(waiting.into_iter().collect(), Message::Collective(key, down));

        (self.context, self.state) = (context, State::Gathering);
        if let Some(entry) = self.entries.pop_front() {
            cx.answer(entry.ticket, Ok(Reply::Gathered { data, context }));
        }
    }
}

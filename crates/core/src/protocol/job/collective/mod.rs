//! `PMIx_Fence` (`MPI_Init`, `MPI_Finalize`, `MPI_Comm_disconnect`), `PMIx_Connect` (`MPI_Comm_spawn`,
//! `MPI_Comm_connect`, `MPI_Comm_accept`), `PMIx_Disconnect` and `PMIx_Group_construct`
//! (`MPI_Comm_create_from_group`).
//!
//! All are one exchange over the members' nodes, of one job or several, and many run at once:
//!
//! 1. A node sends `Up` to its parent when its own ranks and all its children have arrived.
//! 2. The root sends `Down` with everyone's data, and each node passes it on and answers its ranks.
//!
//! A fence leaves out the data that its nodes already have. The remaining data is `Packed`. If it is
//! large, most of it is sent ahead of `Up` or `Down`, in `PieceOfUp` or `PieceOfDown`.
//!
//! A node that times out sends `Retract`, and leaves only on `Retracted`, so a time-out and a
//! completion can never both count. When deaths change the set of nodes, the survivors send `Up`
//! again, and `WasItCompleted` to their new neighbours. So where members may die, a node remembers a
//! round until `Completed` has gone up the tree and `Forget` has come down.

mod deliveries;
mod last_round;
mod messages;
mod pieces;
mod place;
mod slot;

use std::collections::BTreeMap;

use anyhow::Result;
use bytes::Bytes;

use crate::exchange::{Collective, Kind};
use crate::input::{Ticket, Time};
use crate::job::Rank;
use crate::protocol::engine::Context;
use crate::protocol::engine::wire::{self, Envelope};
use crate::requests::Refusal;
use deliveries::{Deliveries, Offer};
pub use messages::{CollectiveMessage, Key};
#[cfg(test)]
pub use pieces::Ahead;
use place::Place;
use slot::Slot;

#[derive(Default)]
pub struct Collectives {
    slots: BTreeMap<Key, Slot>,
    /// How many collectives have completed with this node as their root.
    completed: u64,
    /// The highest stamp that this node has given or seen.
    clock: u64,
    pub deliveries: Deliveries,
}

pub fn key_of(what: &Collective) -> Key {
    wire::digest(what)
}

impl Collectives {
    pub fn enter(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        what: Collective,
        data: Bytes,
    ) -> Result<(), Refusal> {
        what.members.jobs().try_for_each(|job| cx.check_series(job))?;
        let place = Place::in_collective(cx, &what)?;
        let key = key_of(&what);
        // Where members may die, a node may miss a round's data, so nothing can be left out as delivered.
        let offer = if what.kind == Kind::Fence && !place.members_may_die {
            self.deliveries.offer(key, ticket, &place.brokers, data, cx.series)
        } else {
            Offer { data, all_store: false }
        };
        self.update(cx, key, |slot, cx| slot.enter(cx, ticket, what, place, offer));
        Ok(())
    }

    pub fn on_message(&mut self, cx: &mut Context, envelope: &Envelope) -> Result<()> {
        let message: CollectiveMessage = envelope.read()?;
        self.update(cx, message.key(), |slot, cx| slot.on_message(cx, envelope, message));
        Ok(())
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        if let Some((&key, _)) = self.slots.iter().find(|(_, slot)| slot.holds(ticket)) {
            self.update(cx, key, |slot, _| slot.time_out(ticket));
        }
    }

    /// Withdraws because a member is `gone`. Returns whether this node was in the collective.
    pub fn give_up(&mut self, cx: &mut Context, key: Key, gone: Rank) -> bool {
        let entered = self.slots.get(&key).is_some_and(|slot| slot.current().is_some());
        if entered {
            self.update(cx, key, |slot, cx| slot.give_up(cx, gone));
        }
        entered
    }

    /// Rebuilds the trees without the ranks and jobs that are now gone.
    pub fn reshape(&mut self, cx: &mut Context) {
        let entered = self.slots.iter().filter(|(_, slot)| slot.current().is_some());
        for key in entered.map(|(&key, _)| key).collect::<Vec<_>>() {
            self.update(cx, key, |slot, cx| slot.reshape(cx, key));
        }
    }

    /// The collectives that this node is in, and since when.
    pub fn entered(&self) -> impl Iterator<Item = (&Collective, Time)> {
        self.slots.values().filter_map(Slot::current)
    }

    pub fn is_idle(&self) -> bool {
        self.slots.values().all(Slot::is_idle)
    }

    fn update(&mut self, cx: &mut Context, key: Key, change: impl FnOnce(&mut Slot, &mut Context)) {
        let slot = self.slots.entry(key).or_default();
        change(slot, cx);
        while let Some((stamp, all)) = slot.advance(cx, key, &mut self.clock) {
            // Each root counts up from its own hash among 2^63 numbers, so context ids do not collide in
            // practice.
            self.completed += 1;
            let context = (wire::digest(&cx.me) as u64 >> 1) + self.completed;
            slot.complete_as_root(cx, key, stamp, context, all);
        }
        for (ticket, all_store) in slot.answered.drain(..) {
            self.deliveries.on_completed(key, ticket, all_store);
        }
        if slot.is_idle() {
            self.slots.remove(&key);
        }
        self.deliveries.retain(|ticket| self.slots.values().any(|slot| slot.holds(ticket)));
    }
}

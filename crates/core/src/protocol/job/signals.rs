//! `PMIx_Job_control`, of which we serve signals.
//!
//! For each job that has targets, the node that is asked sends `Signal` along the tree of the nodes
//! that hold them, and each branch answers `Signalled`. Other nodes have no say in the outcome.

use std::collections::BTreeMap;
use std::time::Duration;

use super::health::LocalRanks;
use crate::exchange::Members;
use crate::input::{Ticket, Time};
use crate::job::{Endpoint, JobKey};
use crate::notation::IdSet;
use crate::protocol::engine::wire::{Message, messages};
use crate::protocol::engine::{Ask, Context, Gather, Gatherable, Gathered, Partial, Patience};
use crate::requests::{Refusal, Reply};

const PATIENCE: Patience = Patience::within(Duration::from_secs(2));

messages! {
    SignalMessage of Signals {
        1 => Signal { ask: Ask, ranks: IdSet, signal: i32 },
        2 => Signalled { partial: Partial<()> },
    }
}

/// The answer is empty, as the gather itself tells which nodes have sent the signal.
impl Gatherable for () {
    type Question = (IdSet, i32);

    fn merge(&mut self, _: Self) {}

    fn ask(ask: Ask, (ranks, signal): (IdSet, i32)) -> impl Message {
        SignalMessage::Signal { ask, ranks, signal }
    }

    fn partial(partial: Partial<Self>) -> impl Message {
        SignalMessage::Signalled { partial }
    }
}

#[derive(Default)]
pub struct Signals {
    gather: Gather<()>,
    pending: BTreeMap<Ticket, PendingSignal>,
}

struct PendingSignal {
    signal: i32,
    /// The jobs that are still to be asked, each with its brokers and its ranks.
    targets: Vec<(JobKey, IdSet, IdSet)>,
    outcome: Result<Reply, Refusal>,
}

impl Signals {
    /// Sends a signal to `members`, or to this whole job if there are none. Dead ranks are skipped, but
    /// each job named must have a living target.
    pub fn begin(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        mut members: Members,
        signal: i32,
    ) -> Result<(), Refusal> {
        if members.jobs().next().is_none() {
            members.add(cx.job.name, None);
        }
        let mut targets = Vec::new();
        for job in members.jobs() {
            if job.home != cx.job.name.home {
                return Err(Refusal::NotSupported);
            }
            let map = cx.map_of(job).map_err(|_| Refusal::NotFound)?;
            let ranks = members.ranks_of(job, map.size());
            let brokers = cx.brokers_with_survivors(map, &ranks);
            if brokers.is_empty() || ranks.last() >= Some(map.size()) {
                return Err(Refusal::NotFound);
            }
            targets.push((map.key(), brokers, ranks));
        }
        // The gathers have their own time limits, so the request needs no deadline.
        cx.requests.cancel(ticket);
        self.ask_next_job(cx, ticket, PendingSignal { signal, targets, outcome: Ok(Reply::Done) });
        Ok(())
    }

    fn ask_next_job(&mut self, cx: &mut Context, ticket: Ticket, mut pending: PendingSignal) {
        let Some((job, brokers, ranks)) = pending.targets.pop() else {
            return cx.answer(ticket, pending.outcome);
        };
        self.gather.begin(cx, ticket, job, brokers, (ranks, pending.signal), PATIENCE);
        self.pending.insert(ticket, pending);
    }

    pub fn on_message(
        &mut self,
        cx: &mut Context,
        local: &LocalRanks,
        from: Endpoint,
        message: SignalMessage,
    ) {
        match message {
            SignalMessage::Signal { ask, ranks, signal } => {
                local.signal(cx, |rank| ranks.contains(rank), signal);
                self.gather.on_ask(cx, from, ask, (ranks, signal), ());
            }
            SignalMessage::Signalled { partial } => self.gather.on_partial(cx, from, partial),
        }
        self.on_timers(cx);
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        self.gather.on_timers(cx);
        while let Some(Gathered { number: ticket, silent, .. }) = self.gather.next_result() {
            let Some(mut pending) = self.pending.remove(&ticket) else { continue };
            if !silent.is_empty() {
                pending.outcome = Err(Refusal::Timeout);
            }
            self.ask_next_job(cx, ticket, pending);
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.gather.deadline()
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.gather.is_idle()
    }
}

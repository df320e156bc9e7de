//! A node of a job that gets no PMIx. It takes part in the watch for hangs and in the user's commands, with
//! the messages that any node has for those, and does nothing else.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;

use super::allocation::inspect::{InspectMessage, Inspection, Recipient};
use super::engine::wire::{Envelope, Feature};
use super::engine::{Context, Effect, Notice};
use crate::input::{Ticket, Time};
use crate::inspection::{Command, Findings, LocalRank, RankGroup, RankState};
use crate::job::{Ending, JobSpec, Overlay, Proc, Rank, UserCommands};
use crate::notation::IdSet;
use crate::requests::Client;

/// The host calls [`Self::advance`] with the time, then tells what has happened, and then carries out what
/// [`Self::poll_effect`] gives. It does so at [`Self::deadline`] too.
pub struct Bystander {
    cx: Context,
    inspection: Inspection,
    /// Each local rank's process id, or how it has ended.
    ranks: BTreeMap<Rank, Result<i32, Ending>>,
    effects: VecDeque<Effect>,
}

impl Bystander {
    pub fn new(job: Arc<JobSpec>, overlay: Overlay) -> Self {
        let mut cx = Context::new(job.clone(), overlay, job.map.leading_endpoint());
        let mut inspection = Inspection::new(&cx, UserCommands::default());
        inspection.watch.start(&mut cx);
        Self { cx, inspection, ranks: BTreeMap::new(), effects: VecDeque::new() }
    }

    pub fn job(&self) -> &JobSpec {
        &self.cx.spec
    }

    pub fn advance(&mut self, now: Time) {
        self.cx.now = now;
        self.inspection.on_timers(&mut self.cx);
    }

    pub fn deadline(&self) -> Option<Time> {
        self.inspection.deadline()
    }

    pub fn on_forked(&mut self, rank: Rank, pid: i32) {
        self.ranks.insert(rank, Ok(pid));
    }

    pub fn on_exited(&mut self, rank: Rank, ending: Ending) {
        self.ranks.insert(rank, Err(ending));
        if self.has_left() {
            self.cx.tell_leader(InspectMessage::Left {});
        }
    }

    /// Whether the host is about to exit. The leader's stays for the output of the others.
    pub fn has_left(&self) -> bool {
        let has_ended = |rank| matches!(self.ranks.get(&rank), Some(Err(_)));
        !self.cx.is_leader() && self.cx.spec.local_ranks().iter().all(has_ended)
    }

    /// The host will end the job this long from now, if ever.
    pub fn on_time_left(&mut self, left: Option<Duration>) {
        self.inspection.time_limits.on_time_left(&self.cx, left);
    }

    /// A user's command, for all nodes but those with the `silent` broker ranks.
    pub fn on_command(&mut self, ticket: Ticket, command: Command, silent: IdSet) {
        let recipient = Recipient::Client(ticket, Client::User);
        self.inspection.begin(&mut self.cx, command, recipient, silent);
    }

    /// The result of the `Effect::Examine` with this number.
    pub fn on_examined(&mut self, number: u64, findings: Findings) {
        self.inspection.on_examined(&mut self.cx, number, findings);
    }

    /// Other messages come from nodes that do have PMIx. Their probes show them that this one has none.
    pub fn on_message(&mut self, bytes: &Bytes) -> Result<()> {
        let envelope = Envelope::open(bytes)?;
        if envelope.feature == Feature::Inspect {
            self.inspection.on_message(&mut self.cx, envelope.header.from, envelope.read()?);
        }
        Ok(())
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        loop {
            // Inspection has no other notice for a job without PMIx.
            while let Some(notice) = self.cx.notices.pop_front() {
                if let Notice::Execute(number, command) = notice {
                    self.execute(number, command);
                }
            }
            self.effects.extend(self.cx.take_effects());
            let mut effect = self.effects.pop_front()?;
            if let Effect::Send { to, message } = &mut effect {
                let here = self.cx.me.address();
                if to.extract_if(.., |node| *node == here).count() > 0 {
                    // This node's own message cannot be malformed.
                    let _ = self.on_message(message);
                }
                if to.is_empty() {
                    continue;
                }
            }
            return Some(effect);
        }
    }

    fn execute(&mut self, number: u64, command: Command) {
        if !command.reads_ranks() && !matches!(command, Command::Ps { .. }) {
            return self.on_examined(number, Findings::default());
        }
        let (cx, local) = (&self.cx, self.cx.spec.local_ranks());
        let ranks = local.iter().map(|rank| LocalRank {
            proc: Proc { job: cx.job.name, rank },
            size: cx.job.size(),
            pid: self.ranks.get(&rank).and_then(|process| process.ok()),
            state: match self.ranks.get(&rank) {
                Some(Err(ending)) => RankState::Ended(ending.to_string()),
                Some(Ok(_)) | None => RankState::NotConnected,
            },
            group: RankGroup::of(rank, cx.me.node),
        });
        let (ranks, findings) = (ranks.collect(), Box::default());
        self.cx.emit(Effect::Examine { number, command, ranks, findings });
    }
}

//! `PMIx_Job_control`, a tool's query of a server's URI, and the commands `ps`, `stacks` and `release`.
//!
//! The node that is asked sends `AskCommand` along the job's tree. Each node has its host carry the
//! command out, and each branch answers with its merged `Findings`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::engine::context::Context;
use super::engine::gather::{Ask, Gather, Gatherable, Gathered, Number, Partial, Patience, Round};
use super::engine::io::{Effect, Ticket, Time};
use super::engine::wire::{Message, messages};
use crate::job::command::{Command, Finding, Findings};
use crate::job::{Answer, Endpoint, IdSet, Members, Refusal, Reply};

/// A silent node costs one round, and one that is behind it a second.
const PROMPT: Patience =
    Patience { transit: Duration::from_millis(1500), work: Duration::from_millis(500) };

/// How long a node may take to sample its ranks. A roll call comes first, so that nobody waits this
/// long for a silent node.
pub const SAMPLING_LIMIT: Duration = Duration::from_secs(25);
const SAMPLING: Patience = Patience { transit: Duration::from_secs(5), work: SAMPLING_LIMIT };

messages! {
    CommandMessage of Commands {
        1 => AskCommand { ask: Ask, command: Command },
        2 => Findings { partial: Partial<Findings> },
    }
}

impl Gatherable for Findings {
    type Question = Command;

    fn merge(&mut self, other: Self) {
        Findings::merge(self, other);
    }

    fn ask(ask: Ask, command: Command) -> impl Message {
        CommandMessage::AskCommand { ask, command }
    }

    fn partial(partial: Partial<Self>) -> impl Message {
        CommandMessage::Findings { partial }
    }
}

#[derive(Default)]
pub struct Commands {
    gather: Gather<Findings>,
    asked: BTreeMap<Number, Asked>,
    /// The rounds that wait for this node's host.
    executing: BTreeMap<Number, Round>,
    last_number: Number,
}

struct Asked {
    ticket: Ticket,
    command: Command,
    silent: IdSet,
    is_roll_call: bool,
}

impl Commands {
    pub fn begin(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        mut command: Command,
        silent: IdSet,
    ) -> Result<(), Refusal> {
        let mut brokers = cx.job.nodes.clone();
        match &mut command {
            Command::Signal { targets, .. } => check_targets(cx, targets)?,
            Command::ServerUri { host: None } => brokers = IdSet::one(cx.me.node),
            Command::ServerUri { host: Some(host) } => {
                let node = cx.job.node_named(|known| known == host);
                let broker = node.and_then(|node| cx.job.broker_of(node));
                brokers = IdSet::one(broker.ok_or(Refusal::NotFound)?.0);
            }
            _ => {}
        }
        let (is_roll_call, silent) =
            (matches!(command, Command::Stacks(_)), silent.intersection(&brokers));
        self.ask(cx, &brokers, Asked { ticket, command, silent, is_roll_call });
        self.take_gathered(cx);
        Ok(())
    }

    fn ask(&mut self, cx: &mut Context, brokers: &IdSet, asked: Asked) {
        let (command, patience) = match &asked.command {
            _ if asked.is_roll_call => (Command::RollCall, PROMPT),
            command @ Command::Stacks(_) => (command.clone(), SAMPLING),
            command => (command.clone(), PROMPT),
        };
        self.last_number += 1;
        let (job, brokers) = (cx.job.key(), brokers.without(&asked.silent));
        self.gather.begin_asking(cx, self.last_number, job, brokers, command, patience);
        self.asked.insert(self.last_number, asked);
    }

    pub fn on_message(&mut self, cx: &mut Context, from: Endpoint, message: CommandMessage) {
        match message {
            CommandMessage::AskCommand { ask, command } => {
                let round = ask.round;
                self.gather.pass_on(cx, from, ask, command.clone());
                if command == Command::RollCall {
                    self.gather.on_own_answer(cx, round, Findings::default());
                } else {
                    self.last_number += 1;
                    self.executing.insert(self.last_number, round);
                    cx.emit(Effect::Execute(self.last_number, command));
                }
            }
            CommandMessage::Findings { partial } => self.gather.on_partial(cx, from, partial),
        }
        self.take_gathered(cx);
    }

    pub fn on_executed(&mut self, cx: &mut Context, number: Number, findings: Findings) {
        if let Some(round) = self.executing.remove(&number) {
            self.gather.on_own_answer(cx, round, findings);
        }
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        self.gather.on_timers(cx);
        self.take_gathered(cx);
    }

    fn take_gathered(&mut self, cx: &mut Context) {
        while let Some(Gathered { number, answer, silent }) = self.gather.next_result() {
            let Some(mut asked) = self.asked.remove(&number) else { continue };
            asked.silent.insert_all(&silent);
            if std::mem::take(&mut asked.is_roll_call) {
                self.ask(cx, &cx.job.nodes.clone(), asked);
            } else {
                cx.answer(asked.ticket, asked.answer(answer));
            }
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.gather.deadline()
    }

    pub fn is_idle(&self) -> bool {
        self.asked.is_empty() && self.executing.is_empty() && self.gather.is_idle()
    }
}

/// Signals reach the ranks that this job's shells have started.
fn check_targets(cx: &Context, targets: &mut Members) -> Result<(), Refusal> {
    if targets.jobs().next().is_none() {
        targets.add(cx.job.name, None);
    }
    if targets.jobs().any(|job| job.home != cx.job.name.home) {
        return Err(Refusal::NotSupported);
    }
    let unknown = targets.ranks_of(cx.job.name, cx.job.size()).without(&cx.job.all_ranks());
    if unknown.is_empty() { Ok(()) } else { Err(Refusal::NotFound) }
}

impl Asked {
    /// A user gets what there is. A PMIx call has only its status to say that something is missing.
    fn answer(self, findings: Findings) -> Answer {
        let lacks_target = |targets: &Members| {
            targets.jobs().any(|job| {
                let reached = findings.groups.get(&(job, Finding::Reached));
                reached
                    .is_none_or(|group| !targets.ranks_of(job, 0).without(&group.ranks).is_empty())
            })
        };
        match &self.command {
            Command::Signal { .. } | Command::ServerUri { .. } if !self.silent.is_empty() => {
                Err(Refusal::Timeout)
            }
            Command::Signal { targets, .. } if lacks_target(targets) => Err(Refusal::NotFound),
            _ => Ok(Reply::Findings(Box::new(findings), self.silent)),
        }
    }
}

//! Inspects the ranks: the commands `ps`, `stacks`, `why` and `release`, a tool's query of a server's URI,
//! and what a job prints by itself at a stall, a hang or its time limit.
//!
//! The node that is asked sends `AskCommand` along the allocation's tree. Each node carries the command
//! out on the ranks of all its jobs, and each branch answers with its merged `Findings`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::time_limit::TimeLimits;
use super::watch::Watch;
use crate::input::{Ticket, Time};
use crate::inspection::evidence::{Activity, Doing};
use crate::inspection::report::{self, JobReport, Report, VerdictName};
use crate::inspection::{
    Command, Finding, Findings, RankGroup, RankState, SAMPLING_LIMIT, StackOptions,
};
use crate::job::{BrokerRank, Endpoint, Level, Proc, UserCommands};
use crate::notation::IdSet;
use crate::protocol::engine::deadlines::earliest;
use crate::protocol::engine::wire::{Message, messages};
use crate::protocol::engine::{
    Ask, Context, Gather, Gatherable, Gathered, Notice, Number, Partial, Patience, Round,
};
use crate::requests::{Client, Refusal, Reply};

/// The limits for a command that nodes answer quickly. A silent node costs one round of the gather, and a
/// silent node below that one costs a second round.
const QUICK_PATIENCE: Patience =
    Patience { transit: Duration::from_millis(1500), work: Duration::from_millis(500) };

/// The limits for a command that samples the ranks. A roll call finds the silent nodes first, so that
/// nobody waits this long for them.
const SAMPLING_PATIENCE: Patience =
    Patience { transit: Duration::from_secs(5), work: SAMPLING_LIMIT };

messages! {
    InspectMessage of Inspect {
        1 => AskCommand { ask: Ask, command: Command },
        2 => Findings { partial: Partial<Findings> },
        /// To the leader of a job without PMIx: the sender's ranks have ended, and its host exits.
        3 => Left {},
    }
}

impl Gatherable for Findings {
    type Question = Command;

    fn merge(&mut self, other: Self) {
        Findings::merge(self, other);
    }

    fn ask(ask: Ask, command: Command) -> impl Message {
        InspectMessage::AskCommand { ask, command }
    }

    fn partial(partial: Partial<Self>) -> impl Message {
        InspectMessage::Findings { partial }
    }
}

pub struct Inspection {
    gather: Gather<Findings>,
    pending: BTreeMap<Number, PendingCommand>,
    /// The rounds that wait for this node's own findings.
    examining: BTreeMap<Number, Round>,
    last_number: Number,
    user_commands: UserCommands,
    /// This and the rest are in use only at the leader. The broker ranks of the nodes whose hosts have
    /// exited with their ranks, as they do in a job that does not use PMIx.
    left: IdSet,
    pub time_limits: TimeLimits,
    pub watch: Watch,
}

struct PendingCommand {
    command: Command,
    recipient: Recipient,
    silent: IdSet,
    /// Whether the gather under way is the roll call that precedes the command.
    is_roll_call: bool,
    /// Whether an earlier gather for this command has found a deadlock.
    is_confirmation: bool,
}

impl PendingCommand {
    fn new(command: Command, recipient: Recipient, silent: IdSet) -> Self {
        Self {
            is_roll_call: command.reads_ranks() && !matches!(recipient, Recipient::Watch),
            is_confirmation: false,
            command,
            recipient,
            silent,
        }
    }
}

/// Who gets the outcome of a command.
#[derive(Clone, Copy)]
pub enum Recipient {
    Client(Ticket, Client),
    /// The job's output, after a stall warning.
    Output,
    TimeLimit,
    Watch,
    /// The line that tells how to debug this rank, which is held.
    HoldNotice(Proc),
    /// The outcome is dropped, except for a warning about any silent node.
    Nobody,
}

impl Inspection {
    pub fn new(cx: &Context, user_commands: UserCommands) -> Self {
        Self {
            gather: Gather::default(),
            pending: BTreeMap::new(),
            examining: BTreeMap::new(),
            last_number: 0,
            user_commands,
            left: IdSet::default(),
            time_limits: TimeLimits::new(cx),
            watch: Watch::default(),
        }
    }

    pub fn on_node_left(&mut self, BrokerRank(broker): BrokerRank) {
        self.left.insert(broker);
    }

    /// Begins the notice that tells how to debug a held rank. The pid for it is looked up with `Ps`, as
    /// the MPI process may be a child of the process that we started.
    pub fn on_held(&mut self, cx: &mut Context, proc: Proc) {
        let others = cx.job.nodes.without(&IdSet::one(cx.me.node));
        let command = Command::Ps { ranks: Some(IdSet::one(proc.rank)) };
        self.begin(cx, command, Recipient::HoldNotice(proc), others);
    }

    pub fn on_stall(&mut self, cx: &mut Context) {
        if !cx.spec.options.stacks {
            let advice = match &self.user_commands {
                UserCommands { ps: Some(ps), stacks: Some(stacks), why: Some(why), .. } => {
                    format!("`{ps}`, `{stacks}` and `{why}` show where the ranks are")
                }
                _ => "with -o pmix.stacks, this warning shows where the ranks are".to_owned(),
            };
            cx.log(Level::Warning, advice);
        } else if !self.is_printing() {
            self.begin(
                cx,
                Command::Stacks(StackOptions::default()),
                Recipient::Output,
                IdSet::default(),
            );
        }
    }

    fn is_printing(&self) -> bool {
        self.pending.values().any(|pending| matches!(pending.recipient, Recipient::Output))
    }

    /// Runs a command on all nodes except those with the `silent` broker ranks.
    pub fn begin(&mut self, cx: &mut Context, command: Command, to: Recipient, silent: IdSet) {
        self.ask(cx, PendingCommand::new(command, to, silent));
        self.take_gathered(cx);
    }

    fn ask(&mut self, cx: &mut Context, pending: PendingCommand) {
        let (command, patience) = match &pending.command {
            _ if pending.is_roll_call => (Command::RollCall, QUICK_PATIENCE),
            command if command.reads_ranks() => (command.clone(), SAMPLING_PATIENCE),
            command => (command.clone(), QUICK_PATIENCE),
        };
        let brokers = match &command {
            Command::ServerUri { host: None } => IdSet::one(cx.me.node),
            Command::ServerUri { host: Some(host) } => {
                let node = cx.job.node_named(|known| known == host);
                node.and_then(|node| Some(cx.job.broker_of(node)?.0)).into_iter().collect()
            }
            Command::Progress { .. } if !self.watch.asks_all_nodes => IdSet::one(cx.me.node),
            _ => cx.job.nodes.without(&pending.silent).without(&self.left),
        };
        self.last_number += 1;
        self.gather.begin(cx, self.last_number, cx.job.key(), brokers, command, patience);
        self.pending.insert(self.last_number, pending);
    }

    pub fn on_message(&mut self, cx: &mut Context, from: Endpoint, message: InspectMessage) {
        match message {
            InspectMessage::AskCommand { ask, command } => {
                self.last_number += 1;
                self.examining.insert(self.last_number, ask.round);
                self.gather.pass_on(cx, from, ask, command.clone());
                cx.notify(Notice::Execute(self.last_number, command));
            }
            InspectMessage::Findings { partial } => self.gather.on_partial(cx, from, partial),
            InspectMessage::Left {} => self.on_node_left(from.broker()),
        }
        self.take_gathered(cx);
    }

    pub fn on_examined(&mut self, cx: &mut Context, number: Number, findings: Findings) {
        if let Some(round) = self.examining.remove(&number) {
            self.gather.on_own_answer(cx, round, findings);
        }
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        let at_limit = self
            .time_limits
            .take_due(cx.now)
            .into_iter()
            .map(|command| (command, Recipient::TimeLimit));
        for (command, recipient) in
            at_limit.chain(self.watch.take_due(cx.now).zip(Some(Recipient::Watch)))
        {
            self.ask(cx, PendingCommand::new(command, recipient, IdSet::default()));
        }
        self.gather.on_timers(cx);
        self.take_gathered(cx);
    }

    fn take_gathered(&mut self, cx: &mut Context) {
        while let Some(Gathered { number, answer, silent }) = self.gather.next_result() {
            let Some(mut pending) = self.pending.remove(&number) else { continue };
            pending.silent.insert_all(&silent);
            if std::mem::take(&mut pending.is_roll_call) {
                self.ask(cx, pending);
            } else {
                self.deliver_findings(cx, pending, answer);
            }
        }
        if let Some(failure) = self.time_limits.print_if_due(cx) {
            cx.notify(Notice::End(failure));
        }
    }

    fn deliver_findings(
        &mut self,
        cx: &mut Context,
        pending: PendingCommand,
        mut findings: Findings,
    ) {
        let PendingCommand { command, recipient, silent, is_confirmation, .. } = pending;
        let silent = silent.without(&self.left);
        if let Command::Progress { .. } = command {
            return self.watch.on_progress(cx, &findings, !silent.is_empty());
        }
        self.add_ranks_that_left(cx, &command, &mut findings);
        let uri = findings.server_uri.take();
        let mut report =
            Report::new(&cx.job, findings, &silent.intersection(&cx.job.nodes), &command);
        // Nodes sample at different moments, and a small message leaves no trace at its sender. So one that
        // was sent in between could make a deadlock of ranks that were never all blocked at once.
        if report.verdict == Some(VerdictName::Deadlock) && !is_confirmation {
            let again = PendingCommand {
                command,
                recipient,
                silent,
                is_roll_call: false,
                is_confirmation: true,
            };
            return self.ask(cx, again);
        }
        match recipient {
            Recipient::Client(ticket, Client::User) => cx.answer(ticket, Ok(Reply::Report(report))),
            // A user gets a partial report. A PMIx call can only fail, with a status that says why.
            Recipient::Client(ticket, _) => {
                let refusal = if silent.is_empty() { Refusal::NotFound } else { Refusal::Timeout };
                cx.answer(ticket, uri.map(Reply::ServerUri).ok_or(refusal));
            }
            Recipient::Output | Recipient::TimeLimit => {
                report.jobs[0].id = Some(cx.spec.label.clone());
                let JobReport { stacks, unsampled, .. } = &report.jobs[0];
                let text = match command {
                    Command::Stacks(StackOptions { only_communicating: true, .. })
                        if stacks.is_empty() && unsampled.is_empty() =>
                    {
                        return self.time_limits.on_answer(None);
                    }
                    Command::Stacks(_) => report::as_tree(&report),
                    _ => report::as_table(&report),
                };
                if let Recipient::TimeLimit = recipient {
                    return self.time_limits.on_answer(Some(text));
                }
                for line in ["the ranks during that wait:"].into_iter().chain(text.lines()) {
                    cx.log(Level::Warning, line.to_owned());
                }
            }
            Recipient::Watch => self.watch.on_why(cx, &report),
            Recipient::HoldNotice(Proc { rank, .. }) => {
                let process = report.jobs[0].states.iter().flat_map(|row| &row.pids).next();
                let pid = process.map_or("PID".into(), |process| process.pid.to_string());
                let UserCommands { ps, release, .. } = &self.user_commands;
                let others =
                    ps.as_ref().map(|ps| format!(" `{ps} --ranks=RANKS` gives the others."));
                let text = format!(
                    "the ranks are held in MPI_Init. To debug rank {rank}, run `gdb -p {pid}` on {}.{} \
                     `{}` lets them go.",
                    cx.spec.host(),
                    others.unwrap_or_default(),
                    release.as_deref().unwrap_or("a PMIx tool")
                );
                cx.log(Level::Warning, text);
            }
            Recipient::Nobody => {
                report.silence().into_iter().for_each(|line| cx.log(Level::Warning, line))
            }
        }
    }

    fn add_ranks_that_left(&self, cx: &Context, command: &Command, findings: &mut Findings) {
        let mut ranks = IdSet::default();
        self.left.iter().for_each(|broker| ranks.insert_all(&cx.job.ranks_at(BrokerRank(broker))));
        let finding = match command {
            Command::Ps { .. } => Finding::State(RankState::Ended("its shell has exited".into())),
            Command::Stacks(StackOptions { only_communicating: false, ranks: chosen, .. }) => {
                ranks = chosen.as_ref().map_or(ranks.clone(), |it| it.intersection(&ranks));
                Finding::Unsampled("its shell has exited".into())
            }
            Command::Why { .. } => Finding::Activity(Activity::just(Doing::Ended)),
            _ => return,
        };
        let group = RankGroup { ranks, brokers: self.left.clone(), ..RankGroup::default() };
        findings.add(cx.job.name, finding, group);
    }

    pub fn deadline(&self) -> Option<Time> {
        earliest([self.gather.deadline(), self.time_limits.deadline(), self.watch.deadline()])
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.examining.is_empty() && self.gather.is_idle()
    }
}

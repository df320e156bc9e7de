//! What all parts of the protocol share: the job, the time, and the way out for effects.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::message::{Key, Message, Notice};
use super::supervisor::Alarm;
use super::{Config, Effect, Overlay, Ticket, Time, wire};
use crate::job::{Address, Answer, JobMap, Level, Namespace, Options, Rank, Refusal};

/// Timers are never cancelled: one that has been overtaken finds nothing to do.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Collective(Key, Ticket),
    Fetch(Ticket),
    Reread(Rank),
    ReportFates,
    Inspect,
    Supervisor(Alarm),
}

pub struct Context {
    pub job: Arc<JobMap>,
    pub me: Address,
    pub overlay: Overlay,
    pub now: Time,
    pub options: Options,
    /// The major version of the libpmix here.
    pub series: u8,
    /// Whether nodes may be missing from the tree, so that notices have to go to each directly.
    pub tree_broken: bool,
    effects: VecDeque<Effect>,
    to_self: VecDeque<Message>,
    timers: BinaryHeap<Reverse<(Time, Timer)>>,
}

impl Context {
    pub fn new(config: Config) -> Self {
        Self {
            tree_broken: config.job.fault_tolerant,
            options: config.options,
            series: config.series,
            job: config.job,
            me: config.me,
            overlay: config.overlay,
            now: Time::ZERO,
            effects: VecDeque::new(),
            to_self: VecDeque::new(),
            timers: BinaryHeap::new(),
        }
    }

    pub fn map_of(&self, name: Namespace) -> Result<&Arc<JobMap>, Refusal> {
        (name == self.job.name).then_some(&self.job).ok_or(Refusal::NotFound)
    }

    pub fn emit(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    pub fn answer(&mut self, ticket: Ticket, answer: Answer) {
        self.emit(Effect::Answer(ticket, answer));
    }

    pub fn log(&mut self, level: Level, text: String) {
        self.emit(Effect::Log(level, text));
    }

    pub fn send(&mut self, to: Address, message: impl Into<Message>) {
        self.send_to_all(vec![to], message);
    }

    pub fn tell_leader(&mut self, message: impl Into<Message>) {
        self.send(self.job.leader(), message);
    }

    pub fn send_to_all(&mut self, mut to: Vec<Address>, message: impl Into<Message>) {
        let message = message.into();
        if to.contains(&self.me) {
            to.retain(|&address| address != self.me);
            self.to_self.push_back(message.clone());
        }
        if !to.is_empty() {
            self.emit(match wire::encode(self.me, self.series, &message) {
                Ok(message) => Effect::Send { to, message },
                Err(error) => Effect::Fail { status: 1, note: format!("{error:#}") },
            });
        }
    }

    /// Tells every node of the job, this one included.
    pub fn announce(&mut self, notice: Notice) {
        self.tell_others(&notice);
        self.send(self.me, Message::Notice { notice, relay: false });
    }

    pub fn tell_others(&mut self, notice: &Notice) {
        if !self.tree_broken {
            return self.relay(notice, self.me);
        }
        let others = self.job.nodes.iter().filter(|&node| node != self.me.node);
        let others = others.map(|node| self.job.address(node)).collect();
        self.send_to_all(others, Message::Notice { notice: notice.clone(), relay: false });
    }

    /// Passes a notice along the job's tree, away from where it came `from`.
    pub fn relay(&mut self, notice: &Notice, from: Address) {
        let links = self.overlay.links(&self.job.nodes, self.me.node);
        let neighbours = links.parent.into_iter().chain(links.children);
        let onward = neighbours.map(|node| self.job.address(node)).filter(|&to| to != from);
        self.send_to_all(onward.collect(), Message::Notice { notice: notice.clone(), relay: true });
    }

    pub fn after(&mut self, delay: Duration, timer: Timer) {
        self.timers.push(Reverse((self.now.saturating_add(delay), timer)));
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.peek().map(|Reverse((time, _))| *time)
    }

    pub fn next_due_timer(&mut self) -> Option<Timer> {
        self.deadline().filter(|&time| time <= self.now)?;
        self.timers.pop().map(|Reverse((_, timer))| timer)
    }

    pub fn next_message_to_self(&mut self) -> Option<Message> {
        self.to_self.pop_front()
    }

    pub fn next_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }
}

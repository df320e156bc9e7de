//! What all parts of the protocol share: the job, the time, and the way out for effects.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::message::{Message, Notice};
use super::peers::Peer;
use super::timers::{Timer, Timers};
use super::{Config, Effect, Overlay, Ticket, Time, wire};
use crate::job::{Address, Answer, Failure, IdSet, JobMap, Level, Namespace, Options, Refusal};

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
    /// The ranks that a fault-tolerant job goes on without.
    pub dead: IdSet,
    /// At the leader, whether all ranks are gone, and if one of them failed.
    pub over: bool,
    pub failure: Option<Failure>,
    /// Other jobs that have been asked about. `None` for a name that no running job has.
    pub peers: BTreeMap<Namespace, Option<Peer>>,
    /// Those of them from which nothing more will come.
    pub unreachable: BTreeSet<Namespace>,
    effects: VecDeque<Effect>,
    to_self: VecDeque<Message>,
    pub timers: Timers,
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
            dead: IdSet::default(),
            over: false,
            failure: None,
            peers: BTreeMap::new(),
            unreachable: BTreeSet::new(),
            effects: VecDeque::new(),
            to_self: VecDeque::new(),
            timers: Timers::default(),
        }
    }

    fn peer(&self, name: Namespace) -> Option<&Peer> {
        self.peers.get(&name)?.as_ref()
    }

    pub fn map_of(&self, name: Namespace) -> Result<&Arc<JobMap>, Refusal> {
        let peer =
            self.peer(name).filter(|_| !self.unreachable.contains(&name)).map(|peer| &peer.map);
        (name == self.job.name).then_some(&self.job).or(peer).ok_or(Refusal::Unreachable)
    }

    pub fn dead_of(&self, name: Namespace) -> Option<&IdSet> {
        (name == self.job.name).then_some(&self.dead).or(self.peer(name).map(|peer| &peer.dead))
    }

    /// The nodes on which one of `ranks` is still alive.
    pub fn nodes_with_survivors(&self, map: &JobMap, ranks: &IdSet) -> IdSet {
        let mut nodes = map.nodes_of(ranks);
        if let Some(dead) = self.dead_of(map.name).filter(|dead| !dead.is_empty()) {
            let lifeless =
                |&node: &u32| map.ranks_on(node).intersection(ranks).without(dead).is_empty();
            nodes.remove_all(&map.nodes_of(dead).iter().filter(lifeless).collect());
        }
        nodes
    }

    /// Two series of libpmix cannot read each other's data.
    pub fn check_series(&mut self, name: Namespace) -> Result<(), Refusal> {
        let Some(series) =
            self.peer(name).map(|peer| peer.series).filter(|&series| series != self.series)
        else {
            return Ok(());
        };
        let text = format!(
            "job {name} runs on OpenPMIx {series} and this one on OpenPMIx {}",
            self.series
        );
        self.log(Level::Error, format!("{text}; give both the same with -o pmix.library"));
        Err(Refusal::NotSupported)
    }

    pub fn own_description(&self) -> Peer {
        let (map, dead, failure) = (self.job.clone(), self.dead.clone(), self.failure.clone());
        Peer { map, series: self.series, dead, over: self.over, failure }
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
            self.emit(match wire::encode(self.me, self.series, message) {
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
        self.timers.set(self.now.saturating_add(delay), timer);
    }

    pub fn next_message_to_self(&mut self) -> Option<Message> {
        self.to_self.pop_front()
    }

    pub fn next_effect(&mut self) -> Option<Effect> {
        self.effects.pop_front()
    }
}

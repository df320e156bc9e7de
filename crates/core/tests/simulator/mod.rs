//! Runs the real protocol for any number of nodes in one process, in virtual time.
//!
//! Messages take seeded, random times, and keep their order only between each pair of nodes. One seed
//! always gives one run. `host` stands in for Flux, `network` for its brokers, and `ranks` for libpmix.
#![allow(dead_code, unused_imports, clippy::unwrap_used)]

pub mod fence_data;
mod host;
mod network;
mod ranks;

pub use host::pid_of;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
pub use flux_pmix_core::exchange::*;
pub use flux_pmix_core::input::*;
pub use flux_pmix_core::inspection::command::*;
pub use flux_pmix_core::inspection::*;
pub use flux_pmix_core::job::spawn::*;
pub use flux_pmix_core::job::*;
pub use flux_pmix_core::notation::*;
pub use flux_pmix_core::protocol::{Effect, Protocol, wire};
pub use flux_pmix_core::requests::publish::*;
pub use flux_pmix_core::requests::query::*;
pub use flux_pmix_core::requests::*;

/// No test's job takes this many steps unless it is looping.
const MAX_STEPS: u64 = 50_000_000;

pub struct Simulator {
    pub now: Time,
    pub rng: fastrand::Rng,
    pub nodes: BTreeMap<Address, Protocol>,
    pub max_latency: Duration,
    /// If set, a message takes this long for each link between brokers, instead of a random time.
    pub latency_per_link: Option<Duration>,
    /// If set too, each broker sends this many bytes a second at most, and receives as many.
    pub bandwidth: Option<f64>,
    pub loads: HashMap<Address, Load>,
    /// Tells how much memory the process has allocated.
    pub meter: fn() -> isize,
    /// These three are for the jobs that are started from now on.
    pub options: Options,
    pub rules: Rules,
    pub activation: Activation,
    /// Of each node.
    pub cores: u32,
    overlay: Overlay,
    jobs: BTreeMap<JobId, host::Running>,
    last_child: JobId,
    fences: BTreeMap<Address, Vec<ranks::LocalFence>>,
    agenda: BTreeMap<(Time, u64), (Address, Step)>,
    steps: u64,
    last_arrival: HashMap<(Address, Address), Time>,
    links: HashMap<u32, network::Link>,
    tick_due: HashMap<Address, (Time, u64)>,
    lost_at: HashMap<Address, Time>,
    effects: VecDeque<(Address, Effect)>,
}

enum Step {
    Input(Input),
    RankEnters(Rank, Collective, Bytes),
}

/// What a node has sent and received, and the most that its protocol has allocated on top of its
/// state at rest.
#[derive(Default)]
pub struct Load {
    pub messages: u64,
    pub bytes: u64,
    pub largest_message: usize,
    pub peak_memory: isize,
    memory: isize,
}

/// A job with `per_node` consecutive ranks on each of `nodes`.
pub fn job(id: JobId, nodes: IdSet, per_node: u32) -> JobMap {
    JobMap {
        id,
        name: Namespace::of_leader(Address { job: id, node: nodes.first().unwrap() }),
        layout: Layout::even(nodes.len(), nodes.len() * per_node).unwrap(),
        hosts: nodes.iter().map(|node| format!("n{node}")).collect(),
        nodes,
        fault_tolerant: false,
    }
}

/// A job's ranks and nodes by their bare numbers.
pub trait Numbered {
    fn proc(&self, rank: Rank) -> Proc;
    fn address(&self, broker: u32) -> Address;
    fn ranks_on(&self, broker: u32) -> IdSet;
}

impl Numbered for JobMap {
    fn proc(&self, rank: Rank) -> Proc {
        Proc { job: self.name, rank }
    }

    fn address(&self, broker: u32) -> Address {
        self.address_at(BrokerRank(broker))
    }

    fn ranks_on(&self, broker: u32) -> IdSet {
        self.ranks_at(BrokerRank(broker))
    }
}

/// A request by the client that would make it.
pub fn asking(ticket: Ticket, request: Request) -> Input {
    let client = match &request {
        Request::Spawn(spawn) => Client::Rank(spawn.parent),
        Request::Command { .. } => Client::User,
        _ => Client::Server,
    };
    Input::Request(ticket, client, request)
}

pub fn abort(proc: Proc, code: i32) -> Input {
    Input::Request(
        1000 + u64::from(proc.rank),
        Client::Rank(proc),
        Request::Abort { code, message: String::new() },
    )
}

pub fn spawn(parent: Proc, apps: Vec<App>) -> Request {
    Request::Spawn(Spawn { parent, apps, host_files: Vec::new(), ignored: Vec::new() })
}

/// A fence of some ranks of a job, or of all.
pub fn fence(job: &JobMap, ranks: Option<&IdSet>) -> Collective {
    let mut members = Members::default();
    match ranks {
        Some(ranks) => ranks.iter().for_each(|rank| members.add(job.name, Some(rank))),
        None => members.add(job.name, None),
    }
    Collective { kind: Kind::Fence, members }
}

pub fn arrival(what: &Collective, data: impl Into<Bytes>, timeout: Option<Duration>) -> Request {
    Request::Collective { what: what.clone(), data: data.into(), timeout, lacks_member: false }
}

pub fn publish(publisher: Proc, key: &str, persistence: Persistence) -> Request {
    let (key, packed, text) = (key.into(), "packed".into(), Some("text".into()));
    let name = Published { key, packed, text, publisher, scope: Scope::User, persistence };
    Request::Names(NameRequest::Publish(vec![name]))
}

pub fn look_up(asker: Proc, key: &str, wait_for: usize) -> Request {
    let (keys, scope) = (vec![key.into()], Scope::User);
    Request::Names(NameRequest::Lookup(Lookup { asker, keys, scope, wait_for, timeout: None }))
}

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

impl Simulator {
    pub fn new(seed: u64, overlay: Overlay) -> Self {
        Self {
            now: Time::ZERO,
            rng: fastrand::Rng::with_seed(seed),
            nodes: BTreeMap::new(),
            max_latency: ms(10),
            latency_per_link: None,
            bandwidth: None,
            links: HashMap::new(),
            loads: HashMap::new(),
            meter: || 0,
            options: Options { spawn: SpawnMode::Job, ..Options::default() },
            rules: Rules::default(),
            activation: Activation::Asked,
            cores: 1,
            overlay,
            jobs: BTreeMap::new(),
            last_child: 1 << 32,
            fences: BTreeMap::new(),
            agenda: BTreeMap::new(),
            steps: 0,
            last_arrival: HashMap::new(),
            tick_due: HashMap::new(),
            lost_at: HashMap::new(),
            effects: VecDeque::new(),
        }
    }

    pub fn start(&mut self, job: JobMap) -> Arc<JobMap> {
        self.start_nodes(job, None)
    }

    /// Drops the job's nodes, with all that the simulator has kept about them.
    fn forget(&mut self, job: JobId) {
        self.nodes.retain(|node, _| node.job != job);
        self.loads.retain(|node, _| node.job != job);
        self.tick_due.retain(|node, _| node.job != job);
        self.last_arrival.retain(|(from, to), _| from.job != job && to.job != job);
        self.agenda.retain(|_, (node, _)| node.job != job);
    }

    fn start_nodes(&mut self, job: JobMap, origin: Option<Origin>) -> Arc<JobMap> {
        let job = Arc::new(job);
        for (node, me) in job.node_indexes().zip(job.nodes.iter().map(|node| job.address(node))) {
            let (options, rules, origin) = (self.options.clone(), self.rules, origin.clone());
            let is_spawned = origin.is_some();
            // Only the leader needs the allocation, and ten thousand copies would be slow.
            let hosts = job.hosts.iter().take_while(|_| me == job.leader());
            let nodes = hosts.map(|host| (host.clone(), self.cores)).collect();
            let spec = JobSpec {
                options,
                rules,
                origin,
                activation: self.activation,
                ..JobSpec::new(job.clone(), node)
            };
            let allocation = Allocation { nodes, cores_per_rank: 1 };
            let spec = NodeSpec { allocation, ..NodeSpec::new(Arc::new(spec), self.overlay) };
            let mut protocol = Protocol::new(&spec);
            if self.activation.is_on() {
                protocol.handle(self.now, Input::Serving(5, "libpmix.so".into()));
            }
            self.nodes.insert(me, protocol);
            match is_spawned {
                true => self.within(self.max_latency, me, Input::Launched(job.name)),
                false => {
                    self.nodes.get_mut(&me).unwrap().handle(self.now, Input::Launched(job.name))
                }
            }
        }
        self.jobs
            .insert(job.id, host::Running::new(job.clone(), origin.map(|origin| origin.spawner)));
        job
    }

    pub fn after(&mut self, delay: Duration, node: Address, input: Input) {
        self.plan(delay, node, Step::Input(input));
    }

    fn plan(&mut self, delay: Duration, node: Address, step: Step) {
        self.steps += 1;
        assert!(self.steps < MAX_STEPS, "the simulation does not come to rest");
        self.agenda.insert((self.now + delay, self.steps), (node, step));
    }

    pub fn within(&mut self, limit: Duration, node: Address, input: Input) {
        let delay = limit.mul_f64(self.rng.f64());
        self.after(delay, node, input);
    }

    /// The node stops, and its leader hears of that a little later.
    pub fn lose(&mut self, delay: Duration, job: &JobMap, node: u32) {
        self.lost_at.insert(job.address(node), self.now + delay);
        let lag = self.max_latency.mul_f64(self.rng.f64());
        self.after(delay + lag, job.leader(), Input::NodeLost(BrokerRank(node)));
    }

    /// Runs until a node has an effect. Messages are delivered as well as returned.
    pub fn next_effect(&mut self) -> Option<(Address, Effect)> {
        while self.effects.is_empty() {
            let ((time, _), (node, step)) = self.agenda.pop_first()?;
            self.now = time;
            self.step(node, step);
        }
        self.effects.pop_front()
    }

    /// The effects of this much time.
    pub fn run_for(&mut self, time: Duration) -> Vec<(Address, Effect)> {
        let end = self.now + time;
        while let Some(next) = self.agenda.first_entry().filter(|next| next.key().0 <= end) {
            let ((time, _), (node, step)) = next.remove_entry();
            self.now = time;
            self.step(node, step);
        }
        self.now = end;
        self.effects.drain(..).collect()
    }

    fn step(&mut self, node: Address, step: Step) {
        match step {
            Step::Input(input) => self.feed(node, input),
            Step::RankEnters(rank, what, data) => self.on_rank_entering(node, rank, what, data),
        }
    }

    fn feed(&mut self, node: Address, input: Input) {
        if self.lost_at.get(&node).is_some_and(|&time| time <= self.now) {
            self.nodes.remove(&node);
        }
        let Some(protocol) = self.nodes.get_mut(&node) else { return };
        // A message is shared by its receivers here, but each would have a copy of its own.
        let received =
            if let Input::Received(bytes) = &input { bytes.clone() } else { Bytes::new() };
        let before = (self.meter)();
        protocol.handle(self.now, input);
        let effects: Vec<_> = std::iter::from_fn(|| protocol.poll_effect()).collect();
        let grown = (self.meter)() - before;
        let load = self.loads.entry(node).or_default();
        load.peak_memory = load.peak_memory.max(load.memory + grown + received.len() as isize);
        // Effects are carried out, and so freed, before the next input.
        load.memory += if effects.is_empty() { grown + received.len() as isize } else { 0 };
        // Like a host's timer, a node has one tick due at most.
        let due = protocol.deadline().filter(|&due| due < Time::MAX);
        if self.tick_due.get(&node).map(|&(time, _)| time) != due {
            if let Some(overtaken) = self.tick_due.remove(&node) {
                self.agenda.remove(&overtaken);
            }
            if let Some(due) = due {
                self.after(due - self.now, node, Input::Tick);
                self.tick_due.insert(node, (due, self.steps));
            }
        }
        for effect in effects {
            match &effect {
                Effect::Send { to, message } => {
                    to.iter().for_each(|&to| self.carry(node, to, message.clone()))
                }
                Effect::ReadWaits(job) => self.read_waits(node, *job),
                Effect::Answer(ticket, _) => self.on_answer(node, *ticket),
                effect => self.serve_as_host(node, effect),
            }
            self.effects.push_back((node, effect));
        }
    }

    pub fn assert_idle(&self) {
        for (node, protocol) in &self.nodes {
            assert!(protocol.is_idle(), "{node:?} has state left over");
        }
    }
}

//! What every feature is given with each call: the jobs that this node knows, the time, and the
//! outbox for messages and other effects.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::deadlines::Deadlines;
use super::effect::Effect;
use super::wire::{Envelope, Header, Message};
use crate::input::{Ticket, Time};
use crate::inspection::{Command, Record};
use crate::job::{
    Activation, BrokerRank, Child, Ending, Endpoint, Failure, JobId, JobMap, JobSpec, Level,
    Namespace, Overlay, Proc, Rank, Runner,
};
use crate::notation::IdSet;
use crate::requests::{Answer, Event, Refusal};

/// A job as it describes itself to others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobState {
    pub map: Arc<JobMap>,
    /// The major version of its libpmix.
    pub series: u8,
    /// The ranks that a fault-tolerant job goes on without.
    pub dead: IdSet,
    /// How the `dead` ranks have ended, where that is known.
    pub endings: BTreeMap<Ending, IdSet>,
    /// Whether all of its ranks have ended.
    pub over: bool,
    pub failure: Option<Failure>,
}

impl JobState {
    /// Whether this state is newer than `earlier`. Reports of a job's state may come by two routes and so
    /// out of order, but the fields compared here only ever grow.
    pub fn follows(&self, earlier: &Self) -> bool {
        let stage = |state: &Self| (state.over, state.failure.is_some(), state.dead.len());
        stage(self) > stage(earlier)
    }
}

/// What one feature has found out and others of the same job must act on.
#[derive(Debug)]
pub enum Change {
    /// Ranks have died, or a remote job has been learnt of or is gone.
    Membership,
    /// This job's [`JobState`] has changed.
    OwnState,
    /// A collective cannot complete without this rank, which is gone.
    Stranded(Rank),
    /// At the leader: all ranks have ended, and so have all the jobs that they spawned.
    AllEnded,
    /// At the leader: some ranks' processes have ended.
    RanksEnded(IdSet),
    /// A job that a local rank has spawned has ended, with this status if it ran and failed.
    ChildEnded(Namespace, Option<u8>),
    /// The job is to be ended.
    Failed(Failure),
}

/// What a job or the allocation reports to the rest of its node. The job table passes it on.
pub enum Notice {
    /// This job's [`JobState`] has changed.
    OwnState,
    /// An event has come, which may also come for another of the node's jobs.
    Event(EventId, Event),
    /// A stall warning has just been given.
    Stalled,
    /// This rank is the first that waits in `PMIx_Init` for a debugger.
    Held(Proc),
    /// At the leader of the host's job: this node has ended without knowing that the job uses PMIx.
    NodeLeft(BrokerRank),
    /// At the leader of the host's job: its ranks have ended, and so has all that they spawned.
    AllEnded,
    /// A child that has run on the allocation's cores has ended on all of its nodes.
    Left,
    /// This and the following notices come from the allocation. A child has been given cores on this
    /// node; the string is the child's signature.
    Start(Box<Child>, Arc<JobMap>, String),
    /// Carry out a command on the local ranks of all jobs.
    Execute(u64, Command),
    /// The host's job is to end, at its time limit or in a deadlock.
    End(Failure),
}

/// A digest of the raising node and its count of events.
pub type EventId = u64;

/// This node's neighbours in a tree.
#[derive(Clone, Default)]
pub struct Neighbours {
    pub parent: Option<Endpoint>,
    pub children: Vec<Endpoint>,
}

pub struct Context {
    pub spec: Arc<JobSpec>,
    /// The map of the job that `spec` describes.
    pub job: Arc<JobMap>,
    pub me: Endpoint,
    pub overlay: Overlay,
    pub now: Time,
    /// The first node of the host's job, which keeps the account of the allocation's cores.
    pub allocation_leader: Endpoint,
    /// The major version of this node's libpmix, and its path. They are 0 and `None` until it is loaded.
    pub series: u8,
    pub library: Option<PathBuf>,
    /// Whether the job uses PMIx. Only `job::health::standby` changes this.
    pub activation: Activation,
    /// Whether nodes may be missing from the tree, so that announcements go to each directly.
    pub tree_broken: bool,
    /// The ranks that a fault-tolerant job goes on without.
    pub dead: IdSet,
    pub endings: BTreeMap<Ending, IdSet>,
    /// At the leader: whether all ranks have ended, and why the job has failed, if it has.
    pub over: bool,
    pub failure: Option<Failure>,
    /// The terminating signal that the job has been sent, as a failure, and the time until which ranks'
    /// deaths are blamed on that signal.
    pub termination: Option<(Failure, Time)>,
    /// The other jobs that have been asked about. `None` for a name that no running job has.
    pub remote_jobs: BTreeMap<Namespace, Option<JobState>>,
    /// The remote jobs from which no more messages will come.
    pub unreachable: BTreeSet<Namespace>,
    /// The deadlines of the requests that have not been answered.
    pub requests: Deadlines<Ticket>,
    effects: VecDeque<Effect>,
    changes: VecDeque<Change>,
    pub notices: VecDeque<Notice>,
}

impl Context {
    pub fn new(spec: Arc<JobSpec>, overlay: Overlay, allocation_leader: Endpoint) -> Self {
        Self {
            tree_broken: spec.map.fault_tolerant,
            me: Endpoint::at(spec.address(), spec.map.name.index),
            job: spec.map.clone(),
            activation: spec.activation,
            spec,
            overlay,
            allocation_leader,
            series: 0,
            library: None,
            now: Time::ZERO,
            dead: IdSet::default(),
            endings: BTreeMap::new(),
            over: false,
            failure: None,
            remote_jobs: BTreeMap::new(),
            unreachable: BTreeSet::new(),
            requests: Deadlines::default(),
            effects: VecDeque::new(),
            termination: None,
            changes: VecDeque::new(),
            notices: VecDeque::new(),
        }
    }

    pub fn is_leader(&self) -> bool {
        self.me == self.job.leading_endpoint()
    }

    /// The node that keeps this job's published names, and names the jobs that it spawns.
    pub fn home(&self) -> Endpoint {
        Endpoint::home(self.job.name.home)
    }

    /// Why the job is being ended by a signal, if it is.
    pub fn termination(&self) -> Option<&Failure> {
        self.termination.as_ref().filter(|(_, until)| self.now < *until).map(|(cause, _)| cause)
    }

    pub fn after(&self, delay: Duration) -> Time {
        self.now.saturating_add(delay)
    }

    pub fn remote_job(&self, name: Namespace) -> Option<&JobState> {
        self.remote_jobs.get(&name)?.as_ref()
    }

    pub fn map_of(&self, name: Namespace) -> Result<&Arc<JobMap>, Refusal> {
        match self.remote_job(name) {
            _ if name == self.job.name => Ok(&self.job),
            Some(remote) if !self.unreachable.contains(&name) => Ok(&remote.map),
            _ => Err(Refusal::Unreachable),
        }
    }

    pub fn dead_of(&self, name: Namespace) -> Option<&IdSet> {
        if name == self.job.name { Some(&self.dead) } else { Some(&self.remote_job(name)?.dead) }
    }

    /// The broker ranks of the nodes on which one of `ranks` is still alive.
    pub fn brokers_with_survivors(&self, map: &JobMap, ranks: &IdSet) -> IdSet {
        let mut brokers = map.nodes_of(ranks);
        if let Some(dead) = self.dead_of(map.name) {
            for broker in map.nodes_of(dead).iter() {
                if map.ranks_at(BrokerRank(broker)).intersection(ranks).without(dead).is_empty() {
                    brokers.remove(broker);
                }
            }
        }
        brokers
    }

    /// Whether `other` is another major version ("series") of libpmix than this node's, so that the two
    /// cannot read each other's data. 0 means that libpmix is not loaded yet.
    pub fn conflicts_with_series(&self, other: u8) -> bool {
        other != self.series && other != 0 && self.series != 0
    }

    pub fn check_series(&mut self, name: Namespace) -> Result<(), Refusal> {
        let (theirs, ours) =
            (self.remote_job(name).map_or(self.series, |job| job.series), self.series);
        if !self.conflicts_with_series(theirs) {
            return Ok(());
        }
        let text = format!("job {name} runs on OpenPMIx {theirs} and this one on OpenPMIx {ours}");
        self.log(Level::Error, format!("{text}; give both the same with -o pmix.library"));
        Err(Refusal::NotSupported)
    }

    pub fn own_state(&self) -> JobState {
        let (map, dead, failure) = (self.job.clone(), self.dead.clone(), self.failure.clone());
        let (series, endings, over) = (self.series, self.endings.clone(), self.over);
        JobState { map, series, dead, endings, over, failure }
    }

    /// This node's parent and children in the tree that joins the job's nodes with these broker ranks.
    pub fn neighbours(&self, brokers: &IdSet) -> Neighbours {
        let links = self.overlay.links(brokers, self.me.node);
        let address = |broker| self.job.endpoint_at(BrokerRank(broker));
        Neighbours {
            parent: links.parent.map(address),
            children: links.children.into_iter().map(address).collect(),
        }
    }

    pub fn emit(&mut self, effect: Effect) {
        self.effects.push_back(effect);
    }

    /// Ends the job from this node, at once.
    pub fn fail(&mut self, failure: Failure) {
        self.note(Change::Failed(failure));
    }

    /// Has the host report a job's end as `Input::JobEnded`. Jobs that run inside our own host's job need
    /// no watch, as they report their ends by message.
    pub fn watch(&mut self, job: JobId) {
        if job != self.me.job.id {
            self.emit(Effect::Watch(job));
        }
    }

    /// Queues a change for the other features of this job.
    pub fn note(&mut self, change: Change) {
        self.changes.push_back(change);
    }

    /// Queues a notice for the job table.
    pub fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
    }

    pub fn answer(&mut self, ticket: Ticket, answer: Answer) {
        self.requests.cancel(ticket);
        self.emit(Effect::Answer(ticket, answer));
    }

    pub fn log(&mut self, level: Level, text: String) {
        let text = match self.spec.runner {
            Runner::Host => text,
            Runner::Node => format!("spawned job {}: {text}", self.job.name),
        };
        self.emit(Effect::Log(level, text));
    }

    /// The warning about a wait that has lasted `pmix.stall-warning`.
    pub fn warn_of_stall(&mut self, text: String) {
        self.log(Level::Warning, format!("{text}; the job goes on (see pmix.stall-warning)"));
        self.emit(Effect::Record(Record::Waiting, text));
        self.notify(Notice::Stalled);
    }

    pub fn send(&mut self, to: Endpoint, message: impl Message) {
        self.send_to_all(vec![to], message);
    }

    pub fn tell_leader(&mut self, message: impl Message) {
        self.send(self.job.leading_endpoint(), message);
    }

    pub fn send_to_all(&mut self, to: Vec<Endpoint>, message: impl Message) {
        self.post(to, false, |header| header.encode(message));
    }

    /// Tells every node of the job, this one included.
    pub fn announce(&mut self, message: impl Message + Clone) {
        self.tell_others(message.clone());
        self.send(self.me, message);
    }

    pub fn tell_others(&mut self, message: impl Message) {
        self.spread(|header| header.encode(message));
    }

    /// Tells every node of each of the remote jobs that have these leaders.
    pub fn tell_jobs(&mut self, leaders: Vec<Endpoint>, message: impl Message) {
        self.post(leaders, true, |header| header.encode(message));
    }

    /// Passes on a message that is meant for every node.
    pub fn relay(&mut self, envelope: &Envelope) {
        let from = envelope.header.from;
        if from.job == self.me.job {
            self.post(self.tree_beyond(from), true, |header| envelope.forward(header));
        } else {
            self.spread(|header| envelope.forward(header));
        }
    }

    /// Forwards a message as it came, with its original sender, so that its bytes need not be copied.
    pub fn pass_on(&mut self, to: Vec<Endpoint>, envelope: &Envelope) {
        self.post_or_fail(to, envelope.header, Ok(envelope.whole.clone()));
    }

    /// Sends a message to all other nodes of the job: along the tree, or directly if the tree is broken.
    fn spread(&mut self, encode: impl FnOnce(Header) -> Result<Bytes>) {
        if self.tree_broken {
            let all = self.job.nodes.iter().map(|broker| self.job.endpoint_at(BrokerRank(broker)));
            self.post(all.filter(|&node| node != self.me).collect(), false, encode);
        } else {
            self.post(self.tree_beyond(self.me), true, encode);
        }
    }

    /// This node's neighbours in the job's tree, except `sender`.
    fn tree_beyond(&self, sender: Endpoint) -> Vec<Endpoint> {
        let Neighbours { parent, children } = self.neighbours(&self.job.nodes);
        parent.into_iter().chain(children).filter(|&node| node != sender).collect()
    }

    fn post(
        &mut self,
        to: Vec<Endpoint>,
        relay: bool,
        encode: impl FnOnce(Header) -> Result<Bytes>,
    ) {
        let Some(first) = to.first() else { return };
        let header = Header { from: self.me, to: first.job.index, series: self.series, relay };
        self.post_or_fail(to, header, encode(header));
    }

    fn post_or_fail(&mut self, mut to: Vec<Endpoint>, header: Header, message: Result<Bytes>) {
        if let Err(error) = message.and_then(|message| self.post_bytes(&mut to, header, message)) {
            self.fail(Failure::new(format!("{error:#}")));
        }
    }

    /// Emits one `Effect::Send` for each namespace index among the receivers, as the header names that
    /// index. `first` is the message as encoded for `header.to`.
    fn post_bytes(&mut self, to: &mut [Endpoint], header: Header, first: Bytes) -> Result<()> {
        to.sort_by_key(|endpoint| endpoint.job.index);
        for alike in to.chunk_by(|a, b| a.job.index == b.job.index) {
            let message = match alike[0].job.index {
                index if index == header.to => first.clone(),
                index => Envelope::open(&first)?.forward(Header { to: index, ..header })?,
            };
            let to = alike.iter().map(|endpoint| endpoint.address()).collect();
            self.emit(Effect::Send { to, message });
        }
        Ok(())
    }

    pub fn next_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    pub fn take_effects(&mut self) -> VecDeque<Effect> {
        std::mem::take(&mut self.effects)
    }
}

//! The jobs that share a node: the host's own, and those spawned inside it.
//!
//! Each has a router of its own, and they meet as any two jobs do, except that their messages and
//! states need not leave the node. They share one libpmix, whose one upcall for a collective stands
//! for the local ranks of all of them.

use std::collections::{BTreeMap, VecDeque};
use std::iter;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use lru::LruCache;

use super::engine::context::{EventId, JobState, Notice};
use super::engine::io::{Config, Effect, Input, Ticket, Time};
use super::engine::wire::{self, Envelope};
use super::released::ReleasedForms;
use super::router::{Delivery, Router};
use crate::job::command::{Findings, LocalRank, RelatedJob, Relation};
use crate::job::spawn::InsideJob;
use crate::job::{
    Allocation, Answer, Ending, IdSet, JobMap, Level, Namespace, Proc, Refusal, Request, SpawnMode,
    hostlist,
};

/// The copies of one event arrive close together.
const EVENTS_REMEMBERED: usize = 1024;

/// A namespace's index.
type Index = u16;

/// One node's part in a job, and in the jobs that are spawned inside it.
pub struct Protocol {
    own: Router,
    inside: BTreeMap<Index, Router>,
    /// The jobs that have run here.
    started: IdSet,
    /// The messages that have overtaken their job's start.
    early: BTreeMap<Index, Vec<Envelope>>,
    /// For a request that a job spawned inside has a part in, the jobs that have yet to answer.
    answering: BTreeMap<Ticket, Vec<Index>>,
    events_raised: u64,
    events_delivered: Option<Box<LruCache<EventId, ()>>>,
    deliveries: VecDeque<(Index, Delivery)>,
    effects: VecDeque<Effect>,
    released_forms: ReleasedForms,
}

impl Protocol {
    pub fn new(config: Config) -> Self {
        let (inside, started, early, answering, deliveries, effects, released_forms) =
            Default::default();
        let (own, events_raised, events_delivered) = (Router::new(config), 0, None);
        Self {
            own,
            inside,
            started,
            early,
            answering,
            events_raised,
            events_delivered,
            deliveries,
            effects,
            released_forms,
        }
    }

    /// Ends the job this long after a rank has ended without finalizing cleanly.
    #[doc(hidden)]
    pub fn set_exit_timeout(&mut self, timeout: Duration) {
        self.own.set_exit_timeout(timeout);
    }

    /// Without this, every child is a job of its own. Only the leader needs the allocation.
    #[doc(hidden)]
    pub fn set_spawning(&mut self, mode: SpawnMode, allocation: Allocation) {
        self.own.jobs.set_spawning(mode, allocation);
    }

    /// Has the first rank that fails end the job, and so the time limit if there is one.
    pub(crate) fn follow_mpirun(&mut self, time_limit: Option<Duration>) {
        self.own.health.follow_mpirun(time_limit);
    }

    pub fn handle(&mut self, now: Time, input: Input) {
        self.distribute(self.own_index(), input);
        let due = self.routers().filter(|router| router.deadline().is_some_and(|time| time <= now));
        let ticks: Vec<_> =
            due.map(|router| (index_of(router), Delivery::Input(Input::Tick))).collect();
        self.deliveries.extend(ticks);
        while let Some((index, delivery)) = self.deliveries.pop_front() {
            self.deliver(now, index, delivery);
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        Some(match self.poll_effect_in_pieces()? {
            Effect::Answer(ticket, Ok(reply)) => Effect::Answer(ticket, Ok(reply.joined())),
            effect => effect,
        })
    }

    /// For a simulation, whose nodes cannot each have a copy of a large exchange.
    #[doc(hidden)]
    pub fn poll_effect_in_pieces(&mut self) -> Option<Effect> {
        self.effects.pop_front().map(|effect| self.released_forms.effect(effect))
    }

    pub fn deadline(&self) -> Option<Time> {
        self.routers().filter_map(Router::deadline).min()
    }

    /// The jobs that local ranks have spawned and that have not ended.
    pub fn children(&self) -> Vec<Namespace> {
        self.routers().flat_map(|router| router.jobs.children()).collect()
    }

    /// Whether the node holds nothing of any request.
    pub fn is_idle(&self) -> bool {
        self.own.is_idle()
            && self.inside.is_empty()
            && self.early.is_empty()
            && self.answering.is_empty()
    }

    /// For the job of an [`Effect::Register`].
    pub(crate) fn map_of(&self, job: Namespace) -> Option<&Arc<JobMap>> {
        self.routers().find_map(|router| {
            router.cx.remote_job(job).map(|state| &state.map).or(router.jobs.map_of_child(job))
        })
    }

    /// For the rank of an [`Effect::Died`].
    pub(crate) fn ending_of(&self, Proc { job, rank }: Proc) -> Option<Ending> {
        self.routers().find_map(|Router { cx, .. }| {
            let endings =
                if cx.job.name == job { &cx.endings } else { &cx.remote_job(job)?.endings };
            endings.iter().find(|(_, ranks)| ranks.contains(rank)).map(|(&ending, _)| ending)
        })
    }

    /// For an [`Effect::Execute`]: those of all jobs.
    #[doc(hidden)]
    pub fn local_ranks(&self, now: Time) -> Vec<LocalRank> {
        self.routers().flat_map(|router| router.health.local_ranks(&router.cx, now)).collect()
    }

    /// Findings that hold only the jobs that local ranks have spawned or connected to.
    pub(crate) fn related_jobs(&self) -> Findings {
        let mut findings = Findings::default();
        for Router { cx, jobs, .. } in self.routers() {
            let children = jobs.children().map(|name| (name, Relation::Spawned));
            let connected = jobs.connected(cx).map(|map| (map.name, Relation::Connected));
            for (name, relation) in children.chain(connected) {
                let place = self.map_of(name).map(|map| {
                    (map.id, map.size(), hostlist::compress(map.hosts.iter().map(String::as_str)))
                });
                findings.relate(name, RelatedJob { relation, place });
            }
        }
        findings
    }

    fn own_index(&self) -> Index {
        index_of(&self.own)
    }

    fn routers(&self) -> impl Iterator<Item = &Router> {
        iter::once(&self.own).chain(self.inside.values())
    }

    fn router(&self, job: Namespace) -> Option<&Router> {
        iter::once(&self.own)
            .chain(self.inside.get(&job.index))
            .find(|router| router.cx.job.name == job)
    }

    fn router_mut(&mut self, index: Index) -> Option<&mut Router> {
        if index == self.own_index() { Some(&mut self.own) } else { self.inside.get_mut(&index) }
    }

    fn indexes_where(&self, matches: impl Fn(&Router) -> bool) -> Vec<Index> {
        self.routers().filter(|router| matches(router)).map(index_of).collect()
    }

    /// `index` is that of the job whose ranks the input is about, if it is about ranks.
    fn distribute(&mut self, index: Index, input: Input) {
        match input {
            Input::Tick => {}
            Input::Of(job, input) if self.router(job).is_some() => {
                self.distribute(job.index, *input)
            }
            Input::Of(..) => {}
            Input::Received(bytes) => self.receive(bytes),
            Input::Request(ticket, request) => self.admit(ticket, request),
            Input::Raised { event, beyond_job } => {
                self.events_raised += 1;
                let id = wire::digest(&(self.own.cx.me, self.events_raised)) as EventId;
                self.is_new_event(id);
                let index = self.router(event.source.job).map_or(index, index_of);
                self.deliveries.push_back((index, Delivery::Raised { id, event, beyond_job }));
            }
            Input::CompletedLocally(what) => {
                let indexes = self.indexes_where(|router| router.has_local_survivors_in(&what));
                self.introduce(&indexes, what.members.jobs());
                self.give_each(indexes, || Input::CompletedLocally(what.clone()));
            }
            Input::Child(name, event) => {
                let parents =
                    self.indexes_where(|router| router.jobs.children().any(|own| own == name));
                if let Some(&parent) = parents.first() {
                    self.deliveries.push_back((parent, Delivery::Input(Input::Child(name, event))));
                }
            }
            Input::Launched if index != self.own_index() => {
                self.deliveries.push_back((index, Delivery::Input(input)));
                self.on_launched(index);
            }
            Input::Waiting => self.give_each(self.indexes_where(|_| true), || Input::Waiting),
            Input::JobEnded(id, failure) => self
                .give_each(self.indexes_where(|_| true), || Input::JobEnded(id, failure.clone())),
            Input::Probed(node, version) => {
                self.give_each(self.indexes_where(|_| true), || Input::Probed(node, version))
            }
            input => self.deliveries.push_back((index, Delivery::Input(input))),
        }
    }

    fn give_each(&mut self, indexes: Vec<Index>, input: impl Fn() -> Input) {
        self.deliveries.extend(indexes.into_iter().map(|index| (index, Delivery::Input(input()))));
    }

    fn receive(&mut self, bytes: Bytes) {
        let own = self.own_index();
        // The router says what is wrong with it.
        let Ok(envelope) = Envelope::open(&bytes) else {
            return self.deliveries.push_back((own, Delivery::Input(Input::Received(bytes))));
        };
        match envelope.header.to {
            // Whoever lists the user's jobs takes each for a home, and one that was spawned is none.
            0 => self.deliveries.push_back((own, Delivery::Message(envelope))),
            index if index == own || self.started.contains(index.into()) => {
                self.deliveries.push_back((index, Delivery::Message(envelope)))
            }
            index => self.early.entry(index).or_default().push(envelope),
        }
    }

    fn admit(&mut self, ticket: Ticket, request: Request) {
        let request = self.released_forms.request(ticket, request);
        let of_asker =
            |asker: Option<Proc>| asker.and_then(|asker| self.router(asker.job)).map(index_of);
        let mut indexes = match &request {
            Request::Collective { what, .. } if !self.inside.is_empty() => {
                self.indexes_where(|router| router.has_local_survivors_in(what))
            }
            Request::Names(request) => Vec::from_iter(of_asker(request.asker())),
            Request::DirectedSpawn(spawn, _) => Vec::from_iter(of_asker(Some(spawn.parent))),
            // libpmix does not say who has asked for the rest.
            _ => Vec::new(),
        };
        if indexes.is_empty() {
            indexes.push(self.own_index());
        } else if indexes != [self.own_index()] {
            self.answering.insert(ticket, indexes.clone());
        }
        self.introduce(&indexes, request.jobs().into_iter());
        self.give_each(indexes, || Input::Request(ticket, request.clone()));
    }

    /// Has some jobs know those of `jobs` that are on this node too.
    fn introduce(&mut self, indexes: &[Index], jobs: impl Iterator<Item = Namespace>) {
        for job in jobs {
            let Some(state) = self.router(job).map(|router| router.cx.own_state()) else {
                continue;
            };
            let others = indexes.iter().filter(|&&index| index != job.index);
            self.deliveries.extend(others.map(|&index| (index, Delivery::Cohosted(state.clone()))));
        }
    }

    fn deliver(&mut self, now: Time, index: Index, delivery: Delivery) {
        let Some(router) = self.router_mut(index) else {
            if let Delivery::Message(envelope) = delivery {
                self.deliveries.push_back((self.own_index(), Delivery::Misdirected(envelope)));
            }
            return;
        };
        router.handle(now, delivery);
        let (job, is_being_killed) = (router.cx.job.name, router.jobs.is_being_killed());
        let effects: Vec<_> = iter::from_fn(|| router.poll_effect()).collect();
        let notices = std::mem::take(&mut router.cx.notices);
        for effect in effects {
            // The deaths that follow a job's failure are no news.
            if !(is_being_killed && matches!(effect, Effect::Log(..))) {
                self.on_effect(job, effect);
            }
        }
        for notice in notices {
            match notice {
                Notice::Start(job) => self.start(job),
                Notice::Event(id, event) if self.is_new_event(id) => {
                    self.effects.push_back(Effect::Deliver(event))
                }
                Notice::Event(..) => {}
                Notice::OwnState => {
                    let knowing = self.indexes_where(|router| router.cx.remote_job(job).is_some());
                    self.introduce(&knowing, iter::once(job));
                }
            }
        }
    }

    fn on_effect(&mut self, job: Namespace, effect: Effect) {
        let (here, is_own) = (self.own.cx.me.address(), job.index == self.own_index());
        let effect = match effect {
            Effect::Send { mut to, message } if to.contains(&here) => {
                to.retain(|&node| node != here);
                self.receive(message.clone());
                if to.is_empty() {
                    return;
                }
                Effect::Send { to, message }
            }
            Effect::Answer(ticket, answer) => return self.on_answer(job.index, ticket, answer),
            effect if is_own => effect,
            Effect::Log(Level::Debug, text) => Effect::Log(Level::Debug, text),
            Effect::Log(level, text) => Effect::Log(level, format!("spawned job {job}: {text}")),
            Effect::Release => return self.retire(job),
            effect @ (Effect::ReadCommitted { .. }
            | Effect::Inspect
            | Effect::Died(_)
            | Effect::JobDied(_)
            | Effect::Signal(_)) => Effect::Of(job, Box::new(effect)),
            effect => effect,
        };
        self.effects.push_back(effect);
    }

    /// One job's error may only mean that its own members here have died, so the last has its say.
    fn on_answer(&mut self, index: Index, ticket: Ticket, answer: Answer) {
        let Some(owing) = self.answering.get_mut(&ticket) else {
            return self.effects.push_back(Effect::Answer(ticket, answer));
        };
        const ANSWERED: Index = Index::MAX;
        let was_answered = owing.contains(&ANSWERED);
        owing.retain(|&other| other != index && other != ANSWERED);
        let gives_answer = !was_answered && (answer.is_ok() || owing.is_empty());
        if owing.is_empty() {
            self.answering.remove(&ticket);
        } else if was_answered || gives_answer {
            owing.push(ANSWERED);
        }
        if gives_answer {
            self.effects.push_back(Effect::Answer(ticket, answer));
        }
    }

    fn is_new_event(&mut self, id: EventId) -> bool {
        if self.started.is_empty() {
            return true;
        }
        let delivered =
            self.events_delivered.get_or_insert_with(|| Box::new(LruCache::unbounded()));
        if delivered.len() >= EVENTS_REMEMBERED {
            delivered.pop_lru();
        }
        delivered.put(id, ()).is_none()
    }

    fn start(&mut self, job: Box<InsideJob>) {
        let index = job.map.name.index;
        let is_ours =
            job.map.id == self.own.cx.job.id && job.map.nodes.contains(self.own.cx.me.node);
        if is_ours
            && index != self.own_index()
            && !self.started.contains(index.into())
            && !self.inside.contains_key(&index)
        {
            self.inside.insert(index, self.own.for_inside(&job));
            self.effects.push_back(Effect::StartInside(job));
        }
    }

    fn retire(&mut self, job: Namespace) {
        let Some(router) = self.inside.remove(&job.index) else { return };
        let state = JobState { over: true, ..router.cx.own_state() };
        let others = self.indexes_where(|_| true).into_iter();
        self.deliveries.extend(others.map(|index| (index, Delivery::Cohosted(state.clone()))));
        let unanswered = self.answering.iter().filter(|(_, owing)| owing.contains(&job.index));
        for ticket in unanswered.map(|(&ticket, _)| ticket).collect::<Vec<_>>() {
            self.on_answer(job.index, ticket, Err(Refusal::Unreachable));
        }
        self.started.insert(job.index.into());
        self.early.remove(&job.index);
        self.effects.push_back(Effect::Of(job, Box::new(Effect::Release)));
    }

    /// The messages for a job spawned inside wait until its local ranks have been started.
    fn on_launched(&mut self, index: Index) {
        self.started.insert(index.into());
        let early = self.early.remove(&index).unwrap_or_default();
        self.deliveries
            .extend(early.into_iter().map(|envelope| (index, Delivery::Message(envelope))));
    }
}

fn index_of(router: &Router) -> Index {
    router.cx.job.name.index
}

//! The name service. A job's leader keeps its names, and those of all the jobs that it spawns.
//!
//! A name that is not there is sought at the leaders of the user's other jobs. So there is no
//! daemon, names go when their job does, and only the user's own messages can reach them.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::context::{Context, Timer};
use super::message::Message;
use super::{Effect, Ticket, Time};
use crate::job::directory::{Lookup, NameRequest, Persistence, Published, Scope};
use crate::job::{Address, JobId, Level, Namespace, Proc, Refusal};

/// A lookup that waits asks the other jobs again and again, at intervals that double up to this.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// How long a lookup that does not wait gives other jobs to answer. One may have just ended.
const SEARCH_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Naming {
    /// From a rank's node to its home.
    Request(Ticket, NameRequest),
    Answer(Ticket, Result<Vec<Published>, Refusal>),
    /// The process has ended.
    Expire(Proc),
    /// From one home to another.
    Seek {
        search: u64,
        lookup: Lookup,
        node: u32,
    },
    Sought {
        search: u64,
        found: Vec<Published>,
    },
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum NameTimer {
    Search,
    Warn,
    GiveUp,
}

#[derive(Default)]
pub struct Names {
    /// Each with its publisher's node.
    store: BTreeMap<String, Vec<(Published, u32)>>,
    searches: BTreeMap<u64, Search>,
    last_search: u64,
    /// Open MPI's two sides meet through names that start with a port, and wait ten minutes for
    /// them. Knowing whose a port is lets the wait end with that job.
    ports: HashMap<String, Port>,
    listing_jobs: bool,
    /// When a name for one reading was last published by a job that deals with strangers.
    pub last_offer: Option<Time>,
}

#[derive(PartialEq)]
enum Port {
    Child,
    Stranger(JobId),
    Dead,
}

/// A lookup under way. Its keys are those not found yet.
struct Search {
    from: Address,
    ticket: Ticket,
    lookup: Lookup,
    found: Vec<Published>,
    pause: Duration,
    wants_jobs: bool,
    unanswered: usize,
}

fn covers(scope: Scope, a: (Proc, u32), b: (Proc, u32)) -> bool {
    match scope {
        Scope::Process => a.0 == b.0,
        Scope::Node => a.1 == b.1,
        Scope::Job => a.0.job == b.0.job,
        Scope::User => true,
    }
}

impl Names {
    pub fn request(
        &mut self,
        cx: &mut Context,
        from: Address,
        ticket: Ticket,
        request: NameRequest,
    ) {
        let outcome = match request {
            NameRequest::Lookup(lookup) => return self.begin(cx, from, ticket, lookup),
            NameRequest::Publish(names) => self.publish(cx, names, from.node),
            NameRequest::Unpublish { publisher, keys } => {
                let named = |name: &Published| keys.is_empty() || keys.contains(&name.key);
                let removed = self.remove(|name| name.publisher == publisher && named(name));
                if removed || keys.is_empty() { Ok(()) } else { Err(Refusal::NotFound) }
            }
        };
        cx.send(from, Message::Naming(Naming::Answer(ticket, outcome.map(|()| Vec::new()))));
        self.settle_all(cx);
    }

    fn publish(&mut self, cx: &Context, names: Vec<Published>, node: u32) -> Result<(), Refusal> {
        let taken = |new: &Published| {
            self.store.get(&new.key).into_iter().flatten().any(|(old, old_node)| {
                old.scope == new.scope
                    && covers(new.scope, (old.publisher, *old_node), (new.publisher, node))
            })
        };
        if names.iter().any(taken) {
            return Err(Refusal::Exists);
        }
        for name in names {
            if name.persistence == Persistence::FirstRead && self.last_offer.is_some() {
                self.last_offer = Some(cx.now);
            }
            self.store.entry(name.key.clone()).or_default().push((name, node));
        }
        Ok(())
    }

    /// Returns whether there was any.
    fn remove(&mut self, doomed: impl Fn(&Published) -> bool) -> bool {
        let mut removed = false;
        self.store.retain(|_, names| {
            removed |= names.extract_if(.., |(name, _)| doomed(name)).count() > 0;
            !names.is_empty()
        });
        removed
    }

    /// The narrowest match for each key. A name for one reading is gone afterwards.
    fn read(&mut self, lookup: &Lookup, node: u32) -> Vec<Published> {
        let read_one = |key: &String| {
            let names = self.store.get_mut(key)?;
            let visible = names.iter().enumerate().filter(|(_, (name, its_node))| {
                let covered =
                    |scope| covers(scope, (name.publisher, *its_node), (lookup.asker, node));
                covered(name.scope) && covered(lookup.scope)
            });
            let (place, (name, _)) = visible.min_by_key(|(_, (name, _))| name.scope)?;
            let name = name.clone();
            if name.persistence == Persistence::FirstRead {
                names.remove(place);
            }
            if names.is_empty() {
                self.store.remove(key);
            }
            Some(name)
        };
        lookup.keys.iter().filter_map(read_one).collect()
    }

    pub fn has_unread(&self) -> bool {
        self.store.values().flatten().any(|(name, _)| name.persistence == Persistence::FirstRead)
    }

    fn port_of(&self, key: &str) -> Option<&Port> {
        key.match_indices(':').find_map(|(end, _)| self.ports.get(&key[..end]))
    }

    fn begin(&mut self, cx: &mut Context, from: Address, ticket: Ticket, lookup: Lookup) {
        self.last_search += 1;
        let (id, waits) = (self.last_search, lookup.wait_for > 0);
        let abroad = matches!(lookup.scope, Scope::Node | Scope::User)
            && lookup.keys.iter().any(|key| self.port_of(key) != Some(&Port::Child));
        let limit = if waits { lookup.timeout } else { Some(SEARCH_LIMIT) };
        let search = Search {
            from,
            ticket,
            lookup,
            found: Vec::new(),
            pause: FIRST_PAUSE,
            wants_jobs: false,
            unanswered: 0,
        };
        self.searches.insert(id, search);
        self.settle(cx, id, !waits && !abroad);
        if !self.searches.contains_key(&id) {
            return;
        }
        if abroad {
            cx.after(
                if waits { FIRST_PAUSE } else { Duration::ZERO },
                Timer::Name(id, NameTimer::Search),
            );
        }
        limit.into_iter().for_each(|limit| cx.after(limit, Timer::Name(id, NameTimer::GiveUp)));
        if waits {
            cx.after(cx.options.stall_warning, Timer::Name(id, NameTimer::Warn));
        }
    }

    fn settle_all(&mut self, cx: &mut Context) {
        self.searches
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.settle(cx, id, false));
    }

    /// Answers a search if it has what it needs, or can get no more, as when this is its `last` look.
    fn settle(&mut self, cx: &mut Context, id: u64, last: bool) {
        let Some(mut search) = self.searches.remove(&id) else { return };
        search.add(self.read(&search.lookup, search.from.node));
        let Lookup { keys, wait_for, .. } = &search.lookup;
        let outcome = if keys.is_empty() || (1..=search.found.len()).contains(wait_for) {
            Ok(search.found)
        } else if *wait_for > 0 && keys.iter().any(|key| self.port_of(key) == Some(&Port::Dead)) {
            let asker = search.lookup.asker;
            cx.log(
                Level::Error,
                format!("{asker} waited to meet a job that has ended without connecting"),
            );
            Err(Refusal::Unreachable)
        } else if !last {
            self.searches.insert(id, search);
            return;
        } else if *wait_for > 0 {
            Err(Refusal::Timeout)
        } else {
            Some(search.found).filter(|found| !found.is_empty()).ok_or(Refusal::NotFound)
        };
        cx.send(search.from, Message::Naming(Naming::Answer(search.ticket, outcome)));
    }

    pub fn ring(&mut self, cx: &mut Context, id: u64, timer: NameTimer) {
        let Some(search) = self.searches.get_mut(&id) else { return };
        match timer {
            NameTimer::GiveUp => self.settle(cx, id, true),
            NameTimer::Warn => {
                let (asker, keys) = (search.lookup.asker, &search.lookup.keys);
                let seconds = cx.options.stall_warning.as_secs_f64();
                let text =
                    format!("{asker} has waited {seconds} s for someone to publish {keys:?}");
                cx.log(Level::Warning, format!("{text}; the job goes on (see pmix.stall-warning)"));
            }
            NameTimer::Search => {
                search.wants_jobs = true;
                if !std::mem::replace(&mut self.listing_jobs, true) {
                    cx.emit(Effect::ListJobs);
                }
            }
        }
    }

    /// `leaders` are those of the user's other jobs.
    pub fn jobs_listed(&mut self, cx: &mut Context, leaders: Vec<Address>) {
        self.listing_jobs = false;
        let mut hopeless = Vec::new();
        for (&id, search) in self.searches.iter_mut().filter(|(_, search)| search.wants_jobs) {
            (search.wants_jobs, search.unanswered) = (false, leaders.len());
            let seek =
                Naming::Seek { search: id, lookup: search.lookup.clone(), node: search.from.node };
            cx.send_to_all(leaders.clone(), Message::Naming(seek));
            if search.lookup.wait_for > 0 {
                search.pause = (search.pause * 2).min(LONGEST_PAUSE);
                cx.after(search.pause, Timer::Name(id, NameTimer::Search));
            } else if leaders.is_empty() {
                hopeless.push(id);
            }
        }
        hopeless.into_iter().for_each(|id| self.settle(cx, id, true));
    }

    pub fn seek(
        &mut self,
        cx: &mut Context,
        from: Address,
        search: u64,
        lookup: &Lookup,
        node: u32,
    ) {
        let found = self.read(lookup, node);
        cx.send(from, Message::Naming(Naming::Sought { search, found }));
    }

    pub fn sought(&mut self, cx: &mut Context, from: Address, id: u64, found: Vec<Published>) {
        let Some(search) = self.searches.get_mut(&id) else { return };
        for name in &found {
            self.last_offer = Some(cx.now);
            if let Some(port) =
                name.text.clone().filter(|_| name.persistence != Persistence::FirstRead)
            {
                let before = self.ports.insert(port, Port::Stranger(from.job));
                if before != Some(Port::Stranger(from.job)) {
                    cx.emit(Effect::Watch(from.job));
                }
            }
        }
        search.add(found);
        search.unanswered = search.unanswered.saturating_sub(1);
        let last = search.lookup.wait_for == 0 && search.unanswered == 0;
        self.settle(cx, id, last);
    }

    pub fn expire(&mut self, proc: Proc) {
        self.remove(|name| name.publisher == proc && name.persistence == Persistence::Process);
        self.searches.retain(|_, search| search.lookup.asker != proc);
    }

    pub fn expect_child_at(&mut self, port: &str) {
        self.ports.insert(port.to_owned(), Port::Child);
    }

    /// Its parent may not have read the child's last name for one reading yet.
    pub fn child_ended(&mut self, cx: &mut Context, job: Namespace, port: Option<String>) {
        self.remove(|name| name.publisher.job == job && name.persistence != Persistence::FirstRead);
        self.searches.retain(|_, search| search.lookup.asker.job != job);
        self.ports.extend(port.map(|port| (port, Port::Dead)));
        self.settle_all(cx);
    }

    pub fn stranger_ended(&mut self, cx: &mut Context, job: JobId) {
        let ports = self.ports.values_mut().filter(|port| **port == Port::Stranger(job));
        ports.for_each(|port| *port = Port::Dead);
        self.settle_all(cx);
    }
}

impl Search {
    fn add(&mut self, names: Vec<Published>) {
        for name in names {
            if self.lookup.keys.extract_if(.., |key| *key == name.key).count() > 0 {
                self.found.push(name);
            }
        }
    }
}

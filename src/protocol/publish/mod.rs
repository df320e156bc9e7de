//! The name service. A job's leader keeps its names, and those of all the jobs that it spawns.
//!
//! A name that is not there is sought at the leaders of the user's other jobs. So there is no
//! daemon, names go when their job does, and only the user's own messages can reach them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lru::LruCache;
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::message::Message;
use super::name_store::{ACCEPT, NameStore, Stored, ports_in};
use super::timers::Timer;
use super::{Effect, Ticket, Time};
use crate::job::directory::{Lookup, NameRequest, Persistence, Published, Scope};
use crate::job::{Address, JobId, Level, Namespace, Proc, Refusal};

/// A lookup that waits asks the other jobs again and again, at intervals that double up to this.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A lookup that does not wait asks again after this, as a job that has not answered may have ended.
const FIRST_REMINDER: Duration = Duration::from_millis(100);

/// How many ports are remembered. For an older one, a wait does not end with the port's job.
const MAX_PORTS: usize = 1024;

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
        publisher: Option<Proc>,
    },
    Sought {
        search: u64,
        found: Vec<Stored>,
    },
    /// Names for one reading that came too late for their search.
    Unread(Vec<Stored>),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum NameTimer {
    Search,
    Warn,
    GiveUp,
}

pub struct Names {
    store: NameStore,
    searches: BTreeMap<u64, Search>,
    last_search: u64,
    /// Open MPI's two sides meet through names that start with a port, and wait ten minutes for
    /// them. Knowing whose a port is lets the wait end with that job.
    ports: LruCache<String, Port>,
    listing_jobs: bool,
    /// When a name for one reading was last published by a job that deals with strangers.
    pub last_offer: Option<Time>,
}

impl Default for Names {
    fn default() -> Self {
        Self {
            store: NameStore::default(),
            searches: BTreeMap::new(),
            last_search: 0,
            ports: LruCache::unbounded(),
            listing_jobs: false,
            last_offer: None,
        }
    }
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
    /// The leaders that owe a lookup that does not wait their answer, once they have been listed.
    unanswered: Option<BTreeSet<Address>>,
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
                let removed = self.store.remove(|name| name.publisher == publisher && named(name));
                if removed || keys.is_empty() { Ok(()) } else { Err(Refusal::NotFound) }
            }
        };
        cx.send(from, Message::Naming(Naming::Answer(ticket, outcome.map(|()| Vec::new()))));
        self.settle_all(cx);
    }

    fn publish(&mut self, cx: &Context, names: Vec<Published>, node: u32) -> Result<(), Refusal> {
        if names.iter().any(|name| name.persistence == Persistence::FirstRead) {
            self.last_offer = self.last_offer.and(Some(cx.now));
        }
        self.store.publish(names, node)
    }

    pub fn has_unread(&self) -> bool {
        self.store.has_unread()
    }

    fn port_of(&self, key: &str) -> Option<&Port> {
        ports_in(key).find_map(|port| self.ports.peek(port))
    }

    /// Returns what the port was taken for before.
    fn note_port(&mut self, port: String, whose: Port) -> Option<Port> {
        let before = self.ports.put(port, whose);
        if self.ports.len() > MAX_PORTS
            && let Some((oldest, Port::Dead)) = self.ports.pop_lru()
        {
            self.store.forget_port(&oldest);
        }
        before
    }

    pub fn awaits(&self, search: u64) -> bool {
        self.searches.contains_key(&search)
    }

    pub fn is_idle(&self) -> bool {
        self.searches.is_empty()
    }

    fn begin(&mut self, cx: &mut Context, from: Address, ticket: Ticket, lookup: Lookup) {
        self.last_search += 1;
        let (id, waits) = (self.last_search, lookup.wait_for > 0);
        let abroad = matches!(lookup.scope, Scope::Node | Scope::User)
            && lookup.keys.iter().any(|key| self.port_of(key) != Some(&Port::Child));
        let timeout = lookup.timeout;
        let search = Search {
            from,
            ticket,
            lookup,
            found: Vec::new(),
            pause: if waits { FIRST_PAUSE } else { FIRST_REMINDER },
            wants_jobs: false,
            unanswered: None,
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
        if let Some(timeout) = timeout {
            cx.after(timeout, Timer::Name(id, NameTimer::GiveUp));
        }
        cx.after(cx.options.stall_warning, Timer::Name(id, NameTimer::Warn));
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
        let publisher = self.store.publisher_for(&search.lookup);
        search.add(self.store.read(&search.lookup, search.from.node, publisher));
        let Lookup { keys, wait_for, .. } = &search.lookup;
        let paired = search.found.iter().any(|name| name.key.ends_with(ACCEPT));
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
        if paired {
            // The one who accepts may now read what this client has published.
            self.settle_all(cx);
        }
    }

    pub fn ring(&mut self, cx: &mut Context, id: u64, timer: NameTimer) {
        let Some(search) = self.searches.get_mut(&id) else { return };
        match timer {
            NameTimer::GiveUp if search.lookup.wait_for > 0 => self.settle(cx, id, true),
            NameTimer::GiveUp => {
                let text = format!(
                    "a lookup by {} timed out waiting for {}",
                    search.lookup.asker,
                    search.awaited()
                );
                cx.log(Level::Warning, text);
                self.refuse(cx, id, Refusal::Timeout);
            }
            NameTimer::Warn => {
                let (asker, seconds) =
                    (search.lookup.asker, cx.options.stall_warning.as_secs_f64());
                let text = format!("{asker} has waited {seconds} s for {}", search.awaited());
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
            let mut to = leaders.clone();
            if search.lookup.wait_for == 0 {
                to.retain(|leader| {
                    search.unanswered.as_ref().is_none_or(|owing| owing.contains(leader))
                });
                search.unanswered = Some(to.iter().copied().collect());
                if to.is_empty() {
                    hopeless.push(id);
                    continue;
                }
            }
            let (lookup, node) = (search.lookup.clone(), search.from.node);
            let publisher = self.store.publisher_for(&lookup);
            cx.send_to_all(
                to,
                Message::Naming(Naming::Seek { search: id, lookup, node, publisher }),
            );
            search.look_again(cx, id);
        }
        for id in hopeless {
            self.settle(cx, id, true);
        }
    }

    /// A lookup that waits tries again. Any other cannot know, and says so.
    pub fn jobs_not_listed(&mut self, cx: &mut Context, cause: &str) {
        self.listing_jobs = false;
        let mut refused = Vec::new();
        for (&id, search) in self.searches.iter_mut().filter(|(_, search)| search.wants_jobs) {
            if search.lookup.wait_for > 0 { search.look_again(cx, id) } else { refused.push(id) }
        }
        for id in refused {
            cx.log(
                Level::Error,
                format!("cannot look a name up in the user's other jobs: {cause}"),
            );
            self.refuse(cx, id, Refusal::Unreachable);
        }
    }

    fn refuse(&mut self, cx: &mut Context, id: u64, refusal: Refusal) {
        if let Some(search) = self.searches.remove(&id) {
            cx.send(search.from, Message::Naming(Naming::Answer(search.ticket, Err(refusal))));
        }
    }

    /// On behalf of another home.
    pub fn seek(&mut self, lookup: &Lookup, node: u32, publisher: Option<Proc>) -> Vec<Stored> {
        self.store.read(lookup, node, publisher)
    }

    pub fn take_back(&mut self, cx: &mut Context, unread: Vec<Stored>) {
        unread.into_iter().for_each(|name| self.store.keep(name));
        self.settle_all(cx);
    }

    pub fn sought(&mut self, cx: &mut Context, from: Address, id: u64, found: Vec<Stored>) {
        let wanted = self.searches.get(&id).map_or(&[][..], |search| &search.lookup.keys);
        let (found, mut unread): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|stored| wanted.contains(&stored.name.key));
        unread.retain(Stored::is_for_one_reading);
        if !unread.is_empty() {
            cx.send(from, Message::Naming(Naming::Unread(unread)));
        }
        for Stored { name, .. } in &found {
            self.last_offer = Some(cx.now);
            if let Some(port) = name.text.clone()
                && name.persistence != Persistence::FirstRead
                && self.note_port(port, Port::Stranger(from.job)) != Some(Port::Stranger(from.job))
            {
                cx.emit(Effect::Watch(from.job));
            }
        }
        let Some(search) = self.searches.get_mut(&id) else { return };
        search.add(found);
        let last =
            search.unanswered.as_mut().is_some_and(|owing| owing.remove(&from) && owing.is_empty());
        self.settle(cx, id, last);
    }

    pub fn expire(&mut self, proc: Proc) {
        self.store
            .remove(|name| name.publisher == proc && name.persistence == Persistence::Process);
        self.searches.retain(|_, search| search.lookup.asker != proc);
    }

    pub fn expect_child_at(&mut self, port: &str) {
        self.note_port(port.to_owned(), Port::Child);
    }

    /// Its parent may not have read the child's last name for one reading yet.
    pub fn child_ended(&mut self, cx: &mut Context, job: Namespace, port: Option<String>) {
        self.store
            .remove(|name| name.publisher.job == job && name.persistence != Persistence::FirstRead);
        self.searches.retain(|_, search| search.lookup.asker.job != job);
        if let Some(port) = port {
            self.note_port(port, Port::Dead);
        }
        self.settle_all(cx);
    }

    pub fn stranger_ended(&mut self, cx: &mut Context, job: JobId) {
        for (_, port) in self.ports.iter_mut().filter(|(_, port)| **port == Port::Stranger(job)) {
            *port = Port::Dead;
        }
        self.settle_all(cx);
    }
}

impl Search {
    fn look_again(&mut self, cx: &mut Context, id: u64) {
        (self.wants_jobs, self.pause) = (false, (self.pause * 2).min(LONGEST_PAUSE));
        cx.after(self.pause, Timer::Name(id, NameTimer::Search));
    }

    fn awaited(&self) -> String {
        let keys = &self.lookup.keys;
        if self.lookup.wait_for > 0 {
            return format!("someone to publish {keys:?}");
        }
        let mut silent = self.unanswered.iter().flatten().copied().map(Namespace::of_leader);
        match (silent.next(), silent.count()) {
            (None, _) => format!("the list of the jobs that may have published {keys:?}"),
            (Some(job), 0) => format!("job {job} to say if it has published {keys:?}"),
            (Some(job), more) => {
                format!("job {job} and {more} more to say if they have published {keys:?}")
            }
        }
    }

    fn add(&mut self, names: Vec<Stored>) {
        for Stored { name, .. } in names {
            if self.lookup.keys.extract_if(.., |key| *key == name.key).count() > 0 {
                self.found.push(name);
            }
        }
    }
}

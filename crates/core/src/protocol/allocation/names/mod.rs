//! `PMIx_Publish`, `PMIx_Lookup` and `PMIx_Unpublish`: `MPI_Publish_name` and its kin, and the way in
//! which the two sides of `MPI_Comm_spawn`, `MPI_Comm_connect` and `MPI_Comm_accept` find each other.
//!
//! A job's names are kept by its home, with those of all the jobs that it spawns.
//!
//! 1. The rank's node sends `Request` to the home, which sends `Answer`.
//! 2. If a looked-up name was not published in this job, the home first sends `RemoteLookup` to the
//!    homes of the user's other jobs, which send `RemoteNames`.
//! 3. A lookup that waits asks a job again only when that has sent `NamesChanged`.
//!
//! So there is no daemon, names go when their job does, and only the user's own jobs can read them.

mod messages;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lru::LruCache;

use crate::input::{Ticket, Time};
use crate::job::{Address, Endpoint, JobId, Level, Namespace, Proc};
use crate::protocol::engine::{Context, Deadlines, Effect};
use crate::requests::{Lookup, NameRequest, Persistence, Published, Refusal, Scope};
use messages::LookupId;
pub use messages::{NameAnswer, NamesMessage};
#[cfg(test)]
pub use store::sample_stored;
use store::{ACCEPT, NameStore, Stored, ports_in};

/// A lookup that waits lists the user's jobs again and again. The pause between two lists doubles from
/// `FIRST_PAUSE` up to `LONGEST_PAUSE`.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A lookup that does not wait asks again after this, as a job that has not answered may have ended.
const FIRST_REMINDER: Duration = Duration::from_millis(100);

/// How many ports' owners are remembered. A wait on an older port does not end when the port's job does.
const MAX_PORTS: usize = 1024;

/// The limit on `waiting_homes`, which would only grow, as homes that have ended never say so. At the
/// limit all are sent `NamesChanged` and dropped, and those that still run ask again.
const MAX_WAITING_HOMES: usize = 16_384;

pub struct NameService {
    store: NameStore,
    lookups: BTreeMap<LookupId, PendingLookup>,
    last_lookup: LookupId,
    /// Open MPI's two sides meet through names that start with a port, and wait ten minutes for
    /// them. Knowing whose a port is lets the wait end with that job.
    ports: LruCache<String, PortOwner>,
    listing_jobs: bool,
    /// The other homes that are owed a `NamesChanged`.
    waiting_homes: BTreeSet<Endpoint>,
    /// When this home last received another job's name, or published a read-once name after that. `None`
    /// until it has received one. See [`Self::needed_until`].
    last_offer: Option<Time>,
    timers: Deadlines<(LookupId, Timer)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    AskOtherJobs,
    StallWarning,
    Timeout,
}

#[derive(PartialEq)]
enum PortOwner {
    Child,
    OtherJob(JobId),
    Ended,
}

/// A lookup under way. Its keys are those not found yet.
struct PendingLookup {
    from: Endpoint,
    ticket: Ticket,
    lookup: Lookup,
    found: Vec<Published>,
    pause: Duration,
    wants_job_list: bool,
    /// For a lookup that does not wait: the homes that have yet to answer. `None` until the jobs are
    /// listed.
    unanswered: Option<BTreeSet<Endpoint>>,
    /// For a lookup that waits: the homes that have nothing more, and will send `NamesChanged` when they
    /// may have.
    exhausted: BTreeSet<Endpoint>,
}

impl Default for NameService {
    fn default() -> Self {
        Self {
            store: NameStore::default(),
            lookups: BTreeMap::new(),
            last_lookup: 0,
            ports: LruCache::unbounded(),
            listing_jobs: false,
            waiting_homes: BTreeSet::new(),
            last_offer: None,
            timers: Deadlines::default(),
        }
    }
}

impl NameService {
    pub fn on_message(&mut self, cx: &mut Context, from: Endpoint, message: NamesMessage) {
        match message {
            NamesMessage::Request { ticket, request } => self.on_request(cx, from, ticket, request),
            NamesMessage::RankExited { proc } => self.on_rank_exited(proc),
            NamesMessage::RemoteLookup { search, lookup, broker, publisher } => {
                let found = self.store.read(&lookup, broker, publisher);
                if lookup.wait_for > 0 {
                    self.tell_of_next_change(cx, from);
                }
                cx.send(from, NamesMessage::RemoteNames { search, found });
            }
            NamesMessage::RemoteNames { search, found } => {
                self.on_remote_names(cx, from, search, found)
            }
            NamesMessage::NamesChanged {} => {
                self.lookups.values_mut().for_each(|search| _ = search.exhausted.remove(&from))
            }
            NamesMessage::Unread { names } => self.on_unread(cx, names),
        }
    }

    fn on_request(
        &mut self,
        cx: &mut Context,
        from: Endpoint,
        ticket: Ticket,
        request: NameRequest,
    ) {
        let outcome = match request {
            NameRequest::Lookup(lookup) => return self.begin_lookup(cx, from, ticket, lookup),
            NameRequest::Publish(names) => {
                if names.iter().any(|name| name.persistence == Persistence::FirstRead) {
                    self.last_offer = self.last_offer.and(Some(cx.now));
                }
                self.tell_waiting_homes(cx);
                self.store.publish(names, from.broker())
            }
            NameRequest::Unpublish { publisher, keys } => {
                let named = |name: &Published| keys.is_empty() || keys.contains(&name.key);
                let removed = self.store.remove(|name| name.publisher == publisher && named(name));
                if removed || keys.is_empty() { Ok(()) } else { Err(Refusal::NotFound) }
            }
        };
        cx.send(from, NameAnswer::Answer { ticket, found: outcome.map(|()| Vec::new()) });
        self.retry_all(cx);
    }

    fn begin_lookup(&mut self, cx: &mut Context, from: Endpoint, ticket: Ticket, lookup: Lookup) {
        self.last_lookup += 1;
        let (id, waits) = (self.last_lookup, lookup.wait_for > 0);
        let asks_other_jobs = matches!(lookup.scope, Scope::Node | Scope::User)
            && lookup.keys.iter().any(|key| self.owner_of(key) != Some(&PortOwner::Child));
        if asks_other_jobs {
            self.timers
                .set((id, Timer::AskOtherJobs), if waits { cx.after(FIRST_PAUSE) } else { cx.now });
        }
        if let Some(timeout) = lookup.timeout {
            self.timers.set((id, Timer::Timeout), cx.after(timeout));
        }
        self.timers.set((id, Timer::StallWarning), cx.after(cx.spec.options.stall_warning));
        let pause = if waits { FIRST_PAUSE } else { FIRST_REMINDER };
        let search = PendingLookup {
            from,
            ticket,
            lookup,
            found: Vec::new(),
            pause,
            wants_job_list: false,
            unanswered: None,
            exhausted: BTreeSet::new(),
        };
        self.lookups.insert(id, search);
        self.try_to_answer(cx, id, !waits && !asks_other_jobs);
    }

    fn tell_of_next_change(&mut self, cx: &mut Context, home: Endpoint) {
        if self.waiting_homes.len() >= MAX_WAITING_HOMES {
            self.tell_waiting_homes(cx);
        }
        self.waiting_homes.insert(home);
    }

    fn tell_waiting_homes(&mut self, cx: &mut Context) {
        let homes = std::mem::take(&mut self.waiting_homes);
        cx.send_to_all(homes.into_iter().collect(), NamesMessage::NamesChanged {});
    }

    fn retry_all(&mut self, cx: &mut Context) {
        for id in self.lookups.keys().copied().collect::<Vec<_>>() {
            self.try_to_answer(cx, id, false);
        }
    }

    /// Answers a lookup if it has what it needs, or can get no more, as at its `last_try`.
    fn try_to_answer(&mut self, cx: &mut Context, id: LookupId, last_try: bool) {
        let Some(search) = self.lookups.get_mut(&id) else { return };
        let publisher = self.store.publisher_for(&search.lookup);
        search.add(self.store.read(&search.lookup, search.from.broker(), publisher));
        let PendingLookup { lookup: Lookup { asker, keys, wait_for, .. }, found, .. } =
            &self.lookups[&id];
        let paired = found.iter().any(|name| name.key.ends_with(ACCEPT));
        let outcome = if keys.is_empty() || (1..=found.len()).contains(wait_for) {
            Ok(())
        } else if *wait_for > 0
            && keys.iter().any(|key| self.owner_of(key) == Some(&PortOwner::Ended))
        {
            let text = format!("{asker} waited to connect to a job that has ended");
            cx.log(Level::Error, text);
            Err(Refusal::Unreachable)
        } else if !last_try {
            return;
        } else if *wait_for > 0 {
            Err(Refusal::Timeout)
        } else if found.is_empty() {
            Err(Refusal::NotFound)
        } else {
            Ok(())
        };
        self.answer(cx, id, outcome);
        if paired {
            // The rank that accepts may now read what this client has published.
            self.retry_all(cx);
        }
    }

    fn answer(&mut self, cx: &mut Context, id: LookupId, outcome: Result<(), Refusal>) {
        if let Some(PendingLookup { from, ticket, found, .. }) = self.end_lookup(id) {
            cx.send(from, NameAnswer::Answer { ticket, found: outcome.map(|()| found) });
        }
    }

    fn end_lookup(&mut self, id: LookupId) -> Option<PendingLookup> {
        for timer in [Timer::AskOtherJobs, Timer::StallWarning, Timer::Timeout] {
            self.timers.cancel((id, timer));
        }
        self.lookups.remove(&id)
    }

    fn end_lookups_of(&mut self, is_gone: impl Fn(Proc) -> bool) {
        for id in self.lookups_where(|search| is_gone(search.lookup.asker)) {
            self.end_lookup(id);
        }
    }

    fn lookups_where(&self, matches: impl Fn(&PendingLookup) -> bool) -> Vec<LookupId> {
        self.lookups.iter().filter(|(_, search)| matches(search)).map(|(&id, _)| id).collect()
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        while let Some((id, timer)) = self.timers.pop_due(cx.now) {
            let Some(search) = self.lookups.get_mut(&id) else { continue };
            let asker = search.lookup.asker;
            match timer {
                Timer::Timeout if search.lookup.wait_for > 0 => self.try_to_answer(cx, id, true),
                Timer::Timeout => {
                    let text =
                        format!("a lookup by {asker} timed out waiting for {}", search.awaited());
                    cx.log(Level::Warning, text);
                    self.answer(cx, id, Err(Refusal::Timeout));
                }
                Timer::StallWarning => {
                    let seconds = cx.spec.options.stall_warning.as_secs_f64();
                    let awaited = search.awaited();
                    cx.warn_of_stall(format!("{asker} has waited {seconds} s for {awaited}"));
                }
                Timer::AskOtherJobs => {
                    search.wants_job_list = true;
                    if !std::mem::replace(&mut self.listing_jobs, true) {
                        cx.emit(Effect::ListJobs);
                    }
                }
            }
        }
    }

    /// `homes` are the leaders of the user's other jobs.
    pub fn on_jobs_listed(&mut self, cx: &mut Context, homes: &[Address]) {
        self.listing_jobs = false;
        // Lookups at the longest pause take any list that comes. They thus fall into step, and together
        // need only one list a second.
        let takes_list =
            |search: &PendingLookup| search.wants_job_list || search.pause == LONGEST_PAUSE;
        for id in self.lookups_where(takes_list) {
            let Some(search) = self.lookups.get_mut(&id) else { continue };
            let publisher = self.store.publisher_for(&search.lookup);
            let mut to: Vec<_> = homes.iter().copied().map(Endpoint::home).collect();
            // The publisher that a lookup accepts changes when a client reads `PORT:accept`, so that
            // client's home is asked again even if it had nothing before.
            let is_partner = |home: &Endpoint| {
                publisher.is_some_and(|publisher| Endpoint::home(publisher.job.home) == *home)
            };
            let exhausted = std::mem::take(&mut search.exhausted);
            search.exhausted =
                to.extract_if(.., |home| exhausted.contains(home) && !is_partner(home)).collect();
            if search.lookup.wait_for == 0 {
                to.retain(|home| {
                    search.unanswered.as_ref().is_none_or(|owing| owing.contains(home))
                });
                search.unanswered = Some(to.iter().copied().collect());
                if to.is_empty() {
                    self.try_to_answer(cx, id, true);
                    continue;
                }
            }
            let (lookup, broker) = (search.lookup.clone(), search.from.broker());
            let message = NamesMessage::RemoteLookup { search: id, lookup, broker, publisher };
            cx.send_to_all(to, message);
            self.timers.set((id, Timer::AskOtherJobs), cx.after(search.next_pause()));
        }
    }

    /// The user's jobs could not be listed. A lookup that waits tries again later. Any other fails with
    /// `Unreachable`, as it cannot tell whether the name exists.
    pub fn on_jobs_not_listed(&mut self, cx: &mut Context, cause: &str) {
        self.listing_jobs = false;
        for id in self.lookups_where(|search| search.wants_job_list) {
            if let Some(search) = self.lookups.get_mut(&id)
                && search.lookup.wait_for > 0
            {
                self.timers.set((id, Timer::AskOtherJobs), cx.after(search.next_pause()));
            } else {
                let text = format!("cannot look a name up in the user's other jobs: {cause}");
                cx.log(Level::Error, text);
                self.answer(cx, id, Err(Refusal::Unreachable));
            }
        }
    }

    fn on_remote_names(
        &mut self,
        cx: &mut Context,
        from: Endpoint,
        id: LookupId,
        found: Vec<Stored>,
    ) {
        let wanted = self.lookups.get(&id).map_or(&[][..], |search| &search.lookup.keys);
        let (found, mut unread): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|stored| wanted.contains(&stored.name.key));
        unread.retain(Stored::is_read_once);
        if !unread.is_empty() {
            cx.send(from, NamesMessage::Unread { names: unread });
        }
        for Stored { name, .. } in &found {
            self.last_offer = Some(cx.now);
            if let Some(port) = name.text.clone()
                && name.persistence != Persistence::FirstRead
                && self.note_port(port, PortOwner::OtherJob(from.job.id))
                    != Some(PortOwner::OtherJob(from.job.id))
            {
                cx.watch(from.job.id);
            }
        }
        let Some(search) = self.lookups.get_mut(&id) else { return };
        search.add(found);
        if search.lookup.wait_for > 0 {
            search.exhausted.insert(from);
        }
        let was_last =
            search.unanswered.as_mut().is_some_and(|owing| owing.remove(&from) && owing.is_empty());
        self.try_to_answer(cx, id, was_last);
    }

    fn on_unread(&mut self, cx: &mut Context, names: Vec<Stored>) {
        for name in names {
            self.store.keep(name);
        }
        self.tell_waiting_homes(cx);
        self.retry_all(cx);
    }

    fn on_rank_exited(&mut self, proc: Proc) {
        self.store
            .remove(|name| name.publisher == proc && name.persistence == Persistence::Process);
        self.end_lookups_of(|asker| asker == proc);
    }

    /// Until when the job's nodes should stay after its ranks have ended. Another job may still need a
    /// read-once name from here to finish connecting, and be pausing between two lookups.
    pub fn needed_until(&self, cx: &Context) -> Time {
        match self.last_offer {
            Some(offered) if self.store.has_unread() => offered + 2 * LONGEST_PAUSE,
            _ => cx.now,
        }
    }

    fn owner_of(&self, key: &str) -> Option<&PortOwner> {
        ports_in(key).find_map(|port| self.ports.peek(port))
    }

    /// Records a port's owner, and returns the previous one.
    fn note_port(&mut self, port: String, owner: PortOwner) -> Option<PortOwner> {
        let before = self.ports.put(port, owner);
        if self.ports.len() > MAX_PORTS
            && let Some((oldest, PortOwner::Ended)) = self.ports.pop_lru()
        {
            self.store.forget_port(&oldest);
        }
        before
    }

    pub fn expect_child_at(&mut self, port: &str) {
        self.note_port(port.to_owned(), PortOwner::Child);
    }

    /// Drops the names and lookups of a child that has ended. Its read-once names stay, as its parent may
    /// not have read the last one yet.
    pub fn on_child_ended(&mut self, cx: &mut Context, job: Namespace, port: Option<String>) {
        self.store
            .remove(|name| name.publisher.job == job && name.persistence != Persistence::FirstRead);
        self.end_lookups_of(|asker| asker.job == job);
        if let Some(port) = port {
            self.note_port(port, PortOwner::Ended);
        }
        self.retry_all(cx);
    }

    pub fn on_other_job_ended(&mut self, cx: &mut Context, job: JobId) {
        for (_, owner) in
            self.ports.iter_mut().filter(|(_, owner)| **owner == PortOwner::OtherJob(job))
        {
            *owner = PortOwner::Ended;
        }
        self.retry_all(cx);
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn is_idle(&self) -> bool {
        self.lookups.is_empty() && self.deadline().is_none()
    }
}

impl PendingLookup {
    fn next_pause(&mut self) -> Duration {
        (self.wants_job_list, self.pause) = (false, (self.pause * 2).min(LONGEST_PAUSE));
        self.pause
    }

    fn awaited(&self) -> String {
        let keys = &self.lookup.keys;
        if self.lookup.wait_for > 0 {
            return format!("someone to publish {keys:?}");
        }
        let homes = self.unanswered.iter().flatten();
        let mut silent = homes.map(|home| Namespace::of_leader(home.address()));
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

//! The names that one home keeps, and who may read each.
//!
//! A "read-once" name (`Persistence::FirstRead`) is removed by the first lookup that finds it. Open MPI's
//! accept and connect exchange such names: first `PORT:accept` and `PORT:connect`, then others that start
//! with the port. Nothing in these tells one client from another, so the client that reads `PORT:accept`
//! becomes the publisher's partner, and the publisher exchanges names only with it.

use std::collections::BTreeMap;

use lru::LruCache;
use serde::{Deserialize, Serialize};

use crate::job::{BrokerRank, Proc};
use crate::requests::{Lookup, Persistence, Published, Refusal, Scope};

pub const ACCEPT: &str = ":accept";
const CONNECT: &str = ":connect";

/// How many partners are remembered. Closing a port tells the host nothing, so the oldest are dropped.
const MAX_PARTNERS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    pub name: Published,
    /// Where the publisher runs.
    broker: BrokerRank,
    /// The only process that may read it.
    reader: Option<Proc>,
}

pub struct NameStore {
    names: BTreeMap<String, Vec<Stored>>,
    /// The client of each accepting process and port. Until a client comes, the process is its own
    /// partner, so that nobody else reads the names that it publishes for the port.
    partners: LruCache<(Proc, String), Proc>,
}

impl Default for NameStore {
    fn default() -> Self {
        Self { names: BTreeMap::new(), partners: LruCache::unbounded() }
    }
}

/// The ports that a key may belong to.
pub fn ports_in(key: &str) -> impl Iterator<Item = &str> {
    key.match_indices(':').map(|(end, _)| &key[..end])
}

impl Stored {
    pub fn is_read_once(&self) -> bool {
        self.name.persistence == Persistence::FirstRead
    }

    fn port_before(&self, suffix: &str) -> Option<&str> {
        if self.is_read_once() { self.name.key.strip_suffix(suffix) } else { None }
    }

    fn shares(&self, scope: Scope, proc: Proc, broker: BrokerRank) -> bool {
        match scope {
            Scope::Process => self.name.publisher == proc,
            Scope::Node => self.broker == broker,
            Scope::Job => self.name.publisher.job == proc.job,
            Scope::User => true,
        }
    }

    fn clashes_with(&self, new: &Self) -> bool {
        let scope =
            if new.port_before(CONNECT).is_some() { Scope::Process } else { new.name.scope };
        (self.name.scope, self.reader) == (new.name.scope, new.reader)
            && self.shares(scope, new.name.publisher, new.broker)
    }
}

impl NameStore {
    /// Keeps all of the names, or none.
    pub fn publish(&mut self, names: Vec<Published>, broker: BrokerRank) -> Result<(), Refusal> {
        let address = |name| {
            let mut new = Stored { name, broker, reader: None };
            if new.is_read_once() && new.port_before(ACCEPT).is_none() {
                new.reader = self.partner(new.name.publisher, &new.name.key);
            }
            new
        };
        let names: Vec<_> = names.into_iter().map(address).collect();
        let taken = |new: &Stored| {
            self.names.get(&new.name.key).into_iter().flatten().any(|old| old.clashes_with(new))
        };
        if names.iter().any(taken) {
            return Err(Refusal::Exists);
        }
        for name in names {
            self.keep(name);
        }
        Ok(())
    }

    pub fn keep(&mut self, stored: Stored) {
        self.pair(&stored, stored.name.publisher);
        self.names.entry(stored.name.key.clone()).or_default().push(stored);
    }

    fn pair(&mut self, stored: &Stored, partner: Proc) {
        if let Some(port) = stored.port_before(ACCEPT) {
            self.partners.put((stored.name.publisher, port.to_owned()), partner);
            if self.partners.len() > MAX_PARTNERS {
                self.partners.pop_lru();
            }
        }
    }

    fn partner(&self, proc: Proc, key: &str) -> Option<Proc> {
        ports_in(key).find_map(|port| self.partners.peek(&(proc, port.to_owned())).copied())
    }

    /// The only publisher whose names a lookup may get, if there is such a limit: a process that looks up
    /// `PORT:connect` must get its partner's. The asker must be one of this home's own processes.
    pub fn publisher_for(&self, lookup: &Lookup) -> Option<Proc> {
        let [key] = &lookup.keys[..] else { return None };
        if key.ends_with(CONNECT) { self.partner(lookup.asker, key) } else { None }
    }

    /// The match with the narrowest scope for each key. A read-once name is removed.
    pub fn read(
        &mut self,
        lookup: &Lookup,
        broker: BrokerRank,
        publisher: Option<Proc>,
    ) -> Vec<Stored> {
        let visible = |stored: &Stored| {
            stored.shares(stored.name.scope, lookup.asker, broker)
                && stored.shares(lookup.scope, lookup.asker, broker)
                && stored.reader.is_none_or(|reader| reader == lookup.asker)
                && publisher.is_none_or(|publisher| publisher == stored.name.publisher)
        };
        let read_one = |key: &String| {
            let names = self.names.get_mut(key)?;
            let matches = names.iter().enumerate().filter(|(_, stored)| visible(stored));
            let (place, stored) = matches.min_by_key(|(_, stored)| stored.name.scope)?;
            let stored = if stored.is_read_once() { names.remove(place) } else { stored.clone() };
            if names.is_empty() {
                self.names.remove(key);
            }
            self.pair(&stored, lookup.asker);
            Some(stored)
        };
        lookup.keys.iter().filter_map(read_one).collect()
    }

    /// Removes the names that are `doomed`, and returns whether there were any.
    pub fn remove(&mut self, doomed: impl Fn(&Published) -> bool) -> bool {
        let mut removed = false;
        self.names.retain(|_, names| {
            removed |= names.extract_if(.., |stored| doomed(&stored.name)).count() > 0;
            !names.is_empty()
        });
        removed
    }

    /// Drops the read-once names of a port, which a connect that never took place has left behind.
    pub fn forget_port(&mut self, port: &str) {
        self.remove(|name| {
            name.persistence == Persistence::FirstRead && ports_in(&name.key).any(|own| own == port)
        });
    }

    pub fn has_unread(&self) -> bool {
        self.names.values().flatten().any(Stored::is_read_once)
    }
}

#[cfg(test)]
pub fn sample_stored(publisher: Proc) -> Stored {
    let (key, packed, text) = ("k".into(), "v".into(), Some("t".into()));
    let name = Published {
        key,
        packed,
        text,
        publisher,
        scope: Scope::Job,
        persistence: Persistence::Process,
    };
    Stored { name, broker: BrokerRank(2), reader: None }
}

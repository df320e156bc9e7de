//! What the clients ask, and when libpmix may learn that one has left.
//!
//! libpmix's `lost_connection` (through 6.1) takes a rank out of every collective under way, and
//! drops the gets that wait for it, even if the rank has finalized and will connect again. So the
//! end of a connection is "parked": for good if the rank failed, and else until nobody waits for it.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::ptr;

use flux_pmix_libpmix::Version;

use super::connection::{Connection, Received, State};
use super::libevent::Event;
use super::{Reported, requests, warn_unobserved};
use crate::job::{Proc, Rank, Wait};
use crate::pmix::Library;
use crate::pmix::completion::ignore;
use crate::pmix::upcalls::{Upcall, post};

#[derive(Default)]
pub struct Observer {
    connections: BTreeMap<RawFd, Connection>,
    observing: bool,
    fault_tolerant: bool,
    /// Whether the host knows that ranks are waiting, and so will keep asking.
    announced: bool,
    /// The parked connections of ranks that had finalized.
    to_release: Vec<(RawFd, Proc)>,
    /// The ranks' requests for fences, less libpmix's upcalls for them.
    unreported_fences: u64,
}

impl Observer {
    pub fn new(observing: bool, fault_tolerant: bool) -> Self {
        Self { observing, fault_tolerant, ..Self::default() }
    }

    pub fn is_observing(&self) -> bool {
        self.observing
    }

    pub fn knows(&self, descriptor: RawFd) -> bool {
        self.connections.contains_key(&descriptor)
    }

    fn observed(&mut self, descriptor: RawFd) -> Option<&mut Connection> {
        if self.observing { self.connections.get_mut(&descriptor) } else { None }
    }

    pub fn accepted(&mut self, descriptor: RawFd) {
        self.connections.insert(descriptor, Connection::default());
    }

    pub fn greeted(&mut self, descriptor: RawFd, bytes: &mut [u8]) {
        if let Some(connection) = self.connections.get_mut(&descriptor) {
            connection.greeted(bytes);
        }
    }

    pub fn watched(&mut self, descriptor: RawFd, event: Event, for_reading: bool) {
        match self.connections.get_mut(&descriptor) {
            Some(connection) if for_reading => connection.read_event = Some(event),
            Some(connection) => connection.write_event = Some(event),
            None => {}
        }
    }

    /// Returns whether the bytes should be acknowledged at once, as no answer may follow.
    pub fn received(&mut self, descriptor: RawFd, bytes: &[u8]) -> bool {
        let Some(connection) = self.observed(descriptor) else { return self.knows(descriptor) };
        let Some(request) = connection.received(bytes) else { return false };
        self.unreported_fences += u64::from(request == Received::Fence);
        if request != Received::NoWait && !std::mem::replace(&mut self.announced, true) {
            post(Upcall::Waiting);
        }
        request == Received::NoWait
    }

    pub fn answered(&mut self, descriptor: RawFd, header: &[u8]) {
        if let (Some(connection), Some((tag, _))) =
            (self.observed(descriptor), requests::header(header))
            && connection.waits.remove(&tag).is_some()
        {
            self.release_unawaited();
        }
    }

    /// Returns whether libpmix is not to learn of that now.
    pub fn closed_by_client(&mut self, descriptor: RawFd) -> bool {
        let Some(connection) = self.observed(descriptor) else { return false };
        connection.end();
        let (Some(proc), dropped) = (connection.proc, connection.state == State::Dropped) else {
            return false;
        };
        if dropped && self.fault_tolerant {
            forget(proc);
            return false;
        }
        if !dropped && !is_awaited(&self.connections, proc) {
            return false;
        }
        let Some(Connection { read_event: Some(event), .. }) = self.connections.get(&descriptor)
        else {
            return false;
        };
        event.suspend();
        if !dropped {
            self.to_release.push((descriptor, proc));
        }
        true
    }

    /// libpmix then reads the end of each again, which [`Self::closed_by_client`] decides anew.
    fn release_unawaited(&mut self) {
        let connections = &self.connections;
        for (descriptor, _) in
            self.to_release.extract_if(.., |(_, proc)| !is_awaited(connections, *proc))
        {
            if let Some(Connection { read_event: Some(event), .. }) = connections.get(&descriptor) {
                event.trigger_read();
            }
        }
    }

    /// libpmix's `remove_client` (through 6.1) closes a socket before it deletes its events, and
    /// libevent then complains of a bad file descriptor.
    pub fn closing(&mut self, descriptor: RawFd) {
        let Some(connection) = self.connections.remove(&descriptor) else { return };
        self.to_release.retain(|&(parked, _)| parked != descriptor);
        for event in [connection.read_event, connection.write_event].into_iter().flatten() {
            event.suspend();
        }
    }

    pub fn rank_ended(&mut self, rank: Rank) {
        for connection in self.connections.values_mut() {
            if self.observing && connection.proc.is_some_and(|proc| proc.rank == rank) {
                connection.end();
            }
        }
    }

    pub fn waits(&mut self) -> Vec<Wait> {
        let mut waits = Vec::new();
        for connection in self.connections.values() {
            for (since, awaited) in connection.waits.values() {
                if let (Some(Proc { rank, .. }), Some(what)) = (connection.proc, awaited) {
                    waits.push(Wait { rank, age: since.elapsed(), what: what.clone() });
                }
            }
        }
        self.announced = !waits.is_empty();
        waits
    }

    pub fn client_versions(&self) -> Vec<Version> {
        let open = self.connections.values().filter(|connection| connection.state == State::Open);
        open.filter_map(|connection| connection.version).collect()
    }

    /// Stops observing unless what libpmix reports has been seen.
    pub fn check(&mut self, reported: Reported) {
        if self.observing && !self.has_seen(reported) {
            self.observing = false;
            self.connections.values_mut().for_each(|connection| connection.waits.clear());
            self.release_unawaited();
            warn_unobserved(match reported {
                Reported::Connect(_) => "a connection went unseen",
                Reported::Fence => "a fence went unseen",
                Reported::Finalize(_) => "a PMIx_Finalize went unseen",
            });
        }
    }

    fn has_seen(&mut self, reported: Reported) -> bool {
        let mut connections = self.connections.values_mut();
        match reported {
            Reported::Connect(proc) => connections
                .any(|own| own.proc == Some(proc) && !std::mem::replace(&mut own.confirmed, true)),
            // A rank that has connected as a tool finalizes with no connection that we follow.
            Reported::Finalize(proc) => {
                let states: Vec<_> =
                    connections.filter(|own| own.proc == Some(proc)).map(|own| own.state).collect();
                states.is_empty() || states.iter().any(|&state| state != State::Open)
            }
            Reported::Fence => {
                let seen = self.unreported_fences > 0;
                self.unreported_fences = self.unreported_fences.saturating_sub(1);
                seen
            }
        }
    }
}

fn is_awaited(connections: &BTreeMap<RawFd, Connection>, proc: Proc) -> bool {
    connections.values().any(|connection| connection.may_await(proc))
}

/// Has later collectives that list a dead rank go on without it. This runs just after libpmix has
/// seen the connection end, as it must, or collectives of the whole job would wait for the rank.
fn forget(proc: Proc) {
    if let Some(library) = Library::loaded() {
        // SAFETY: libpmix copies the process, and with a callback the call does not block.
        unsafe {
            (library.api.PMIx_server_deregister_client)(&proc.into(), Some(ignore), ptr::null_mut())
        };
    }
}

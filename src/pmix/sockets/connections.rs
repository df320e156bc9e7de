//! What is known of each client's connection, from the bytes that pass over it.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::os::fd::RawFd;
use std::time::Instant;

use nix::unistd::{getegid, geteuid};

use super::requests::{self, COMMAND_BYTES, HEADER_BYTES};
use crate::job::{Awaited, Kind, Proc, Rank, Wait};
use crate::pmix::upcalls::{Upcall, post};
use flux_pmix_libpmix::Version;

#[derive(Default)]
pub struct Connections {
    pub by_descriptor: BTreeMap<RawFd, Connection>,
    /// Whether the host knows that ranks are waiting, and so will keep asking.
    announced: bool,
}

#[derive(Default)]
pub struct Connection {
    /// `None` for a tool.
    pub proc: Option<Proc>,
    pub version: Option<Version>,
    pub state: State,
    /// The client is gone, and libpmix is not to know.
    pub parked: bool,
    /// The header and what matters of the body of the request that is coming in.
    partial: Vec<u8>,
    received: usize,
    waits: HashMap<u32, (Instant, Awaited)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Open,
    Finalized,
    /// It ended without finalizing, and the host has been told.
    Dropped,
}

impl Connections {
    /// Notes who has connected. The kernel has vouched for the user, so the rank's own claim is
    /// replaced: in a user namespace it would be wrong, and libpmix deadlocks when it refuses one.
    pub fn greeted(&mut self, descriptor: RawFd, bytes: &mut [u8]) {
        let Some(connection) = self.by_descriptor.get_mut(&descriptor) else { return };
        let Some(greeting) = requests::greeting(bytes) else { return };
        (connection.proc, connection.version) = (Some(greeting.proc), greeting.version);
        let owner = [geteuid().as_raw(), getegid().as_raw()].map(u32::to_ne_bytes).concat();
        if greeting.credential.len() == owner.len() {
            bytes[greeting.credential].copy_from_slice(&owner);
        }
    }

    /// libpmix reads a header, then exactly its body, so `bytes` never span two requests.
    /// Returns whether they complete a request to which no answer may come.
    pub fn received(&mut self, descriptor: RawFd, bytes: &[u8]) -> bool {
        let blocks = self.by_descriptor.get_mut(&descriptor).and_then(|own| own.received(bytes));
        if blocks == Some(true) && !std::mem::replace(&mut self.announced, true) {
            post(Upcall::Waiting);
        }
        blocks == Some(false)
    }

    pub fn rank_ended(&mut self, rank: Rank) {
        let connections = self.by_descriptor.values_mut();
        connections
            .filter(|c| c.proc.is_some_and(|proc| proc.rank == rank))
            .for_each(Connection::end);
    }

    pub fn in_collective(&self) -> bool {
        self.by_descriptor.values().any(|connection| connection.collective().is_some())
    }

    pub fn waits(&mut self) -> Vec<Wait> {
        let mut waits = Vec::new();
        for connection in self.by_descriptor.values() {
            let Some(Proc { rank, .. }) = connection.proc else { continue };
            let own = connection.waits.values();
            waits.extend(own.map(|(since, what)| Wait {
                rank,
                age: since.elapsed(),
                what: what.clone(),
            }));
        }
        self.announced = !waits.is_empty();
        waits
    }
}

impl Connection {
    /// If this completes a request, returns whether that may block.
    fn received(&mut self, bytes: &[u8]) -> Option<bool> {
        let matters = |partial: &[u8]| partial.get(HEADER_BYTES..).is_some_and(requests::may_block);
        let start = (HEADER_BYTES + COMMAND_BYTES).saturating_sub(self.received).min(bytes.len());
        self.partial.extend(&bytes[..start]);
        if matters(&self.partial) {
            self.partial.extend(&bytes[start..]);
        }
        self.received += bytes.len();
        let (tag, length) = requests::header(&self.partial)?;
        if self.received < HEADER_BYTES + length {
            return None;
        }
        let body = &self.partial[HEADER_BYTES..];
        if requests::is_finalize(body) && self.state == State::Open {
            self.state = State::Finalized;
        }
        let awaited = requests::awaited(body).filter(|_| matters(&self.partial));
        (self.partial, self.received) = (Vec::new(), 0);
        let blocks = awaited.is_some() && self.state == State::Open;
        self.waits
            .extend(awaited.filter(|_| blocks).map(|awaited| (tag, (Instant::now(), awaited))));
        Some(blocks)
    }

    pub fn answered(&mut self, header: &[u8]) {
        if let Some((tag, _)) = requests::header(header) {
            self.waits.remove(&tag);
        }
    }

    pub fn end(&mut self) {
        if let (Some(proc), State::Open) = (self.proc, self.state) {
            self.state = State::Dropped;
            post(Upcall::Dropped(proc.rank, self.collective().cloned()));
        }
        self.waits.clear();
    }

    fn collective(&self) -> Option<&Kind> {
        self.waits.values().find_map(|(_, awaited)| match awaited {
            Awaited::Collective(collective) => Some(&collective.kind),
            Awaited::Get(_) => None,
        })
    }
}

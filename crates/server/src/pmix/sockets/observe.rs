//! What the clients ask, and when libpmix may learn that one has left. This only decides: it makes
//! no call, and leaves [`Action`]s for the hook to carry out.
//!
//! When a connection ends, libpmix takes its rank out of every collective under way and drops the
//! gets that wait for it, even if the rank has finalized and will connect again
//! (`Quirk::CompletesWithoutLostRank`). So libpmix is kept from reading the end, which "parks" the
//! connection: for good if the rank has failed, and else until nobody waits for it.
#![forbid(unsafe_code)]

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;

use flux_pmix_core::exchange::{Awaited, Collective, Kind, Members, Wait};
use flux_pmix_core::job::{Namespace, Proc};
use flux_pmix_libpmix::Version;
use flux_pmix_libpmix::sys::PMIX_ERR_TIMEOUT;

use super::connection::{Connection, Received, State, Unanswered};
use super::requests;

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Some rank of this job has begun to wait.
    ReportWaiting(Namespace),
    /// A connection has ended without finalizing, during this collective if any.
    ReportDropped(Proc, Option<Kind>),
    /// A connect or disconnect of several jobs has succeeded. It had no upcall if all were local ranks.
    ReportCompleted(Collective),
    Park(RawFd),
    /// Let libpmix read a parked connection again, and so find that it has ended.
    Unpark(RawFd),
    /// A fault-tolerant job goes on without this rank.
    Deregister(Proc),
    WarnOfMismatch(&'static str),
}

/// What an upcall says has happened, and so must have been observed.
#[derive(Clone, Copy, Debug)]
pub enum Reported<'a> {
    Connect(Proc),
    Fence(&'a Members),
    Finalize(Proc),
}

#[derive(Default)]
pub struct Observer {
    connections: BTreeMap<RawFd, Connection>,
    observing: bool,
    fault_tolerant: bool,
    /// The jobs for which `ReportWaiting` has been given. The host keeps asking about their waits, so it
    /// needs no further report.
    announced: BTreeSet<Namespace>,
    /// The parked connections of ranks that had finalized.
    to_release: Vec<(RawFd, Proc)>,
    /// The fences that the host has yet to answer.
    with_host: Vec<Members>,
    actions: Vec<Action>,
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

    pub fn accepted(&mut self, descriptor: RawFd) {
        self.connections.insert(descriptor, Connection::default());
    }

    pub fn greeted(&mut self, descriptor: RawFd, bytes: &mut [u8]) {
        if let Some(connection) = self.connections.get_mut(&descriptor) {
            connection.greeted(bytes);
            // The PMIx 3 within Open MPI 4 packs its requests in another way, which is no cause for alarm.
            if connection.version.is_some_and(|(major, ..)| major < 4) {
                self.stop_observing();
            }
        }
    }

    /// The event through which libpmix reads the connection is known now.
    pub fn can_park(&mut self, descriptor: RawFd) {
        if let Some(connection) = self.connections.get_mut(&descriptor) {
            connection.can_park = true;
        }
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn received(&mut self, descriptor: RawFd, bytes: &[u8]) -> Received {
        let Some(connection) = self.connections.get_mut(&descriptor) else {
            return Received::default();
        };
        let received = connection.received(bytes).unwrap_or_default();
        if !self.observing {
            // Requests are still traced, which keeps libpmix's timers from answering a second time.
            connection.forget_waits();
            return received;
        }
        let waiter = connection.proc.filter(|_| received.begins_wait);
        let job = waiter.map(|proc| proc.job).filter(|&job| self.announced.insert(job));
        self.actions.extend(job.map(Action::ReportWaiting));
        received
    }

    /// The timer that libpmix set for this rank's request has expired. Returns whether all ranks that wait
    /// would get the error.
    pub fn timed_out(&mut self, proc: Proc, tag: u32) -> bool {
        let of_rank = self.connections.values().filter(|own| own.proc == Some(proc));
        let awaited = { of_rank }.find_map(|own| own.waits.get(&tag)?.awaited.clone());
        if let Some(Collective { kind: Kind::Fence, members }) =
            awaited.as_ref().and_then(Awaited::collective)
        {
            self.fence_failed(members, false, PMIX_ERR_TIMEOUT);
        }
        self.observing
    }

    /// Arranges for every rank that waits in a fence to get its error, and returns whether they all will;
    /// see `Quirk::TellsOneRankOfFailedFence`.
    pub fn fence_failed(&mut self, members: &Members, was_reported: bool, status: i32) -> bool {
        for connection in self.connections.values_mut() {
            connection
                .fence(members, was_reported)
                .into_iter()
                .for_each(|wait| wait.failure = Some(status));
        }
        let is_member = |own: &&Connection| own.proc.is_some_and(|proc| members.contains(proc));
        self.observing || self.connections.values().filter(is_member).count() <= 1
    }

    pub fn fence_went_to_host(&mut self, members: Members) {
        self.with_host.push(members);
    }

    pub fn fence_left_host(&mut self, members: &Members) {
        if let Some(place) = self.with_host.iter().position(|known| known == members) {
            self.with_host.swap_remove(place);
        }
        self.release_unawaited();
    }

    pub fn answered(&mut self, descriptor: RawFd, header: &[u8], body: &mut [u8]) {
        if let (Some(connection), Some((tag, _))) =
            (self.connections.get_mut(&descriptor), requests::header(header))
            && let Some(wait) = connection.waits.remove(&tag)
        {
            if let Some(status) = wait.failure {
                connection.format.replace_success(body, status);
            }
            if let Some(Awaited::Collective(what)) = wait.awaited
                && matches!(what.kind, Kind::Connect | Kind::Disconnect)
                && what.members.jobs().count() > 1
                && what.members.lowest() == connection.proc
                && connection.format.is_success(body)
            {
                self.actions.push(Action::ReportCompleted(what));
            }
            self.release_unawaited();
        }
    }

    /// A client has closed its connection. Returns whether to hide that from libpmix for now.
    pub fn closed_by_client(&mut self, descriptor: RawFd) -> bool {
        let (Some(connection), true) = (self.connections.get_mut(&descriptor), self.observing)
        else {
            return false;
        };
        self.actions.extend(end(connection));
        let (Some(proc), dropped, can_park) =
            (connection.proc, connection.state == State::Dropped, connection.can_park)
        else {
            return false;
        };
        if dropped && self.fault_tolerant {
            self.actions.push(Action::Deregister(proc));
            return false;
        }
        if !can_park || !dropped && !is_awaited(&self.connections, &self.with_host, proc) {
            return false;
        }
        self.actions.push(Action::Park(descriptor));
        if !dropped {
            self.to_release.push((descriptor, proc));
        }
        true
    }

    /// Unparks the connections that nobody waits for any more. [`Self::closed_by_client`] then decides
    /// about each anew.
    fn release_unawaited(&mut self) {
        let unawaited = self
            .to_release
            .extract_if(.., |(_, proc)| !is_awaited(&self.connections, &self.with_host, *proc));
        self.actions.extend(unawaited.map(|(descriptor, _)| Action::Unpark(descriptor)));
    }

    pub fn closing(&mut self, descriptor: RawFd) {
        self.connections.remove(&descriptor);
        self.to_release.retain(|&(parked, _)| parked != descriptor);
    }

    pub fn rank_ended(&mut self, proc: Proc) {
        for connection in self.connections.values_mut() {
            if self.observing && connection.proc == Some(proc) {
                self.actions.extend(end(connection));
            }
        }
    }

    /// Lets libpmix see that a spawned job's ranks are gone, so that nobody waits for them.
    pub fn job_ended(&mut self, job: Namespace) {
        self.announced.remove(&job);
        self.to_release.retain(|(_, proc)| proc.job != job);
        for (&descriptor, connection) in &mut self.connections {
            if connection.proc.take_if(|proc| proc.job == job).is_some() {
                connection.waits.clear();
                self.actions.push(Action::Unpark(descriptor));
            }
        }
    }

    pub fn waits(&mut self, job: Namespace) -> Vec<Wait> {
        let mut waits = Vec::new();
        for connection in self.connections.values() {
            let Some(Proc { rank, .. }) = connection.proc.filter(|proc| proc.job == job) else {
                continue;
            };
            for Unanswered { since, awaited, .. } in connection.waits.values() {
                waits.extend(awaited.clone().map(|what| Wait { rank, age: since.elapsed(), what }));
            }
        }
        if waits.is_empty() {
            self.announced.remove(&job);
        }
        waits
    }

    pub fn client_versions(&self) -> Vec<Version> {
        let open = self.connections.values().filter(|connection| connection.state == State::Open);
        open.filter_map(|connection| connection.version).collect()
    }

    /// Stops observing unless what libpmix reports has been seen.
    pub fn check(&mut self, reported: Reported) {
        if self.observing && !self.has_seen(reported) {
            self.stop_observing();
            self.actions.push(Action::WarnOfMismatch(match reported {
                Reported::Connect(_) => "a connection went unseen",
                Reported::Fence(_) => "a fence went unseen",
                Reported::Finalize(_) => "a PMIx_Finalize went unseen",
            }));
        }
    }

    fn stop_observing(&mut self) {
        self.observing = false;
        self.connections.values_mut().for_each(Connection::forget_waits);
        self.release_unawaited();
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
            // libpmix calls its host once it has a request for each member that is connected.
            Reported::Fence(members) => {
                let (mut connected, mut requests) = (BTreeSet::new(), 0);
                for own in connections.filter(|own| own.state == State::Open) {
                    connected.extend(own.proc.filter(|&proc| members.contains(proc)));
                    requests += own
                        .fence(members, false)
                        .map(|wait| wait.is_reported = true)
                        .iter()
                        .count();
                }
                requests >= connected.len()
            }
        }
    }
}

fn end(connection: &mut Connection) -> Option<Action> {
    let during = connection.collective().cloned();
    connection.waits.clear();
    let (Some(proc), State::Open) = (connection.proc, connection.state) else { return None };
    connection.state = State::Dropped;
    Some(Action::ReportDropped(proc, during))
}

fn is_awaited(
    connections: &BTreeMap<RawFd, Connection>,
    with_host: &[Members],
    proc: Proc,
) -> bool {
    with_host.iter().any(|members| members.contains(proc))
        || connections.values().any(|connection| connection.may_await(proc))
}

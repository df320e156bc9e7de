//! A home's record of the jobs that descend from its own job. The home also gives them their namespaces.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::names::NameService;
use crate::input::Ticket;
use crate::job::{Endpoint, JobMap, Namespace};
use crate::protocol::engine::{Context, JobState};
use crate::protocol::messages::{AllocationMessage, ChildrenMessage, RemoteJobsMessage};

/// Open MPI keeps a namespace's index in 15 bits.
pub const MAX_CHILDREN: u16 = i16::MAX as u16;

#[derive(Default)]
pub struct Descendants {
    last_index: u16,
    unended: BTreeMap<Namespace, Record>,
}

struct Record {
    spawner: Endpoint,
    /// The job's first state, once it has been launched.
    state: Option<JobState>,
    /// The nodes that have sent `Locate` before the launch, and wait for the answer.
    askers: Vec<Endpoint>,
    /// The port at which the job connects to its parent, if it is an Open MPI job.
    port: Option<String>,
}

impl Descendants {
    pub fn on_reserve(
        &mut self,
        cx: &mut Context,
        names: &mut NameService,
        from: Endpoint,
        ticket: Ticket,
        port: Option<String>,
    ) {
        if self.last_index == MAX_CHILDREN {
            return cx.send(from, ChildrenMessage::NameReserved { ticket, name: None });
        }
        self.last_index += 1;
        let name = Namespace { home: cx.me.address(), index: self.last_index };
        if let Some(port) = &port {
            names.expect_child_at(port);
        }
        self.unended.insert(name, Record { spawner: from, state: None, askers: Vec::new(), port });
        cx.send(from, ChildrenMessage::NameReserved { ticket, name: Some(name) });
    }

    pub fn on_launched(&mut self, cx: &mut Context, state: JobState) {
        let name = state.map.name;
        let Some(record) = self.unended.get_mut(&name) else { return };
        cx.send(record.spawner, ChildrenMessage::Started { map: state.map.clone() });
        record.state = Some(state.clone());
        let message = RemoteJobsMessage::State { job: name, state: Some(state) };
        cx.send_to_all(std::mem::take(&mut record.askers), message);
    }

    pub fn on_locate(&mut self, cx: &mut Context, from: Endpoint, job: Namespace) {
        match self.unended.get_mut(&job) {
            Some(record) if record.state.is_none() => record.askers.push(from),
            record => {
                let state = record.and_then(|record| record.state.clone());
                cx.send(from, RemoteJobsMessage::State { job, state })
            }
        }
    }

    /// Drops the record of a job that has ended. Returns false if there was none.
    pub fn on_ended(&mut self, cx: &mut Context, names: &mut NameService, job: Namespace) -> bool {
        let Some(record) = self.unended.remove(&job) else { return false };
        cx.send_to_all(record.askers, RemoteJobsMessage::State { job, state: None });
        names.on_child_ended(cx, job, record.port);
        true
    }

    /// The descendants that have been launched and have not ended, oldest first.
    fn running(&self) -> impl Iterator<Item = &Arc<JobMap>> {
        self.unended.values().filter_map(|record| Some(&record.state.as_ref()?.map))
    }

    pub fn on_ask_family(&self, cx: &mut Context, from: Endpoint, ticket: Ticket) {
        let maps = [&cx.job].into_iter().chain(self.running()).cloned().collect();
        cx.send(from, RemoteJobsMessage::Family { ticket, maps });
    }

    /// Sends a message once to each node of this job and of its descendants. Descendants that share a
    /// host job share its nodes, so only the oldest of them is told: that is the one that the host
    /// started.
    pub fn announce(&self, cx: &mut Context, message: AllocationMessage) {
        let mut seen = BTreeSet::from([cx.job.id]);
        let of_host = self.running().filter(|map| seen.insert(map.id));
        cx.tell_jobs(of_host.map(|map| map.leading_endpoint()).collect(), message.clone());
        cx.announce(message);
    }

    pub fn is_empty(&self) -> bool {
        self.unended.is_empty()
    }
}

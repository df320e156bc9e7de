//! A home's record of the jobs that descend from its own, which it also names.

use std::collections::BTreeMap;

use super::messages::JobsMessage;
use crate::job::{Endpoint, Namespace};
use crate::protocol::engine::context::{Context, JobState};
use crate::protocol::engine::io::Ticket;
use crate::protocol::publish::Home;

/// Open MPI keeps a namespace's index in 15 bits.
pub const MAX_CHILDREN: u16 = i16::MAX as u16;

#[derive(Default)]
pub struct ChildRegistry {
    last_index: u16,
    unended: BTreeMap<Namespace, Record>,
}

struct Record {
    spawner: Endpoint,
    /// Once the job has been launched.
    state: Option<JobState>,
    /// The nodes that have sent `Locate` before that.
    askers: Vec<Endpoint>,
    /// Where it meets its parent, if it is an Open MPI job.
    port: Option<String>,
}

impl ChildRegistry {
    pub fn on_reserve(
        &mut self,
        cx: &mut Context,
        names: &mut Home,
        from: Endpoint,
        ticket: Ticket,
        port: Option<String>,
    ) {
        if self.last_index == MAX_CHILDREN {
            return cx.send(from, JobsMessage::NameReserved { ticket, name: None });
        }
        self.last_index += 1;
        let name = Namespace { home: cx.me.address(), index: self.last_index };
        if let Some(port) = &port {
            names.expect_child_at(port);
        }
        self.unended.insert(name, Record { spawner: from, state: None, askers: Vec::new(), port });
        cx.send(from, JobsMessage::NameReserved { ticket, name: Some(name) });
    }

    pub fn on_launched(&mut self, cx: &mut Context, state: JobState) {
        let name = state.map.name;
        let Some(record) = self.unended.get_mut(&name) else { return };
        cx.send(record.spawner, JobsMessage::ChildStarted { map: state.map.clone() });
        record.state = Some(state);
        cx.send_to_all(
            std::mem::take(&mut record.askers),
            JobsMessage::State { job: name, state: record.state.clone() },
        );
    }

    pub fn on_locate(&mut self, cx: &mut Context, from: Endpoint, job: Namespace) {
        match self.unended.get_mut(&job) {
            Some(record) if record.state.is_none() => record.askers.push(from),
            record => cx.send(
                from,
                JobsMessage::State { job, state: record.and_then(|record| record.state.clone()) },
            ),
        }
    }

    pub fn on_ended(&mut self, cx: &mut Context, names: &mut Home, job: Namespace) {
        let Some(record) = self.unended.remove(&job) else { return };
        cx.send_to_all(record.askers, JobsMessage::State { job, state: None });
        names.on_child_ended(cx, job, record.port);
    }

    pub fn is_empty(&self) -> bool {
        self.unended.is_empty()
    }
}

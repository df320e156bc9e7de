//! Spawned jobs: the node that starts one, and the home that names all of a family's.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::context::Context;
use super::message::{Message, Report};
use super::names::Names;
use super::peers::Peer;
use super::timers::Timer;
use super::{Effect, Ticket};
use crate::job::spawn::{Origin, Spawn};
use crate::job::{Address, Failure, Level, Namespace, Refusal, Reply};

/// Open MPI keeps a namespace's index in 15 bits.
const MAX_INDEX: u16 = i16::MAX as u16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kinship {
    /// To the home, for a child's name.
    Reserve {
        ticket: Ticket,
        port: Option<String>,
    },
    Reserved(Ticket, Option<Namespace>),
    /// From a child's leader to the home, once all its ranks have been started.
    Born(Peer, Address),
    /// From the home to the spawner.
    Started(Namespace, u32),
    /// From the spawner to the home.
    Ended(Namespace),
}

/// What the host reports of a job that it was asked to spawn.
#[derive(Debug, Serialize, Deserialize)]
pub enum ChildEvent {
    /// It has its resources.
    Placed,
    /// It is over, or never began, and its output has been passed on.
    Ended(Option<Failure>),
}

/// The jobs that this node's ranks have spawned.
#[derive(Default)]
pub struct Children {
    unnamed: BTreeMap<Ticket, Spawn>,
    named: BTreeMap<Namespace, Child>,
}

struct Child {
    /// Until the caller has its answer.
    ticket: Option<Ticket>,
    what: String,
    placed: bool,
    cancelled: bool,
}

impl Children {
    pub fn spawn(&mut self, cx: &mut Context, ticket: Ticket, spawn: Spawn) {
        cx.send(
            cx.job.name.home,
            Message::Kinship(Kinship::Reserve { ticket, port: spawn.port() }),
        );
        self.unnamed.insert(ticket, spawn);
    }

    pub fn reserved(&mut self, cx: &mut Context, ticket: Ticket, name: Option<Namespace>) {
        let Some(Spawn { parent, apps, hosts }) = self.unnamed.remove(&ticket) else { return };
        let program = apps.first().and_then(|app| app.argv.first()).map_or("", String::as_str);
        let what = format!("{program}, spawned by rank {}", parent.rank);
        let Some(name) = name else {
            cx.log(
                Level::Error,
                format!("cannot start {what}: a job may spawn {MAX_INDEX} in all"),
            );
            return cx.answer(ticket, Err(Refusal::CannotStart));
        };
        self.named
            .insert(name, Child { ticket: Some(ticket), what, placed: false, cancelled: false });
        cx.after(cx.options.spawn_timeout, Timer::Spawn(name));
        cx.emit(Effect::Spawn(Origin { name, parent, spawner: cx.me, apps }, hosts));
    }

    pub fn started(&mut self, cx: &mut Context, name: Namespace, size: u32) {
        if let Some(ticket) = self.named.get_mut(&name).and_then(|child| child.ticket.take()) {
            cx.emit(Effect::Register(name, size));
            cx.answer(ticket, Ok(Reply::Spawned(name)));
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, name: Namespace) {
        let Some(child) = self.named.get_mut(&name).filter(|child| !child.placed) else { return };
        let Some(ticket) = child.ticket.take() else { return };
        child.cancelled = true;
        let seconds = cx.options.spawn_timeout.as_secs_f64();
        let cause = format!("no cores came free within {seconds} s (pmix.spawn-timeout)");
        cx.log(Level::Error, format!("cannot start {}: {cause}", child.what));
        cx.emit(Effect::Cancel(name));
        cx.answer(ticket, Err(Refusal::Timeout));
    }

    /// `connected` tells whether local ranks had connected to the child.
    pub fn handle(
        &mut self,
        cx: &mut Context,
        name: Namespace,
        event: ChildEvent,
        connected: bool,
    ) {
        let ChildEvent::Ended(failure) = event else {
            return self.named.get_mut(&name).into_iter().for_each(|child| child.placed = true);
        };
        let Some(child) = self.named.remove(&name) else { return };
        cx.send(name.home, Message::Kinship(Kinship::Ended(name)));
        match (child.ticket, failure.filter(|_| !child.cancelled)) {
            (Some(ticket), Some(failure)) => {
                cx.log(Level::Error, format!("cannot start {}: {}", child.what, failure.note));
                cx.answer(ticket, Err(Refusal::CannotStart));
            }
            // It was quicker than the word of its start.
            (Some(ticket), None) => cx.answer(ticket, Ok(Reply::Spawned(name))),
            (None, Some(Failure { status, note })) => {
                cx.log(Level::Error, format!("{} as job {name}, failed: {note}", child.what));
                // As under mpirun, it then counts as part of this job.
                if connected && !cx.job.fault_tolerant {
                    let note = format!("the spawned job {name} failed");
                    cx.tell_leader(Report::Failed {
                        failure: Failure { status, note },
                        at_once: false,
                    });
                }
            }
            (None, None) => {}
        }
    }

    pub fn contains(&self, name: Namespace) -> bool {
        self.named.contains_key(&name)
    }

    pub fn names(&self) -> impl Iterator<Item = Namespace> + '_ {
        self.named.keys().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.unnamed.is_empty() && self.named.is_empty()
    }
}

/// The home's record of the family's spawned jobs that have not ended.
#[derive(Default)]
pub struct Register {
    last_index: u16,
    jobs: BTreeMap<Namespace, Record>,
}

#[derive(Default)]
struct Record {
    peer: Option<Peer>,
    /// Who asked before it was born.
    askers: Vec<Address>,
    port: Option<String>,
}

impl Register {
    pub fn reserve(
        &mut self,
        cx: &mut Context,
        names: &mut Names,
        from: Address,
        ticket: Ticket,
        port: Option<String>,
    ) {
        let name = (self.last_index < MAX_INDEX).then(|| {
            self.last_index += 1;
            let name = Namespace { home: cx.me, index: self.last_index };
            port.iter().for_each(|port| names.expect_child_at(port));
            self.jobs.insert(name, Record { port, ..Record::default() });
            name
        });
        cx.send(from, Message::Kinship(Kinship::Reserved(ticket, name)));
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn born(&mut self, cx: &mut Context, peer: Peer, spawner: Address) {
        let name = peer.map.name;
        let Some(record) = self.jobs.get_mut(&name) else { return };
        cx.send(spawner, Message::Kinship(Kinship::Started(name, peer.map.size())));
        record.peer = Some(peer);
        cx.send_to_all(
            std::mem::take(&mut record.askers),
            Message::Described(name, record.peer.clone()),
        );
    }

    pub fn locate(&mut self, cx: &mut Context, from: Address, name: Namespace) {
        match self.jobs.get_mut(&name) {
            Some(record) if record.peer.is_none() => record.askers.push(from),
            record => cx.send(
                from,
                Message::Described(name, record.and_then(|record| record.peer.clone())),
            ),
        }
    }

    pub fn ended(&mut self, cx: &mut Context, names: &mut Names, name: Namespace) {
        let Some(record) = self.jobs.remove(&name) else { return };
        cx.send_to_all(record.askers, Message::Described(name, None));
        names.child_ended(cx, name, record.port);
    }
}

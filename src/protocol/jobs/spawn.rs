//! The jobs that this node's ranks have spawned.

use std::collections::BTreeMap;

use super::child_registry::MAX_CHILDREN;
use super::messages::JobsMessage;
use crate::job::spawn::{Origin, Spawn};
use crate::job::{Failure, Level, Namespace, Refusal, Reply};
use crate::protocol::engine::context::Context;
use crate::protocol::engine::io::{Effect, Ticket};

#[derive(Default)]
pub struct Children {
    unnamed: BTreeMap<Ticket, Spawn>,
    named: BTreeMap<Namespace, Child>,
}

struct Child {
    /// Until `PMIx_Spawn` has been answered.
    ticket: Option<Ticket>,
    /// Its program and its parent, for messages.
    label: String,
    /// Whether it has its cores, after which `pmix.spawn-timeout` no longer applies.
    placed: bool,
    cancelled: bool,
}

fn label(spawn: &Spawn) -> String {
    let program = spawn.apps.first().and_then(|app| app.argv.first()).map_or("", String::as_str);
    format!("{program}, spawned by rank {}", spawn.parent.rank)
}

fn refuse(cx: &mut Context, ticket: Ticket, label: &str, cause: &str, refusal: Refusal) {
    cx.log(Level::Error, format!("cannot start {label}: {cause}"));
    cx.answer(ticket, Err(refusal));
}

impl Children {
    pub fn spawn(&mut self, cx: &mut Context, ticket: Ticket, spawn: Spawn) {
        cx.send(cx.home(), JobsMessage::ReserveName { ticket, port: spawn.port() });
        self.unnamed.insert(ticket, spawn);
    }

    pub fn on_name_reserved(&mut self, cx: &mut Context, ticket: Ticket, name: Option<Namespace>) {
        match (self.unnamed.remove(&ticket), name) {
            (Some(spawn), Some(name)) => {
                let child = Child {
                    ticket: Some(ticket),
                    label: label(&spawn),
                    placed: false,
                    cancelled: false,
                };
                self.named.insert(name, child);
                let Spawn { parent, apps, hosts } = spawn;
                cx.emit(Effect::Spawn(Origin { name, parent, spawner: cx.me, apps }, hosts));
            }
            (Some(spawn), None) => {
                let cause = format!("a job may spawn {MAX_CHILDREN} in all");
                refuse(cx, ticket, &label(&spawn), &cause, Refusal::CannotStart);
            }
            // The spawn has timed out meanwhile.
            (None, Some(name)) => cx.send(cx.home(), JobsMessage::ChildEnded { name }),
            (None, None) => {}
        }
    }

    pub fn on_placed(&mut self, name: Namespace) {
        if let Some(child) = self.named.get_mut(&name) {
            child.placed = true;
        }
    }

    pub fn on_started(&mut self, cx: &mut Context, name: Namespace, size: u32) {
        if let Some(ticket) = self.named.get_mut(&name).and_then(|child| child.ticket.take()) {
            cx.emit(Effect::Register(name, size));
            cx.answer(ticket, Ok(Reply::Spawned(name)));
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        let within =
            format!("within {} s (pmix.spawn-timeout)", cx.options.spawn_timeout.as_secs_f64());
        if let Some(spawn) = self.unnamed.remove(&ticket) {
            let cause = format!("the job's first node did not answer {within}");
            refuse(cx, ticket, &label(&spawn), &cause, Refusal::Timeout);
        } else if let Some((&name, child)) =
            self.named.iter_mut().find(|(_, child)| child.ticket == Some(ticket))
            && !child.placed
        {
            (child.ticket, child.cancelled) = (None, true);
            cx.emit(Effect::Cancel(name));
            refuse(
                cx,
                ticket,
                &child.label,
                &format!("no cores came free {within}"),
                Refusal::Timeout,
            );
        }
    }

    /// Returns the status of a child that has failed after it had started.
    pub fn on_ended(
        &mut self,
        cx: &mut Context,
        name: Namespace,
        failure: Option<Failure>,
    ) -> Option<u8> {
        let child = self.named.remove(&name)?;
        cx.send(name.home, JobsMessage::ChildEnded { name });
        match (child.ticket, failure) {
            (Some(ticket), Some(failure)) => {
                refuse(cx, ticket, &child.label, &failure.note, Refusal::CannotStart)
            }
            // A child can end before the message that it has started arrives.
            (Some(ticket), None) => cx.answer(ticket, Ok(Reply::Spawned(name))),
            (None, Some(Failure { status, note })) if !child.cancelled => {
                cx.log(Level::Error, format!("{} as job {name}, failed: {note}", child.label));
                return Some(status);
            }
            (None, _) => {}
        }
        None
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

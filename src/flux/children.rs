//! Spawned jobs, which are Flux jobs: submitting them, passing their output on, and cancelling them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::api::broker::{Broker, Future, job_name};
use super::api::log::LogLevel;
use super::eventlog;
use super::mailbox::{self, Mail};
use super::other_jobs::failure;
use super::output::log;
use crate::job::spawn::{ChildEvent, Origin};
use crate::job::{Failure, JobId, Level, Namespace, Rank, Stream};
use crate::protocol::Input;

#[derive(Clone)]
pub struct Children {
    broker: Broker,
    parent: JobId,
    states: Rc<RefCell<HashMap<Namespace, State>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Submitting,
    /// It is to be cancelled as soon as it has an id.
    Unwanted,
    Submitted(JobId),
}

/// Shared by the watches on a child's two eventlogs. When both are over, so is the child.
struct Followed {
    children: Children,
    name: Namespace,
    failure: RefCell<Option<Failure>>,
}

impl Children {
    pub fn new(broker: Broker, parent: JobId) -> Self {
        Self { broker, parent, states: Rc::default() }
    }

    pub fn submit(&self, jobspec: &Value, origin: &Origin) -> Result<()> {
        let (children, name, rank) = (self.clone(), origin.name, origin.parent.rank);
        self.broker.submit(jobspec)?.then(None, move |answer| match answer.job_id() {
            Ok(id) => mailbox::or_fail(children.on_submitted(name, id, rank)),
            Err(error) => {
                children.on_ended(name, Some(Failure { status: 1, note: format!("{error:#}") }))
            }
        })?;
        self.states.borrow_mut().insert(name, State::Submitting);
        Ok(())
    }

    /// The answer may be ignored: it is an error only if the child has just ended by itself.
    pub fn cancel(&self, name: Namespace) -> Result<Option<Future>> {
        match self.states.borrow_mut().get_mut(&name) {
            Some(State::Submitted(id)) => {
                let note = format!("no longer wanted by its parent, {}", job_name(self.parent));
                return self.broker.raise(*id, "cancel", &note, None).map(Some);
            }
            Some(state) => *state = State::Unwanted,
            None => {}
        }
        Ok(None)
    }

    fn on_submitted(self, name: Namespace, id: JobId, rank: Rank) -> Result<()> {
        log(Level::Debug, &format!("spawned {name} as {}", job_name(id)));
        let before = self.states.borrow_mut().insert(name, State::Submitted(id));
        if before == Some(State::Unwanted)
            && let Some(cancelled) = self.cancel(name)?
        {
            cancelled.then(None, |_| ())?;
        }
        follow(Followed { children: self, name, failure: RefCell::new(None) }, id, rank)
    }

    fn on_ended(&self, name: Namespace, failure: Option<Failure>) {
        self.states.borrow_mut().remove(&name);
        mailbox::deliver(Input::Child(name, ChildEvent::Ended(failure)));
    }
}

/// `rank` is the one that spawned the child.
fn follow(child: Followed, job: JobId, rank: Rank) -> Result<()> {
    let (broker, mut child) = (child.children.broker, Some(Rc::new(child)));
    eventlog::follow(broker, job, eventlog::MAIN, move |event| {
        let (Some(event), Some(shared)) = (event, &child) else {
            return stop_following(&mut child);
        };
        if let Some(Failure { status, note }) = failure(&event) {
            let note = format!("{note} (Flux job {})", job_name(job));
            shared.failure.borrow_mut().get_or_insert(Failure { status, note });
        } else if event["name"] == "alloc" {
            mailbox::deliver(Input::Child(shared.name, ChildEvent::Placed));
        } else if event["name"] == "start" {
            let (name, mut child) = (shared.name, child.clone());
            let following =
                eventlog::follow(broker, job, eventlog::OUTPUT, move |entry| match entry {
                    Some(entry) => pass_on(&entry, job, rank),
                    None => stop_following(&mut child),
                });
            if let Err(error) = following {
                log(Level::Error, &format!("the output of {name} is lost: {error:#}"));
            }
        }
    })
}

fn stop_following(child: &mut Option<Rc<Followed>>) {
    if let Some(Followed { children, name, failure }) = child.take().and_then(Rc::into_inner) {
        children.on_ended(name, failure.into_inner());
    }
}

/// Adds an entry of a child's output (RFC 24) to that of the rank that spawned it.
fn pass_on(entry: &Value, job: JobId, rank: Rank) {
    let context = &entry["context"];
    // Fatal messages come again as the child's failure.
    let levels = LogLevel::Error as u64..=LogLevel::Notice as u64;
    if let Some(data) = context["data"].as_str() {
        let decoded = (context["encoding"] == "base64")
            .then(|| BASE64_STANDARD.decode(data).unwrap_or_default());
        let text = decoded.as_deref().map_or(data.into(), String::from_utf8_lossy);
        let stream = if context["stream"] == "stdout" { Stream::Stdout } else { Stream::Stderr };
        mailbox::post(Mail::Output(rank, stream, text.into_owned()));
    } else if context["level"].as_u64().is_some_and(|level| levels.contains(&level)) {
        log(
            Level::Notice,
            &format!(
                "spawned job {}: {}",
                job_name(job),
                context["message"].as_str().unwrap_or_default()
            ),
        );
    }
}

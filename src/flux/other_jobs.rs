//! How the user's other jobs end, and what spawned ones print.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::broker::{Broker, job_name};
use super::eventlog;
use super::output::log;
use super::plugin::{deliver, with_plugin};
use super::sys::{ABI_SHELL_ERROR, ABI_SHELL_NOTICE};
use crate::job::spawn::Origin;
use crate::job::{Ending, Failure, JobId, Level, Namespace, Rank, Stream};
use crate::node::Host;
use crate::protocol::{ChildEvent, Input};

pub fn fatal_exception(event: &Value) -> Option<Failure> {
    let context = Some(&event["context"])
        .filter(|context| event["name"] == "exception" && context["severity"] == 0)?;
    let note =
        context["note"].as_str().filter(|note| !note.is_empty()).or(context["type"].as_str());
    let status = status(&context["wait_status"]).unwrap_or(1).max(1);
    Some(Failure { status, note: note.unwrap_or_default().to_owned() })
}

fn status(wait_status: &Value) -> Option<u8> {
    Some(Ending::from_wait_status(wait_status.as_i64()? as i32).status())
}

fn failure(event: &Value) -> Option<Failure> {
    let finish = || status(&event["context"]["status"]).filter(|_| event["name"] == "finish");
    fatal_exception(event).or_else(|| Failure::of_status(finish()?))
}

/// Reports the job's first failure, or else its end. A job that Flux does not know has ended.
pub fn watch(broker: Broker, job: JobId) -> Result<()> {
    let mut reported = false;
    eventlog::follow(broker, job, eventlog::MAIN, move |event| {
        let failure = event.as_ref().and_then(failure);
        if (failure.is_some() || event.is_none()) && !std::mem::replace(&mut reported, true) {
            with_plugin(|plugin| {
                plugin.host.watched.remove(&job);
                plugin.handle(Input::JobEnded(job, failure));
                Ok(())
            });
        }
    })
}

/// Shared by the watches on a child's two eventlogs. When both are over, so is the child.
struct Child {
    name: Namespace,
    failure: RefCell<Option<Failure>>,
}

impl Child {
    fn leave(this: &mut Option<Rc<Self>>) {
        if let Some(Self { name, failure }) = this.take().and_then(Rc::into_inner) {
            with_plugin(|plugin| {
                plugin.host.children.remove(&name);
                plugin.handle(Input::Child(name, ChildEvent::Ended(failure.into_inner())));
                Ok(())
            });
        }
    }
}

pub fn follow_child(broker: Broker, job: JobId, origin: &Origin) -> Result<()> {
    let (name, rank) = (origin.name, origin.parent.rank);
    let mut child = Some(Rc::new(Child { name, failure: RefCell::new(None) }));
    eventlog::follow(broker, job, eventlog::MAIN, move |event| {
        let (Some(event), Some(shared)) = (event, &child) else { return Child::leave(&mut child) };
        if let Some(Failure { status, note }) = failure(&event) {
            let note = format!("{note} (Flux job {})", job_name(job));
            shared.failure.borrow_mut().get_or_insert(Failure { status, note });
        } else if event["name"] == "alloc" {
            deliver(Input::Child(name, ChildEvent::Placed));
        } else if event["name"] == "start" {
            let mut child = child.clone();
            let following =
                eventlog::follow(broker, job, eventlog::OUTPUT, move |entry| match entry {
                    Some(entry) => pass_on(&entry, job, rank),
                    None => Child::leave(&mut child),
                });
            following.unwrap_or_else(|error| {
                log(Level::Error, &format!("the output of {name} is lost: {error:#}"))
            });
        }
    })
}

/// Adds an entry of a child's output (RFC 24) to that of the rank that spawned it.
fn pass_on(entry: &Value, job: JobId, rank: Rank) {
    let context = &entry["context"];
    // Fatal messages come again as the child's failure.
    let levels = u64::from(ABI_SHELL_ERROR)..=u64::from(ABI_SHELL_NOTICE);
    if let Some(data) = context["data"].as_str() {
        let decoded = (context["encoding"] == "base64")
            .then(|| BASE64_STANDARD.decode(data).unwrap_or_default());
        let text = decoded.as_deref().map_or(data.into(), String::from_utf8_lossy);
        let stream = if context["stream"] == "stdout" { Stream::Stdout } else { Stream::Stderr };
        with_plugin(|plugin| {
            plugin.host.output(rank, stream, &text);
            Ok(())
        });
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

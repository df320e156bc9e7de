//! How the user's other jobs end, as their eventlogs tell it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use anyhow::Result;
use serde_json::Value;

use super::api::broker::Broker;
use super::{eventlog, mailbox};
use crate::job::{Ending, Failure, JobId};
use crate::protocol::Input;

pub fn fatal_exception(event: &Value) -> Option<Failure> {
    let context = &event["context"];
    if event["name"] != "exception" || context["severity"] != 0 {
        return None;
    }
    let note =
        context["note"].as_str().filter(|note| !note.is_empty()).or(context["type"].as_str());
    let status = status(&context["wait_status"]).unwrap_or(1).max(1);
    Some(Failure { status, note: note.unwrap_or_default().to_owned() })
}

fn status(wait_status: &Value) -> Option<u8> {
    Some(Ending::from_wait_status(wait_status.as_i64()? as i32).status())
}

/// The failure that an entry of a job's eventlog tells of, if any.
pub fn failure(event: &Value) -> Option<Failure> {
    if event["name"] == "finish" {
        Failure::of_status(status(&event["context"]["status"])?)
    } else {
        fatal_exception(event)
    }
}

/// The jobs whose end has yet to be reported.
#[derive(Default)]
pub struct Watches(Rc<RefCell<HashSet<JobId>>>);

impl Watches {
    /// Reports the job's first failure, or else its end. A job that Flux does not know has ended.
    pub fn add(&self, broker: Broker, job: JobId) -> Result<()> {
        if !self.0.borrow_mut().insert(job) {
            return Ok(());
        }
        let mut unreported = Some(self.0.clone());
        eventlog::follow(broker, job, eventlog::MAIN, move |event| {
            let failure = event.as_ref().and_then(failure);
            if let Some(watched) = unreported.take_if(|_| failure.is_some() || event.is_none()) {
                watched.borrow_mut().remove(&job);
                mailbox::deliver(Input::JobEnded(job, failure));
            }
        })
    }
}

//! Following a job's eventlogs to their end, whatever happens to the watch on the way.

use std::time::Duration;

use anyhow::Result;
use flux_pmix_core::job::{JobId, Level};
use flux_pmix_flux::api::broker::{Broker, errno_of, job_name};
use flux_pmix_flux::formats::events;
use serde_json::Value;

use crate::mailbox::{self, Mail};
use crate::output::log;

/// How soon a watch that has failed is made again.
const PAUSE: Duration = Duration::from_secs(1);

struct Follower {
    job: JobId,
    eventlog: &'static str,
    on_event: Box<dyn FnMut(Option<Value>)>,
    /// How many entries `on_event` has had. A new watch starts from the first entry again, and skips these.
    delivered: u64,
    warned: bool,
}

/// Gives `on_event` each entry once, and then `None`. For a job that Flux does not know, `None` comes
/// at once.
pub fn follow(
    broker: Broker,
    job: JobId,
    eventlog: &'static str,
    on_event: impl FnMut(Option<Value>) + 'static,
) -> Result<()> {
    Follower { job, eventlog, on_event: Box::new(on_event), delivered: 0, warned: false }
        .watch(broker)
}

/// The same for a job's output, as soon as that exists.
pub fn follow_output(
    broker: Broker,
    job: JobId,
    on_entry: impl FnMut(Option<Value>) + 'static,
) -> Result<()> {
    let mut waiting = Some(on_entry);
    follow(broker, job, events::EXEC, move |event| {
        let may_exist = event.as_ref().is_none_or(events::is_shell_init);
        if let Some(on_entry) = waiting.take_if(|_| may_exist) {
            mailbox::or_fail(follow(broker, job, events::OUTPUT, on_entry));
        }
    })
}

impl Follower {
    fn watch(self, broker: Broker) -> Result<()> {
        let future = broker.watch_eventlog(self.job, self.eventlog)?;
        let (mut follower, mut received) = (Some(self), 0);
        future.for_each(None, move |future| {
            match (future.get(), follower.take()) {
                (Ok(answer), Some(mut own)) => {
                    received += 1;
                    if received > own.delivered {
                        own.deliver(&answer);
                    }
                    follower = Some(own);
                }
                (Err(error), Some(own)) => own.interrupted(broker, &error),
                (_, None) => {}
            }
            follower.is_some()
        })
    }

    fn deliver(&mut self, answer: &Value) {
        self.delivered += 1;
        if let Some(Ok(event)) = answer["event"].as_str().map(serde_json::from_str) {
            (self.on_event)(Some(event));
        }
    }

    fn interrupted(mut self, broker: Broker, error: &anyhow::Error) {
        // Another user's job counts as unknown, as ours could not connect to it.
        let is_foreign = errno_of(error) == Some(libc::EPERM) && self.delivered == 0;
        if is_foreign || matches!(errno_of(error), Some(libc::ENODATA | libc::ENOENT)) {
            return (self.on_event)(None);
        }
        if !std::mem::replace(&mut self.warned, true) {
            let (eventlog, job) = (self.eventlog, job_name(self.job));
            let text = format!("lost the {eventlog} of job {job} ({error:#}); trying again");
            log(Level::Warning, &text);
        }
        mailbox::post(Mail::After(PAUSE, Box::new(move || self.watch(broker))));
    }
}

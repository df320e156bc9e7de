//! The user's commands that a shell has taken, and the reports that a job makes unasked.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use flux_pmix_core::input::Ticket;
use flux_pmix_core::inspection::report::Report;
use flux_pmix_core::inspection::{Command, Record};
use flux_pmix_core::job::Level;
use flux_pmix_core::notation::IdSet;
use flux_pmix_flux::api::{KeptRequest, Request, Shell};
use flux_pmix_flux::formats::resource_set::now;
use flux_pmix_flux::formats::service;
use serde_json::json;

use super::exception::remove_completion_ref;
use crate::output;

#[derive(Default)]
pub struct Commands(BTreeMap<Ticket, KeptRequest>);

pub fn serve(shell: Shell, on_command: fn(Request)) -> Result<()> {
    shell.serve(service::COMMAND, on_command)?;
    shell.serve(service::COMMAND_PING, |request| complain_if_failed(request.respond(&json!({}))))
}

/// The command, and the broker ranks of the nodes that are known to be silent. If it is none that a user may
/// give, the request is answered.
pub fn read(request: &Request) -> Option<(Command, IdSet)> {
    let read =
        request.json().and_then(|asked| match serde_json::from_value(asked["command"].clone())? {
            known @ (
                Command::Ps { .. } | Command::Stacks(_) | Command::Why { .. } | Command::Release,
                _,
            ) => Ok(known),
            _ => bail!("it is not for users"),
        });
    let refusal = "the job's flux-pmix does not know this command; use the same version";
    read.map_err(|_| complain_if_failed(request.respond(&json!({ "error": refusal })))).ok()
}

fn complain_if_failed(answered: Result<()>) {
    if let Err(error) = answered {
        output::log(Level::Debug, &format!("cannot answer a command: {error:#}"));
    }
}

impl Commands {
    pub fn keep(&mut self, ticket: Ticket, request: &Request) {
        self.0.insert(ticket, KeptRequest::new(request));
    }

    pub fn answer(&mut self, ticket: Ticket, report: &Report) {
        if let Some(request) = self.0.remove(&ticket) {
            complain_if_failed(request.respond(&json!({ "report": report })));
        }
    }
}

/// Adds an entry to the job's exec eventlog, and keeps the shell running until that is done.
pub fn record(shell: Shell, record: Record, text: &str) {
    let entry =
        json!({ "timestamp": now(), "name": record.event_name(), "context": { "text": text } });
    let warn =
        |error| output::log(Level::Warning, &format!("cannot add to the eventlog: {error:#}"));
    let append = || {
        shell.broker()?.append(c"exec.eventlog", &format!("{entry}\n"))?.then(
            None,
            move |answer| {
                answer.get().map_or_else(warn, drop);
                remove_completion_ref(shell);
            },
        )?;
        shell.add_completion_ref()
    };
    append().unwrap_or_else(warn);
}

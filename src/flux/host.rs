//! The [`Host`] that is a flux-shell.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::api::broker::{Broker, KeptRequest, job_name};
use super::api::shell::Shell;
use super::children::Children;
use super::discovery::{self, Discovery};
use super::inside::InsideRanks;
use super::mailbox::{self, Mail};
use super::other_jobs::Watches;
use super::service::{MESSAGE, topic};
use super::{installed, output};
use crate::job::report::Report;
use crate::job::spawn::{Origin, OutputOwner, SeparateJob};
use crate::job::{Address, Job, JobId, Level, Namespace, Rank, Stream};
use crate::node::{Host, InsideRank};

pub struct FluxHost {
    pub shell: Shell,
    pub broker: Broker,
    pub job: JobId,
    pub line_buffered: bool,
    address: Address,
    own_topic: String,
    pub children: Children,
    /// The users' commands that are under way, by their tickets.
    pub commands: BTreeMap<u64, KeptRequest>,
    /// From the first rank that is spawned inside.
    pub inside: Option<InsideRanks>,
    forwards_signals: bool,
    watches: Watches,
    discovery: Discovery,
    /// Whether we keep the shell from ending.
    pub holding: bool,
    /// Whether the reactor has stopped for good, so that answers have to be waited for.
    pub exiting: bool,
    failed: bool,
}

impl FluxHost {
    pub fn new(shell: Shell, address: Address, line_buffered: bool) -> Result<Self> {
        let (broker, job) = (shell.broker()?, address.job);
        shell.hold()?;
        Ok(Self {
            shell,
            broker,
            job,
            line_buffered,
            address,
            inside: None,
            commands: BTreeMap::new(),
            forwards_signals: false,
            own_topic: topic(job, MESSAGE),
            children: Children::new(broker, job),
            watches: Watches::default(),
            discovery: Discovery::new(broker, job),
            holding: true,
            exiting: false,
            failed: false,
        })
    }

    /// Has children get what `flux job kill` sends.
    fn forward_signals(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.forwards_signals, true) {
            return Ok(());
        }
        self.shell.listen(c"kill", |event| {
            if let Some(signal) = event.json().ok().and_then(|event| event["signum"].as_i64()) {
                mailbox::post(Mail::JobSignal(signal as i32));
            }
        })
    }

    /// Holds the shell until the exception is posted, or the job might end first, with another status.
    fn raise(&self, status: u8, note: &str) -> Result<()> {
        let (shell, own_note) = (self.shell, note.to_owned());
        self.broker.raise(self.job, "pmix", note, Some(status))?.then(None, move |answer| {
            if let Err(error) = answer.get() {
                log_unraised(&own_note, &error);
            }
            let_go(shell);
        })?;
        shell.hold()
    }
}

fn log_unraised(note: &str, error: &anyhow::Error) {
    output::log(Level::Error, &format!("{note} (and Flux would not end the job: {error:#})"));
}

fn let_go(shell: Shell) {
    if let Err(error) = shell.let_go() {
        output::log(Level::Error, &format!("{error:#}"));
    }
}

impl Host for FluxHost {
    fn send(&mut self, to: Address, message: &[u8]) -> Result<()> {
        if to.job == self.job {
            self.broker.post(&self.own_topic, to.node, message)
        } else {
            self.broker.post(&topic(to.job, MESSAGE), to.node, message)
        }
    }

    fn log(&mut self, level: Level, text: &str) {
        output::log(level, text);
    }

    fn output(&mut self, rank: Rank, stream: Stream, text: &str) {
        output::write(self.shell, rank, stream, text);
    }

    fn fail(&mut self, status: u8, note: &str) {
        if std::mem::replace(&mut self.failed, true) {
            return;
        }
        // Flux shows an exception on the terminal, but not in an output file.
        let goes_to_file = |output: Value| {
            ["stdout", "stderr"].iter().any(|stream| output[stream]["path"].is_string())
        };
        if self.shell.option(c"output").is_ok_and(goes_to_file) {
            output::log(Level::Error, note);
        }
        if let Err(error) = self.raise(status, note) {
            log_unraised(note, &error);
        }
    }

    fn output_as(&mut self, owner: OutputOwner, stream: Stream, text: &str) {
        if owner.node == self.address {
            self.output(owner.rank, stream, text);
        } else {
            output::write_as(self.broker, owner, stream, text);
        }
    }

    fn spawn(&mut self, _: &Job, _: Origin, _: &[String]) -> Result<()> {
        bail!("a node submits its children")
    }

    fn submit(&mut self, parent: &Job, job: SeparateJob) -> Result<bool> {
        self.forward_signals()?;
        self.children.submit(&self.shell.info()?, parent, job).map(|()| false)
    }

    fn withdraw(&mut self, child: Namespace) -> Result<()> {
        self.children.withdraw(child)
    }

    fn start_rank(&mut self, rank: InsideRank) -> Result<i32> {
        self.forward_signals()?;
        let inside = self.inside.take().map_or_else(|| InsideRanks::new(self.shell), Ok)?;
        self.inside.insert(inside).start(rank, self.line_buffered)
    }

    fn signal(&mut self, job: Namespace, signal: i32) {
        if let Some(inside) = &self.inside {
            inside.signal(Some(job), signal);
        }
    }

    fn cancel(&mut self, child: Namespace) -> Result<()> {
        match self.children.cancel(child)? {
            Some(answer) if self.exiting => _ = answer.get(),
            Some(answer) => answer.then(None, |_| ())?,
            None => {}
        }
        Ok(())
    }

    fn watch(&mut self, job: JobId) -> Result<()> {
        self.watches.add(self.broker, job)
    }

    fn list_jobs(&mut self) -> Result<()> {
        self.discovery.list()
    }

    fn probe(&mut self, node: Address) -> Result<()> {
        discovery::probe(self.broker, node)
    }

    fn command_path(&self) -> Result<PathBuf> {
        installed::command().context("the plugin's installation has no bin/flux-pmix")
    }

    fn how_to(&self, command: &str) -> Option<String> {
        Some(format!("flux pmix {command} {}", job_name(self.job)))
    }

    fn report(&mut self, ticket: u64, report: &Report) {
        if let Some(request) = self.commands.remove(&ticket)
            && let Err(error) = request.respond(&json!({ "report": report }))
        {
            output::log(Level::Error, &format!("cannot answer a command: {error:#}"));
        }
    }

    fn release(&mut self) {
        output::do_without_leader();
        if std::mem::take(&mut self.holding) {
            let_go(self.shell);
        }
    }
}

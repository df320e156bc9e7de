//! The [`Host`] that is a flux-shell.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use flux_pmix_core::input::{Ticket, Time};
use flux_pmix_core::inspection::Record;
use flux_pmix_core::inspection::report::Report;
use flux_pmix_core::job::{
    Address, Child, Failure, JobId, JobSpec, Level, Namespace, NodeSpec, OutputOwner, Stream,
};
use flux_pmix_flux::api::{Broker, Shell};
use flux_pmix_flux::formats::service::{MESSAGE, topic};
use flux_pmix_server::node::{Host, RankLaunch};
use serde_json::json;

use super::commands::{self, Commands};
use super::forwarder::Forwarder;
use super::{exception, guest, installed, spawned_ranks};
use crate::jobs::children::Children;
use crate::jobs::discovery::{self, Discovery};
use crate::jobs::watches::Watches;
use crate::mailbox::{self, Mail};
use crate::output;

pub struct FluxHost {
    pub shell: Shell,
    pub broker: Broker,
    pub job: JobId,
    started: Instant,
    address: Address,
    is_guest: bool,
    own_topic: String,
    pub children: Children,
    /// Only in a job that mpiexec has started, or a descendant of one.
    pub forwarder: Option<Forwarder>,
    pub commands: Commands,
    forwards_signals: bool,
    watches: Watches,
    discovery: Discovery,
    /// Whether we hold the completion reference from `engage`, which keeps the shell from ending.
    pub holds_completion_ref: bool,
    failed: bool,
}

impl FluxHost {
    pub fn new(shell: Shell, node: &NodeSpec) -> Result<Self> {
        let (broker, job, address) = (shell.broker()?, node.job.map.id, node.job.address());
        Ok(Self {
            shell,
            broker,
            job,
            started: Instant::now(),
            address,
            is_guest: node.is_guest,
            commands: Commands::default(),
            forwards_signals: false,
            own_topic: topic(job, MESSAGE),
            children: Children::new(broker, job),
            forwarder: None,
            watches: Watches::default(),
            discovery: Discovery::new(broker, job),
            holds_completion_ref: false,
            failed: false,
        })
    }

    /// Subscribes, once, to the signals of `flux job kill`, so that spawned jobs get them too.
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
}

impl Host for FluxHost {
    fn now(&self) -> Time {
        self.started.elapsed()
    }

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

    fn output(&mut self, owner: OutputOwner, stream: Stream, lines: &[u8]) {
        if let Some(forwarder) = &self.forwarder {
            forwarder.write(owner.rank, stream, lines);
        } else if owner.node == self.address {
            output::write(self.shell, owner.rank, stream, lines);
        } else {
            output::write_as(self.broker, owner, stream, lines);
        }
    }

    fn fail(&mut self, failure: Failure) {
        if !std::mem::replace(&mut self.failed, true) {
            exception::end_job(self.shell, self.job, failure);
        }
    }

    fn submit(&mut self, parent: &JobSpec, child: Child) -> Result<bool> {
        self.forward_signals()?;
        self.children.submit(self.shell.info()?, parent.clone(), child).map(|()| false)
    }

    fn withdraw(&mut self, child: Namespace) -> Result<()> {
        self.children.withdraw(child)
    }

    fn sign(&self, payload: &[u8]) -> Result<String> {
        if self.is_guest { guest::sign(payload) } else { Ok(String::new()) }
    }

    fn verify(&self, payload: &[u8], signature: &str) -> Result<()> {
        if self.is_guest { guest::verify(payload, signature) } else { Ok(()) }
    }

    fn start_rank(&mut self, launch: RankLaunch) -> Result<i32> {
        self.forward_signals()?;
        spawned_ranks::start(self.shell, self.forwarder.as_ref(), launch)
    }

    fn cancel(&mut self, child: Namespace) -> Result<()> {
        self.children.cancel(child)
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
        installed::command()
    }

    fn report(&mut self, ticket: Ticket, report: &Report) {
        self.commands.answer(ticket, report);
    }

    fn record(&mut self, record: Record, text: &str) {
        commands::record(self.shell, record, text);
    }

    fn engage(&mut self, job: &JobSpec) -> Result<()> {
        self.shell.add_completion_ref()?;
        self.holds_completion_ref = true;
        if job.map.fault_tolerant && job.is_leader() {
            // Flux ends a job when it loses a critical shell, and by default all are.
            self.broker.ask(
                "job-exec.critical-ranks",
                0,
                &json!({ "id": self.job, "ranks": "0" }),
            )?;
        }
        mailbox::post(Mail::Engaged);
        Ok(())
    }

    fn release(&mut self) {
        output::do_without_leader();
        if std::mem::take(&mut self.holds_completion_ref) {
            exception::remove_completion_ref(self.shell);
        }
    }
}

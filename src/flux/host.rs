//! The [`Host`] that is a flux-shell.

use anyhow::Result;
use serde_json::Value;

use super::api::broker::Broker;
use super::api::shell::Shell;
use super::children::Children;
use super::discovery::{self, Discovery};
use super::other_jobs::Watches;
use super::service::{MESSAGE, topic};
use super::{jobspec, output};
use crate::job::spawn::Origin;
use crate::job::{Address, Job, JobId, Level, Namespace, Rank, Stream};
use crate::node::Host;

pub struct FluxHost {
    pub shell: Shell,
    pub broker: Broker,
    pub job: JobId,
    own_topic: String,
    children: Children,
    watches: Watches,
    discovery: Discovery,
    /// Whether we keep the shell from ending.
    pub holding: bool,
    /// Whether the reactor has stopped for good, so that answers have to be waited for.
    pub exiting: bool,
    failed: bool,
}

impl FluxHost {
    pub fn new(shell: Shell, job: JobId) -> Result<Self> {
        let broker = shell.broker()?;
        shell.hold()?;
        Ok(Self {
            shell,
            broker,
            job,
            own_topic: topic(job, MESSAGE),
            children: Children::new(broker, job),
            watches: Watches::default(),
            discovery: Discovery::new(broker, job),
            holding: true,
            exiting: false,
            failed: false,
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

    fn spawn(&mut self, parent: &Job, origin: Origin, hosts: &[String]) -> Result<()> {
        self.children
            .submit(&jobspec::for_child(&self.shell.info()?, parent, &origin, hosts)?, &origin)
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

    fn release(&mut self) {
        output::do_without_leader();
        if std::mem::take(&mut self.holding) {
            let_go(self.shell);
        }
    }
}

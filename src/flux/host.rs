//! The [`Host`] that is a flux-shell.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};

use anyhow::Result;
use nix::unistd::getuid;
use serde_json::Value;

use super::broker::{Broker, job_name};
use super::shell::{Shell, c_text};
use super::{discovery, jobspec, other_jobs, output};
use crate::job::spawn::Origin;
use crate::job::{Address, Job, JobId, Level, Namespace, Rank, Stream};
use crate::node::Host;

/// The methods of the shell's service that take our messages, and that show that we are there.
pub const METHOD: &CStr = c"pmix";
pub const PING: &CStr = c"pmix-ping";

pub struct FluxHost {
    pub shell: Shell,
    pub broker: Broker,
    pub job: JobId,
    own_topic: CString,
    pub children: HashMap<Namespace, JobId>,
    /// Jobs whose end has yet to be reported.
    pub watched: HashSet<JobId>,
    /// Whether each of the user's jobs has been found to run this plugin, or not to.
    pub uses_pmix: HashMap<JobId, bool>,
    /// Whether we keep the shell from ending.
    pub holding: bool,
    failed: bool,
}

impl FluxHost {
    pub fn new(shell: Shell, job: JobId) -> Result<Self> {
        shell.hold()?;
        Ok(Self {
            shell,
            broker: shell.broker()?,
            job,
            own_topic: topic(job, METHOD),
            children: HashMap::new(),
            watched: HashSet::new(),
            uses_pmix: HashMap::new(),
            holding: true,
            failed: false,
        })
    }
}

/// A method of the shells of one of this user's jobs.
pub fn topic(job: JobId, method: &CStr) -> CString {
    c_text(&format!("{}-shell-{}.{}", getuid(), job_name(job), method.to_string_lossy()))
}

impl Host for FluxHost {
    fn send(&mut self, to: Address, message: &[u8]) -> Result<()> {
        if to.job == self.job {
            self.broker.post(&self.own_topic, to.node, message)
        } else {
            self.broker.post(&topic(to.job, METHOD), to.node, message)
        }
    }

    fn log(&mut self, level: Level, text: &str) {
        output::log(level, text);
    }

    fn output(&mut self, rank: Rank, stream: Stream, text: &str) {
        output::write(self.shell, rank, stream, text);
    }

    /// Waits for the exception to be posted, or the job might end first, with another status.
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
        if let Err(error) = self.broker.raise(self.job, "pmix", note, Some(status)) {
            output::log(
                Level::Error,
                &format!("{note} (and Flux would not end the job: {error:#})"),
            );
        }
    }

    fn spawn(&mut self, parent: &Job, origin: Origin, hosts: &[String]) -> Result<()> {
        let id = self.broker.submit(&jobspec::for_child(
            &self.shell.info()?,
            parent,
            &origin,
            hosts,
        )?)?;
        output::log(Level::Debug, &format!("spawned {} as {}", origin.name, job_name(id)));
        self.children.insert(origin.name, id);
        other_jobs::follow_child(self.broker, id, &origin)
    }

    fn cancel(&mut self, child: Namespace) -> Result<()> {
        let note = format!("no longer wanted by its parent, {}", job_name(self.job));
        // That fails if the job has just ended by itself.
        self.children
            .get(&child)
            .into_iter()
            .for_each(|&id| _ = self.broker.raise(id, "cancel", &note, None));
        Ok(())
    }

    fn watch(&mut self, job: JobId) -> Result<()> {
        if self.watched.insert(job) { other_jobs::watch(self.broker, job) } else { Ok(()) }
    }

    fn list_jobs(&mut self) -> Result<()> {
        discovery::list(self.broker, self.job)
    }

    fn probe(&mut self, node: Address) -> Result<()> {
        discovery::probe(self.broker, node)
    }

    fn release(&mut self) {
        output::do_without_leader();
        if std::mem::take(&mut self.holding)
            && let Err(error) = self.shell.let_go()
        {
            output::log(Level::Error, &format!("{error:#}"));
        }
    }
}

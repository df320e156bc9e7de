//! The [`Host`] that is a flux-shell.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};

use anyhow::Result;
use nix::unistd::getuid;
use serde_json::json;

use super::broker::{Broker, job_name};
use super::shell::{self, Shell, c_text};
use super::{jobspec, other_jobs};
use crate::job::spawn::Origin;
use crate::job::{Address, Job, JobId, Level, Namespace, Rank, Stream};
use crate::node::Host;

/// The methods of the shell's service that take our messages, and that show that we are there.
pub const METHOD: &CStr = c"pmix";
pub const PING: &CStr = c"pmix-ping";
/// The leader's method for the output of shells that can no longer write their own.
pub const OUTPUT: &CStr = c"pmix-output";

pub struct FluxHost {
    pub shell: Shell,
    pub broker: Broker,
    pub job: JobId,
    topics: HashMap<JobId, CString>,
    pub children: HashMap<Namespace, JobId>,
    watched: HashSet<JobId>,
    /// Whether each of the user's jobs has been found to run this plugin, or not to.
    pub uses_pmix: HashMap<JobId, bool>,
    /// The leader's broker, once our tasks have ended: any other shell then crashes on output.
    pub output_via: Option<u32>,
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
            topics: HashMap::new(),
            children: HashMap::new(),
            watched: HashSet::new(),
            uses_pmix: HashMap::new(),
            output_via: None,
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
        let topic = self.topics.entry(to.job).or_insert_with(|| topic(to.job, METHOD));
        self.broker.post(topic, to.node, message)
    }

    fn log(&mut self, level: Level, text: &str) {
        shell::log(level, text);
    }

    fn output(&mut self, rank: Rank, stream: Stream, text: &str) {
        let written = match self.output_via {
            None => self.shell.output(rank, stream, text),
            Some(leader) => {
                let entry = json!([stream, text]).to_string();
                self.broker.post(&topic(self.job, OUTPUT), leader, entry.as_bytes())
            }
        };
        if written.is_err() {
            shell::log(Level::Notice, text.trim_end());
        }
    }

    /// Waits for the exception to be posted, or the job might end first, with another status.
    fn fail(&mut self, status: u8, note: &str) {
        if !std::mem::replace(&mut self.failed, true)
            && let Err(error) = self.broker.raise(self.job, "pmix", note, Some(status))
        {
            shell::log(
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
        shell::log(Level::Debug, &format!("spawned {} as {}", origin.name, job_name(id)));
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
        other_jobs::list(self.broker, self.job)
    }

    fn release(&mut self) {
        if std::mem::take(&mut self.holding)
            && let Err(error) = self.shell.let_go()
        {
            shell::log(Level::Error, &format!("{error:#}"));
        }
    }
}

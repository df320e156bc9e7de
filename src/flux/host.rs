//! The [`Host`] that is a flux-shell.

use std::collections::HashMap;
use std::ffi::{CStr, CString};

use anyhow::Result;
use nix::unistd::getuid;
use serde_json::json;

use super::broker::{ANY_BROKER, Broker, job_name};
use super::shell::{self, Shell, c_text};
use crate::job::{Address, JobId, Level, Rank, Stream};
use crate::node::Host;

/// The method of the shell's service that takes our messages.
pub const METHOD: &CStr = c"pmix";

pub struct FluxHost {
    pub shell: Shell,
    pub broker: Broker,
    pub job: JobId,
    topics: HashMap<JobId, CString>,
    /// Whether we keep the shell from ending.
    pub holding: bool,
    failed: bool,
}

impl FluxHost {
    pub fn new(shell: Shell, job: JobId) -> Result<Self> {
        shell.hold()?;
        let (broker, topics) = (shell.broker()?, HashMap::new());
        Ok(Self { shell, broker, job, topics, holding: true, failed: false })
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
        if self.shell.output(rank, stream, text).is_err() {
            shell::log(Level::Notice, text.trim_end());
        }
    }

    /// Waits for the exception to be posted, or the job might end first, with another status.
    /// Flux before 0.84 ignores `wait_status`.
    fn fail(&mut self, status: u8, note: &str) {
        if std::mem::replace(&mut self.failed, true) {
            return;
        }
        let wait_status = i32::from(status) << 8;
        let exception = json!({ "id": self.job, "type": "pmix", "severity": 0, "note": note, "wait_status": wait_status });
        let raised = self.broker.call(c"job-manager.raise", ANY_BROKER, &exception);
        if let Err(error) = raised.and_then(|answer| answer.get()) {
            shell::log(
                Level::Error,
                &format!("{note} (and Flux would not end the job: {error:#})"),
            );
        }
    }

    fn release(&mut self) {
        if std::mem::take(&mut self.holding)
            && let Err(error) = self.shell.let_go()
        {
            shell::log(Level::Error, &format!("{error:#}"));
        }
    }
}

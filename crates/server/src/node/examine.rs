//! Looks at the processes of local ranks on a thread of its own, as that blocks.

use std::path::PathBuf;
use std::thread;

use anyhow::Result;
use flux_pmix_core::inspection::{Command, Findings, LocalRank};
use flux_pmix_libpmix::{catch_panic, without_signals};

/// The work of an `Effect::Examine`.
pub struct Examination {
    pub command: Command,
    pub ranks: Vec<LocalRank>,
    pub findings: Findings,
    /// The program that unwinds stacks.
    pub helper: Result<PathBuf>,
    /// The option `pmix.tracing`.
    pub may_trace: bool,
}

impl Examination {
    /// Starts the thread, which calls `done`. Inspecting a job must not end it, so the caller only logs a
    /// failure, and the node counts as one that did not answer.
    pub fn start(self, done: impl FnOnce(Result<Findings>) + Send + 'static) -> Result<()> {
        let Self { command, ranks, mut findings, helper, may_trace } = self;
        let work = move || {
            flux_pmix_inspect::examine(&mut findings, command, ranks, helper, may_trace);
            findings
        };
        without_signals(|| thread::Builder::new().spawn(move || done(catch_panic(work))))??;
        Ok(())
    }
}

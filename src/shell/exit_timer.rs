//! Stands in for Flux's exit timer on the job's first node, once `exit_timeout` has lifted that.
//!
//! When it expires, it ends the job, unless the protocol runs a timer of its own by then. The
//! protocol may not: the job may never use PMIx, our start may have failed, or other nodes may lack
//! the plugin. So this timer needs nothing of ours on any node, and learns of the first exit from the
//! entry that Flux's own shell adds to the job's eventlog.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};
use flux_pmix_core::job::{Ending, Failure, JobId, Layout, Level, Rank};
use flux_pmix_flux::api::broker::Future;
use flux_pmix_flux::api::{Shell, Timer};
use flux_pmix_flux::formats::events;
use flux_pmix_flux::formats::resource_set::{ResourceSet, now};
use serde::Deserialize;
use serde_json::Value;

use super::exit_timeout::FLUXS_DEFAULT;
use super::{exception, plugin};
use crate::output;

/// The delay before the eventlog is watched, from the job's start or from a failed watch. A watch replays the
/// earlier entries, so none is missed, and a job that is shorter than this costs Flux no watch.
const WATCH_DELAY: Duration = Duration::from_secs(20);

thread_local! {
    static EXIT_TIMER: RefCell<Option<ExitTimer>> = const { RefCell::new(None) };
}

struct ExitTimer {
    shell: Shell,
    job: JobId,
    /// Set for the next watch until there is a `first_exit`, and then for the job's end.
    timer: Timer,
    first_exit: Option<Exit>,
}

enum Exit {
    Task(Rank, Ending),
    /// With the shell's rank.
    ShellLost(u32),
}

pub fn start(shell: Shell, job: JobId) -> Result<()> {
    let timer = Timer::new(shell.broker()?, || with_timer(ExitTimer::on_timer))?;
    timer.set(WATCH_DELAY);
    EXIT_TIMER.set(Some(ExitTimer { shell, job, timer, first_exit: None }));
    Ok(())
}

/// Call this when all of the job's tasks have ended, and in any case before the shell destroys its reactor.
pub fn stop() {
    EXIT_TIMER.set(None);
}

pub fn on_shell_lost(shell_rank: u32) {
    with_timer(|timer| {
        timer.begin(Exit::ShellLost(shell_rank), now());
        Ok(())
    });
}

fn with_timer(body: impl FnOnce(&mut ExitTimer) -> Result<()>) {
    if let Some(Err(error)) = EXIT_TIMER.with_borrow_mut(|timer| timer.as_mut().map(body)) {
        output::log(Level::Warning, &format!("the job's exit timer has failed: {error:#}"));
    }
}

/// Returns whether more answers will come.
fn on_answer(answer: &Future) -> bool {
    let answer = answer.get();
    with_timer(|timer| match &answer {
        Ok(answer) => {
            timer.on_event(&serde_json::from_str(answer["event"].as_str().unwrap_or_default())?)
        }
        // Flux's job-info module has been reloaded, or was out of reach.
        Err(_) => {
            timer.first_exit.is_none().then(|| timer.timer.set(WATCH_DELAY));
            Ok(())
        }
    });
    answer.is_ok()
}

impl ExitTimer {
    fn on_event(&mut self, event: &Value) -> Result<()> {
        if event["name"] == "shell.task-exit" {
            let task = &event["context"];
            let ending = Ending::from_wait_status(i32::deserialize(&task["wait_status"])?);
            let time = f64::deserialize(&event["timestamp"])?;
            self.begin(Exit::Task(Rank::deserialize(&task["rank"])?, ending), time);
        }
        Ok(())
    }

    /// `time` is that of the exit, in seconds since the epoch.
    fn begin(&mut self, exit: Exit, time: f64) {
        if self.first_exit.is_none() {
            self.first_exit = Some(exit);
            let passed = Duration::try_from_secs_f64(now() - time).unwrap_or_default();
            self.timer.set(FLUXS_DEFAULT.saturating_sub(passed));
        }
    }

    fn on_timer(&mut self) -> Result<()> {
        let Some(exit) = &self.first_exit else {
            let watch = self.shell.broker()?.watch_eventlog(self.job, events::EXEC)?;
            return watch.for_each(None, on_answer);
        };
        if !plugin::runs_exit_timer() {
            exception::end_job(self.shell, self.job, self.failure(exit));
        }
        Ok(())
    }

    fn failure(&self, exit: &Exit) -> Failure {
        let host = self.host_of(exit).unwrap_or_else(|_| "?".into());
        let (status, what) = match exit {
            Exit::Task(rank, ending) => {
                (ending.status().max(1), format!("rank {rank} on {host} {ending}"))
            }
            Exit::ShellLost(_) => (1, format!("the shell on {host} was lost")),
        };
        let seconds = FLUXS_DEFAULT.as_secs();
        let note = format!(
            "{what}, and other tasks ran on until exit-timeout={seconds}s had expired; \
             -o exit-timeout=none lets them finish"
        );
        Failure { status, note }
    }

    fn host_of(&self, exit: &Exit) -> Result<String> {
        let node = match *exit {
            Exit::Task(rank, _) => Layout::deserialize(self.shell.taskmap()?)?.node_of(rank),
            Exit::ShellLost(node) => Some(node),
        };
        let mut nodes = ResourceSet::read(&self.shell.info()?["R"])?.nodes.into_values();
        Ok(node.and_then(|node| nodes.nth(node as usize)).context("the job has no such node")?.host)
    }
}

//! Follows mpiexec's Flux job to its end: passes signals on, prints what the shells say, and finds the
//! exit status.

use std::io::{self, Write};
use std::process::{self, Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Error, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use flux_pmix_core::job::{Ending, Failure, JobId};
use flux_pmix_flux::api::broker::{ANY_BROKER, job_name};
use flux_pmix_flux::api::log::LogLevel;
use flux_pmix_flux::api::{Broker, SpareBroker};
use flux_pmix_flux::formats::events;
use flux_pmix_flux::formats::events::fatal_exception;
use flux_pmix_flux::formats::forwarding::MPIEXEC_IS_GONE;
use nix::sys::signal::{SigSet, Signal};
use serde_json::{Value, json};

use super::invocation::Invocation;
use crate::launch::inherited::{say, write_all};
use crate::launch::signals;
use crate::launch::supervisor::Supervisor;

/// If the job has no resources after this time, mpiexec tells the user that it is waiting.
const PROMPT_START: Duration = Duration::from_secs(1);

/// How long mpiexec stays for a job that a signal has ended. Flux kills the ranks after half of it.
const ENDING_LIMIT: Duration = Duration::from_secs(10);

/// A shell script that takes a job out of the queue if mpiexec is killed. The job's shells would end it
/// too, but only once it has its resources. mpiexec writes the script a line before a normal exit, so end
/// of input means that mpiexec was killed.
const CANCELLER: &str = r#"read -r _ || exec flux job raise --type=cancel "$1" "$2""#;

/// A job that is about to be submitted. Signals that come meanwhile are queued for it.
pub struct UnsubmittedJob {
    shared: Arc<Shared>,
    signals: Receiver<Signal>,
    /// The signal mask that we were started with.
    mask: SigSet,
    /// As under mpirun, a rank whose failure does not end the job does not affect the exit status.
    ignores_rank_failures: bool,
}

#[derive(Default)]
struct Shared {
    job: OnceLock<JobId>,
    /// The exit status, if mpiexec itself has ended the job.
    own_status: OnceLock<u8>,
    has_started: OnceLock<()>,
}

pub struct WatchedJob {
    shared: Arc<Shared>,
    ignores_rank_failures: bool,
    /// `None` for a job that starts at once.
    canceller: Option<Child>,
}

impl Shared {
    /// Errors are ignored here and in `cancel`: Flux refuses only for a job that is not running, or is over.
    fn signal(&self, broker: Broker, signal: Signal) {
        let request = json!({ "id": self.job.wait(), "signum": signal as i32 });
        let _ = broker.ask("job-manager.kill", ANY_BROKER, &request);
    }

    fn cancel(&self, broker: Broker, Failure { status, note }: Failure) {
        if self.own_status.set(status).is_ok() {
            let _ = broker
                .raise(*self.job.wait(), "cancel", &note, None)
                .and_then(|answer| answer.get());
        }
    }

    /// Runs on the signal thread. It may exit the process itself, as the main thread may be blocked
    /// by a slow reader of our output.
    fn on_signals(&self, broker: Broker, signals: &Receiver<Signal>) {
        // The status is set once a signal has ended the job.
        let (mut timeout, mut status) = (PROMPT_START, None::<u8>);
        let signal_ranks = |signal| self.signal(broker, signal);
        loop {
            let received = signals.recv_timeout(timeout);
            match (received.map(|it| Supervisor::LikeMpirun.on_signal(it, signal_ranks)), status) {
                (Ok(None), _) => {}
                (Ok(Some(failure)), None) => {
                    (timeout, status) = (ENDING_LIMIT, Some(failure.status));
                    self.cancel(broker, failure);
                }
                (Err(_) | Ok(Some(_)), Some(status)) => process::exit(status.into()),
                (Err(RecvTimeoutError::Disconnected), None) => return,
                (Err(RecvTimeoutError::Timeout), None) => {
                    timeout = Duration::MAX;
                    if self.has_started.get().is_none() {
                        let job = job_name(*self.job.wait());
                        say(&format!(
                            "mpiexec: job {job} is waiting for resources (see flux jobs)"
                        ));
                    }
                }
            }
        }
    }
}

impl UnsubmittedJob {
    /// Takes the signals over, so no other thread may have been started.
    pub fn new(invocation: &Invocation, starts_at_once: bool) -> Result<Self> {
        let (sender, signals) = mpsc::channel();
        let handled = [&signals::ENDING[..], &invocation.forwarded_signals()].concat();
        let mask = signals::forward(&handled, sender, |signal| signal)?;
        let runtime = &invocation.runtime;
        let ignores_rank_failures =
            runtime.fault_tolerant == Some(true) || runtime.fails_on_exit_code == Some(false);
        let shared = Shared {
            has_started: if starts_at_once { ().into() } else { OnceLock::new() },
            ..Shared::default()
        };
        Ok(Self { shared: shared.into(), signals, mask, ignores_rank_failures })
    }

    pub fn on_failed_stream(&self) -> impl Fn(Broker, Error) + Clone + Send + use<> {
        let shared = self.shared.clone();
        move |broker, error| shared.cancel(broker, Supervisor::LikeMpirun.on_failed_stream(&error))
    }

    pub fn watch(self, job: JobId) -> Result<WatchedJob> {
        let Self { shared, signals, mask, ignores_rank_failures } = self;
        shared.job.get_or_init(|| job);
        let is_queued = shared.has_started.get().is_none();
        let canceller = is_queued.then(|| start_canceller(job, mask)).transpose()?;
        let (spare, for_signals) = (SpareBroker::open(None)?, shared.clone());
        thread::Builder::new()
            .spawn(move || for_signals.on_signals(spare.into_broker(), &signals))?;
        Ok(WatchedJob { shared, ignores_rank_failures, canceller })
    }
}

fn start_canceller(job: JobId, mask: SigSet) -> Result<Child> {
    let mut command = Command::new("sh");
    // The terminal's signals are ours to act on.
    signals::detach(&mut command, mask);
    command.args(["-c", CANCELLER, "sh", &job.to_string(), MPIEXEC_IS_GONE]);
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn().context("cannot run sh")
}

impl WatchedJob {
    /// Returns the job's exit status, and why it was ended if it was.
    pub fn wait(&self, broker: Broker) -> Result<(u8, Option<String>)> {
        let job = *self.shared.job.wait();
        let mut watch = broker.watch_eventlog(job, events::MAIN)?;
        let (mut exception, mut log, mut of_ranks) = (None, None, 1);
        let status_in = |value: &Value| {
            value.as_i64().map(|status| Ending::from_wait_status(status as i32).status())
        };
        while let Some(event) = watch.next_event()? {
            let context = &event["context"];
            match event["name"].as_str().unwrap_or_default() {
                "alloc" => _ = self.shared.has_started.set(()),
                "start" => log = Some(print_log(job)?),
                "exception" => match fatal_exception(&event) {
                    Some(failure) => {
                        _ = exception
                            .get_or_insert((status_in(&context["wait_status"]), failure.note))
                    }
                    None => {
                        say(&format!("flux-pmix: {}", context["note"].as_str().unwrap_or_default()))
                    }
                },
                "finish" => {
                    of_ranks = status_in(&context["status"]).unwrap_or(1);
                    break;
                }
                _ => {}
            }
        }
        log.map(JoinHandle::join);
        Ok(match exception {
            Some((status, note)) => (status.unwrap_or(of_ranks.max(1)), Some(note)),
            None => (if self.ignores_rank_failures { 0 } else { of_ranks }, None),
        })
    }

    /// Prints why the job was ended, and returns mpiexec's exit status. Call it after the ranks' last output.
    pub fn finish(self, (status, cause): (u8, Option<String>)) -> Result<u8> {
        cause.iter().for_each(|cause| say(&format!("flux-pmix: {cause}")));
        if let Some(mut canceller) = self.canceller {
            // This line has the canceller exit. The write fails only if it has been killed already.
            let _ = canceller.stdin.take().map(|mut input| input.write_all(b"\n"));
            canceller.wait()?;
        }
        Ok(self.shared.own_status.get().copied().unwrap_or(status))
    }
}

/// Starts a thread that prints the job's output eventlog (RFC 24). That has the shells' own messages,
/// and the ranks' output if the job runs without our plugin.
fn print_log(job: JobId) -> Result<JoinHandle<Result<()>>> {
    let spare = SpareBroker::open(None)?;
    Ok(thread::Builder::new().spawn(move || {
        let broker = spare.into_broker();
        let mut exec = broker.watch_eventlog(job, events::EXEC)?;
        while exec.next_event()?.is_some_and(|event| !events::is_shell_init(&event)) {}
        let mut watch = broker.watch_eventlog(job, events::OUTPUT)?;
        while let Some(entry) = watch.next_event()? {
            let context = &entry["context"];
            let text = |key: &str| context[key].as_str().unwrap_or_default();
            // Fatal messages come again as the job's exception.
            let levels = LogLevel::Error as u64..=LogLevel::Notice as u64;
            match (context["level"].as_u64(), text("component")) {
                (None, _) if text("encoding") == "base64" => {
                    write_all(io::stderr(), &BASE64_STANDARD.decode(text("data"))?)?
                }
                (None, _) => write_all(io::stderr(), text("data").as_bytes())?,
                (Some(level), _) if !levels.contains(&level) => {}
                (_, "pmix") => say(&format!("flux-pmix: {}", text("message"))),
                (_, component) => say(&format!(
                    "flux-shell[{}]: {component}: {}",
                    context["rank"],
                    text("message")
                )),
            }
        }
        Ok(())
    })?)
}

//! An mpirun command line as one Flux job. `flux job attach` carries its input and output.

use std::io::{self, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{SysconfVar, sysconf};
use serde_json::{Value, json};

use super::parse::Invocation;
use crate::cli::install::Installation;
use crate::cli::running_job::STATE_RUN;
use crate::flux::api::broker::{ANY_BROKER, Broker, DEFAULT_URGENCY, job_name};
use crate::flux::formats::events::fatal_exception;
use crate::flux::formats::plan::{self, Plan};
use crate::flux::formats::resource_request::Pool;
use crate::local::signals::{self, Reaction};
use crate::model::{Ending, IdSet, JobId, Variables};

/// A job that has no resources by then is said to wait.
const PROMPT_START: Duration = Duration::from_secs(1);

/// The plugin replaces this with each rank's program, so no rank runs without it.
const WITHOUT_PLUGIN: [&str; 3] = [
    "sh",
    "-c",
    "echo 'mpiexec: Flux does not find the PMIx plugin; run flux-pmix doctor' >&2; exit 1",
];

/// Waits for a line from us. End of input instead means that we were killed.
const CANCELLER: &str =
    r#"read -r _ || exec flux job raise --type=cancel "$1" 'mpiexec was killed'"#;

pub fn run(invocation: &mut Invocation, environment: Variables) -> Result<u8> {
    let broker = Broker::open()?;
    let mut pool = Pool::new(&broker.ask("resource.sched-status", 0, &json!({}))?, |_| Ok(()))?;
    pool.alias(broker.rank()?, "localhost");
    let cpus = IdSet::below(sysconf(SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1) as u32);
    let placed = invocation.place(&pool, "localhost", &cpus, &environment)?;
    let app = placed.apps.first().context("no program was given")?;
    let pmix: Value = placed.pmix_options.iter().cloned().collect();
    let system = json!({
        "duration": 0,
        "cwd": app.cwd,
        "environment": job_environment(environment),
        "job": { "name": app.argv[0].rsplit('/').next() },
        "shell": { "options": {
            "mpi": "openmpi@5",
            "pmix": pmix,
            "exit-timeout": "none",
            "output": { "limit": "1G" },
            plan::OPTION.to_str()?: Plan { apps: placed.apps.clone(), rules: placed.rules, ..Plan::default() },
        } },
    });
    let request = pool.request(&invocation.programs(), &placed.placement, 0);
    let jobspec = request.into_jobspec(&WITHOUT_PLUGIN.map(str::to_owned), system);

    let (sender, signals) = mpsc::channel();
    let handled = [&signals::HANDLED[..], &[Signal::SIGCHLD]].concat();
    let mask = signals::forward(&handled, sender, |signal| signal)?;
    invocation.output.around(placed.placement.layout.size(), || {
        let id =
            broker.submit(&jobspec, DEFAULT_URGENCY)?.job_id().context("Flux refused the job")?;
        let job = Job { broker, id, mask };
        let mut canceller = job
            .helper("sh")
            .args(["-c", CANCELLER, "sh", &job.id.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let status = job.supervise(job.attach(invocation)?, &signals)?;
        if let Some(mut input) = canceller.stdin.take() {
            input.write_all(b"\n")?;
        }
        canceller.wait()?;
        // As under mpirun, the deaths that a job has survived do not count.
        Ok(if invocation.fault_tolerant && !job.has_exception()? { 0 } else { status })
    })
}

fn job_environment(mut environment: Variables) -> Variables {
    for (name, _) in
        env::vars_os().filter(|(name, value)| name.to_str().and(value.to_str()).is_none())
    {
        let name = name.to_string_lossy();
        eprintln!("mpiexec: warning: the ranks do not get {name}, as it is not UTF-8");
        environment.remove(&*name);
    }
    if let Some(installation) = Installation::find() {
        let dir = installation.rc_dir().display().to_string();
        let dirs = environment.entry("FLUX_SHELL_RC_PATH".into()).or_default();
        if !dirs.split(':').any(|known| known == dir) {
            *dirs = if dirs.is_empty() { dir } else { format!("{dirs}:{dir}") };
        }
    }
    environment
}

struct Job {
    broker: Broker,
    id: JobId,
    /// The signal mask that we were started with.
    mask: SigSet,
}

impl Job {
    /// It is out of reach of the terminal's signals, which are ours to act on.
    fn helper(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        signals::detach(&mut command, self.mask);
        command
    }

    fn attach(&self, invocation: &Invocation) -> Result<Child> {
        let mut command = self.helper("flux");
        let labels = invocation.output.needs_labels().then_some("--label-io");
        let stdin_ranks = format!("--stdin-ranks={}", invocation.stdin.unwrap_or(0));
        command.args(["job", "attach"]).args(labels).arg(stdin_ranks).arg(self.id.to_string());
        command.env("FLUX_ATTACH_NONINTERACTIVE", "1").stdin(match invocation.stdin {
            None => Stdio::null(),
            Some(_) if io::stdin().is_terminal() => Stdio::piped(),
            Some(_) => Stdio::inherit(),
        });
        let mut child = command.spawn().context("cannot run flux job attach")?;
        if let Some(pipe) = child.stdin.take() {
            thread::Builder::new().spawn(move || signals::copy_input(pipe))?;
        }
        Ok(child)
    }

    fn supervise(&self, mut attach: Child, signals: &Receiver<Signal>) -> Result<u8> {
        let (mut patience, mut ended_by) = (PROMPT_START, None);
        loop {
            if let Some(status) = attach.try_wait()? {
                let status = Ending::from_wait_status(status.into_raw());
                // It dies when our output is closed, and the job would go on unseen.
                if let Ending::Signal(_) = status {
                    self.cancel("its output was closed");
                }
                return Ok(ended_by.map_or(status.status(), |signal| 128 + signal as u8));
            }
            match signals.recv_timeout(patience) {
                Err(RecvTimeoutError::Timeout) => {
                    patience = Duration::MAX;
                    if self.state()?.is_some_and(|state| state < STATE_RUN.into()) {
                        let name = job_name(self.id);
                        eprintln!("mpiexec: job {name} is waiting for resources (see flux jobs)");
                    }
                }
                Ok(Signal::SIGCHLD) | Err(RecvTimeoutError::Disconnected) => {}
                Ok(signal) => match signals::reaction_to(signal) {
                    Reaction::End if ended_by.is_some() => attach.kill()?,
                    Reaction::End => {
                        ended_by = Some(signal);
                        self.cancel(&format!("mpiexec got {signal}"));
                    }
                    Reaction::Forward => self.signal(signal),
                    Reaction::Suspend => {
                        self.signal(Signal::SIGSTOP);
                        signals::suspend_self();
                    }
                },
            }
        }
    }

    /// Flux refuses this and the next only for a job that is not running, or is over.
    fn signal(&self, signal: Signal) {
        let request = json!({ "id": self.id, "signum": signal as i32 });
        let _ = self.broker.ask("job-manager.kill", ANY_BROKER, &request);
    }

    fn cancel(&self, note: &str) {
        let _ = self.broker.raise(self.id, "cancel", note, None).and_then(|answer| answer.get());
    }

    fn state(&self) -> Result<Option<u64>> {
        let request = json!({ "id": self.id, "attrs": ["state"] });
        Ok(self.broker.ask("job-list.list-id", ANY_BROKER, &request)?["job"]["state"].as_u64())
    }

    fn has_exception(&self) -> Result<bool> {
        let request = json!({ "id": self.id, "keys": ["eventlog"], "flags": 0 });
        let found = self.broker.ask("job-info.lookup", ANY_BROKER, &request)?;
        let eventlog = found["eventlog"].as_str().unwrap_or_default();
        let mut events = eventlog.lines().flat_map(serde_json::from_str::<Value>);
        Ok(events.any(|event| fatal_exception(&event).is_some()))
    }
}

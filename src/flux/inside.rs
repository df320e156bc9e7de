//! The ranks of jobs spawned inside. They are no tasks, so what Flux does for those is done here.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::api::reactor::Watcher;
use super::api::shell::Shell;
use super::api::subprocess::{Event, Subprocess};
use super::lifeline::Lifeline;
use super::mailbox::{self, Mail};
use super::{line_buffering, setxid};
use crate::job::{Ending, IdSet, Namespace, Proc, Stream, Variables};
use crate::launch::binding::cpu_set;
use crate::node::InsideRank;
use crate::protocol::Input;

pub struct InsideRanks {
    shell: Shell,
    pids: Rc<RefCell<BTreeMap<Proc, i32>>>,
    lifelines: Vec<(Namespace, Lifeline)>,
    /// `CUDA_VISIBLE_DEVICES`, which Flux may have set for each task alone.
    gpus: Option<String>,
    _signal_watchers: [Watcher; 3],
}

impl InsideRanks {
    pub fn new(shell: Shell) -> Result<Self> {
        fn forward<const SIGNAL: i32>() {
            mailbox::post(Mail::ShellSignal(SIGNAL));
        }
        let broker = shell.broker()?;
        let signal_watchers = [
            Watcher::on_signal(broker, libc::SIGINT, forward::<{ libc::SIGINT }>)?,
            Watcher::on_signal(broker, libc::SIGTERM, forward::<{ libc::SIGTERM }>)?,
            Watcher::on_signal(broker, libc::SIGALRM, forward::<{ libc::SIGALRM }>)?,
        ];
        let gpus: IdSet =
            shell.own_rank_info()?["resources"]["gpus"].as_str().unwrap_or_default().parse()?;
        let gpus = (!gpus.is_empty() && shell.option(c"gpu-affinity")? != "off")
            .then(|| gpus.iter().map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(","));
        Ok(Self {
            shell,
            pids: Rc::default(),
            lifelines: Vec::new(),
            gpus,
            _signal_watchers: signal_watchers,
        })
    }

    /// The shell stays for as long as the process does.
    pub fn start(&mut self, rank: InsideRank, line_buffered: bool) -> Result<i32> {
        let (job, owner, cpus) = (rank.job, rank.output, rank.cpus.map(cpu_set).transpose()?);
        let proc = Proc { job: job.map.name, rank: rank.rank };
        let (_, app) = job.app_of(proc.rank).context("a rank has no program")?;
        let environment: Vec<_> =
            self.environment(rank).iter().map(|(name, value)| format!("{name}={value}")).collect();
        let lifeline = Lifeline::new()?;
        let before_exec = || {
            if line_buffered && let Err(error) = line_buffering::insert_terminal() {
                eprintln!("pmix: {error:#}");
            }
            lifeline.attach();
            setxid::restore();
            if let Some(cpus) = &cpus {
                // These are among the shell's own CPUs, so it cannot fail.
                let _ = nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), cpus);
            }
        };
        let (shell, pids) = (self.shell, self.pids.clone());
        let on_event = move |event: Event| match event {
            Event::Line(stream, line) => {
                let stream = if stream == c"stdout" { Stream::Stdout } else { Stream::Stderr };
                mailbox::post(Mail::Output(
                    owner,
                    stream,
                    String::from_utf8_lossy(line).into_owned(),
                ));
            }
            Event::Ended(status) => {
                pids.borrow_mut().remove(&proc);
                let exited = Input::Exited(proc.rank, Ending::from_wait_status(status));
                mailbox::deliver(Input::Of(proc.job, Box::new(exited)));
                mailbox::or_fail(shell.let_go());
            }
        };
        let subprocess = Subprocess {
            argv: &app.argv,
            environment: &environment,
            cwd: &app.cwd,
            before_exec: &before_exec,
        };
        let program = app.argv.first().map_or("", String::as_str);
        let pid = subprocess.start(shell.broker()?, on_event).with_context(|| {
            format!("rank {} on {} cannot run {program}", proc.rank, job.host())
        })?;
        self.pids.borrow_mut().insert(proc, pid);
        // Closing a job's lifelines kills what its ranks have left running.
        self.lifelines.retain(|(job, _)| self.pids.borrow().keys().any(|proc| proc.job == *job));
        self.lifelines.push((proc.job, lifeline));
        shell.hold().map(|()| pid)
    }

    fn environment(&self, InsideRank { job, rank, changes, .. }: InsideRank) -> Variables {
        let mut variables = job.variables.clone();
        let numbers = [
            ("FLUX_TASK_RANK", rank),
            ("FLUX_TASK_LOCAL_ID", job.local_ranks().position(rank).unwrap_or(0)),
            ("FLUX_JOB_SIZE", job.map.size()),
            ("FLUX_JOB_NNODES", job.map.nodes.len()),
        ];
        variables.extend(numbers.map(|(name, number)| (name.to_owned(), number.to_string())));
        variables.extend(self.gpus.clone().map(|gpus| ("CUDA_VISIBLE_DEVICES".to_owned(), gpus)));
        variables.retain(|name, _| !changes.unset.contains(name));
        variables.extend(changes.set);
        variables
    }

    /// For the ranks of one job, or of all.
    pub fn signal(&self, job: Option<Namespace>, signal: i32) {
        for (_, &pid) in
            self.pids.borrow().iter().filter(|(proc, _)| job.is_none_or(|job| proc.job == job))
        {
            // SAFETY: killpg takes any numbers. nix's wrapper knows no real-time signals.
            unsafe { libc::killpg(pid, signal) };
        }
    }
}

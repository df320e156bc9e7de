//! The processes of a pretend node: its job's ranks, and those spawned inside that.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;

use super::process;
use crate::job::{IdSet, Job, Namespace, Proc, Rank, Stream};
use crate::launch::environment::Changes;
use crate::launch::terminal::Terminal;

pub struct Ranks {
    pub running: HashMap<Pid, Proc>,
    /// The streams that may still hold output that the launcher wants.
    pub undrained: usize,
    pub line_buffered: bool,
    /// Called on another thread when one stream has all been written.
    on_drained: Arc<dyn Fn() + Send + Sync>,
    /// The signal mask that the node was started with.
    mask: SigSet,
}

pub struct RankPlan<'a> {
    pub job: &'a Job,
    pub rank: Rank,
    /// The user's own command, which need not be UTF-8. `None` for the rank's program in the job.
    pub command: Option<&'a [OsString]>,
    pub changes: Changes,
    pub cpus: Option<&'a IdSet>,
    pub label: String,
    pub reads_input: bool,
}

impl Ranks {
    pub fn new(mask: SigSet, on_drained: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            running: HashMap::new(),
            undrained: 0,
            line_buffered: true,
            on_drained: Arc::new(on_drained),
            mask,
        }
    }

    /// Returns the process id.
    pub fn start(&mut self, plan: RankPlan) -> Result<i32> {
        let RankPlan { job, rank, changes, cpus, label, .. } = plan;
        let (_, app) = job.app_of(rank).context("a rank has no program")?;
        let of_app: Vec<OsString> = app.argv.iter().map(Into::into).collect();
        let (program, arguments) =
            plan.command.unwrap_or(&of_app).split_first().context("no program was given")?;
        let mut command = Command::new(program);
        if plan.command.is_none() {
            command.current_dir(&app.cwd);
        }
        let stdin = if plan.reads_input { Stdio::inherit() } else { Stdio::null() };
        // With no terminal to be had, the rank's output is only buffered more.
        let (stdout, writer): (OwnedFd, OwnedFd) = match self.line_buffered.then(Terminal::open) {
            Some(Ok(Terminal { reader, writer })) => (reader, writer),
            _ => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        command.args(arguments).stdin(stdin).stdout(writer).stderr(Stdio::piped());
        changes.unset.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(changes.set);
        process::prepare_rank(&mut command, cpus, self.mask)?;

        let failure = || format!("rank {rank} on {} cannot run {}", job.host(), program.display());
        let mut child = command.spawn().with_context(failure)?;
        let pid = Pid::from_raw(child.id() as i32);
        self.running.insert(pid, Proc { job: job.map.name, rank });
        self.pump(pid, File::from(stdout), Stream::Stdout, label.clone())?;
        if let Some(stderr) = child.stderr.take() {
            self.pump(pid, stderr, Stream::Stderr, label)?;
        }
        Ok(pid.as_raw())
    }

    fn pump(
        &mut self,
        rank: Pid,
        pipe: impl Read + Send + 'static,
        to: Stream,
        label: String,
    ) -> Result<()> {
        let on_drained = self.on_drained.clone();
        process::pump(rank, pipe, to, label, move || on_drained())?;
        self.undrained += 1;
        Ok(())
    }

    /// For the ranks of one job, or of all.
    pub fn signal(&self, job: Option<Namespace>, number: i32) {
        let chosen = self.running.iter().filter(|(_, proc)| job.is_none_or(|job| proc.job == job));
        chosen.for_each(|(&group, _)| _ = killpg(group, Signal::try_from(number).ok()));
    }
}

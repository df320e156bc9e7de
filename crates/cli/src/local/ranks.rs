//! The processes of a pretend node: its job's ranks, and those spawned inside that.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use flux_pmix_core::job::{Proc, Runner, Stream};
use flux_pmix_flux::transfer::output::{self, Frame};
use flux_pmix_inspect::framing;
use flux_pmix_server::node::RankLaunch;
use flux_pmix_server::rank::binding::Binding;
use flux_pmix_server::rank::redirection::spawn_copier;
use flux_pmix_server::rank::terminal::Terminal;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;

use super::process;

/// Called on another thread when one stream has all been written.
type OnDrained = Arc<dyn Fn() + Send + Sync>;

pub struct Ranks {
    pub running: HashMap<Pid, (Proc, Runner)>,
    /// How many streams may still hold output that the launcher wants.
    pub undrained: usize,
    /// The socket to the launcher. A write blocks while the launcher's own output does.
    output: Arc<Mutex<UnixStream>>,
    is_raw: bool,
    on_drained: OnDrained,
    /// The signal mask that the node was started with.
    mask: SigSet,
}

/// Ignores a failed write: the launcher is then gone, which the node's link is about to report.
fn send(output: &Mutex<UnixStream>, frame: &Frame) {
    let _ = framing::write(&output.lock().unwrap_or_else(PoisonError::into_inner), frame);
}

impl Ranks {
    pub fn new(mask: SigSet, is_raw: bool, on_drained: OnDrained) -> Result<Self> {
        let output = Arc::new(Mutex::new(process::inherited_output()?));
        Ok(Self { running: HashMap::new(), undrained: 0, output, is_raw, on_drained, mask })
    }

    pub fn write(&self, frame: &Frame) {
        send(&self.output, frame);
    }

    /// Starts a rank, and returns its process id. `words` is the user's command, which need not be
    /// UTF-8. Unless it is empty, it is run instead of the job's `argv`.
    pub fn start(
        &mut self,
        launch: RankLaunch,
        words: &[OsString],
        reads_input: bool,
    ) -> Result<i32> {
        let RankLaunch { job, rank, environment: changes, cpus } = launch;
        let owner = job.output_owner(rank).rank;
        let (_, app) = job.app_of(rank).context("a rank has no program")?;
        let of_app: Vec<OsString> = app.argv.iter().map(Into::into).collect();
        let (program, arguments) =
            words.split_first().or(of_app.split_first()).context("no program was given")?;
        let mut command = Command::new(program);
        if words.is_empty() {
            command.current_dir(&app.cwd);
        }
        let stdin = if reads_input { Stdio::inherit() } else { Stdio::null() };
        // If no pseudo-terminal can be opened, a pipe will do: the rank only buffers its output more.
        let (stdout, writer): (OwnedFd, OwnedFd) = match job.is_line_buffered().then(Terminal::open)
        {
            Some(Ok(Terminal { reader, writer })) => (reader, writer),
            _ => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        command.args(arguments).stdin(stdin).stdout(writer).stderr(Stdio::piped());
        changes.unset.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(changes.set);
        let binding = cpus.map(|cpus| Binding::new(job, cpus)).transpose()?;
        process::prepare_rank(&mut command, binding, self.mask);

        let failure = || format!("rank {rank} on {} cannot run {}", job.host(), program.display());
        let mut child = command.spawn().with_context(failure)?;
        let pid = Pid::from_raw(child.id() as i32);
        self.running.insert(pid, (Proc { job: job.map.name, rank }, job.runner));
        let stderr = child.stderr.take().map(|pipe| (pipe.into(), Stream::Stderr));
        for (pipe, stream) in [(stdout, Stream::Stdout)].into_iter().chain(stderr) {
            let (on_drained, to, is_raw) =
                (self.on_drained.clone(), self.output.clone(), self.is_raw);
            spawn_copier(move || {
                output::pump(File::from(pipe), is_raw, |bytes| {
                    send(&to, &Frame { rank: owner, stream, bytes })
                });
                on_drained();
            })?;
            self.undrained += 1;
        }
        Ok(pid.as_raw())
    }

    /// Signals the ranks of the host's job. Those of spawned jobs are signalled by the `Node`.
    pub fn signal(&self, number: i32) {
        let own = self.running.iter().filter(|(_, (_, runner))| *runner == Runner::Host);
        own.for_each(|(&group, _)| _ = killpg(group, Signal::try_from(number).ok()));
    }
}

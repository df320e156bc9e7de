//! What a node needs from whatever launched it.

use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::job::report::Report;
use crate::job::spawn::{Origin, OutputOwner, SeparateJob};
use crate::job::{Address, IdSet, Job, JobId, Level, Namespace, Rank, Stream};
use crate::launch::environment::Changes;

/// A rank of a job that is spawned inside the host's own.
#[doc(hidden)]
pub struct InsideRank<'a> {
    pub job: &'a Job,
    pub rank: Rank,
    pub changes: Changes,
    /// `None` for all of the job's.
    pub cpus: Option<&'a IdSet>,
    pub output: OutputOwner,
}

/// No method may block: one that has a result gives it later, as an `Input` of the protocol.
pub trait Host {
    /// Messages to one address must arrive in order.
    fn send(&mut self, to: Address, message: &[u8]) -> Result<()>;
    fn log(&mut self, level: Level, text: &str);
    /// Adds whole lines to a local rank's output.
    fn output(&mut self, rank: Rank, stream: Stream, text: &str);
    /// Ends the whole job with an exit status.
    fn fail(&mut self, status: u8, note: &str);
    /// The node may now be stopped. Until then, other nodes may need it even if it has no ranks.
    fn release(&mut self);
    /// Starts a job like `parent`, on some of `hosts` if any are named, and passes its output on.
    /// Unless this fails, it leads to `Input::Child`.
    fn spawn(&mut self, parent: &Job, origin: Origin, hosts: &[String]) -> Result<()>;
    fn cancel(&mut self, child: Namespace) -> Result<()>;
    /// Leads to `Input::JobEnded`.
    fn watch(&mut self, job: JobId) -> Result<()>;
    /// Leads to `Input::JobsListed`.
    fn list_jobs(&mut self) -> Result<()>;
    /// May lead to `Input::Probed`.
    #[doc(hidden)]
    fn probe(&mut self, _node: Address) -> Result<()> {
        Ok(())
    }
    /// [`Self::spawn`] with all of the hints. Returns whether the job has been placed already.
    #[doc(hidden)]
    fn submit(&mut self, parent: &Job, job: SeparateJob) -> Result<bool> {
        let hosts = job.host_names();
        self.spawn(parent, job.origin, &hosts).map(|()| false)
    }
    /// Like [`Self::cancel`], but the job must not start, and its end is not reported.
    #[doc(hidden)]
    fn withdraw(&mut self, child: Namespace) -> Result<()> {
        self.cancel(child)
    }
    /// Returns the process id. It leads to `Input::Exited` of that job.
    #[doc(hidden)]
    fn start_rank(&mut self, _rank: InsideRank) -> Result<i32> {
        bail!("this host cannot start processes")
    }
    /// For the local ranks of a job spawned inside, and what they have started.
    #[doc(hidden)]
    fn signal(&mut self, _job: Namespace, _signal: i32) {}
    /// The `flux-pmix` command of this installation, which unwinds stacks.
    #[doc(hidden)]
    fn command_path(&self) -> Result<PathBuf> {
        bail!("this host cannot sample stacks")
    }
    /// What the user types to `ps`, `stacks` or `release` this job, if there is a way.
    #[doc(hidden)]
    fn how_to(&self, _command: &str) -> Option<String> {
        None
    }
    /// The outcome of the host's own command with this ticket.
    #[doc(hidden)]
    fn report(&mut self, _ticket: u64, _report: &Report) {}
    /// [`Self::output`] for a rank that may be on another node.
    #[doc(hidden)]
    fn output_as(&mut self, owner: OutputOwner, stream: Stream, text: &str) {
        self.output(owner.rank, stream, text);
    }
}

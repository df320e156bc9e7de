//! What a node needs from whatever launched it.

use std::path::PathBuf;

use anyhow::Result;
use flux_pmix_core::input::{Ticket, Time};
use flux_pmix_core::inspection::Record;
use flux_pmix_core::inspection::report::Report;
use flux_pmix_core::job::{
    Address, Child, Failure, JobId, JobSpec, Level, Namespace, OutputOwner, Rank, Stream,
};
use flux_pmix_core::notation::IdSet;

use crate::rank::environment::Changes;

/// What one local rank is started with.
pub struct RankLaunch<'a> {
    pub job: &'a JobSpec,
    pub rank: Rank,
    pub environment: Changes,
    /// The CPUs to bind the rank to. `None` if it is not bound.
    pub cpus: Option<&'a IdSet>,
}

/// The services of whatever runs a node. No method may block: one that has a result gives it later, as an
/// `Input`.
pub trait Host {
    /// The current time, counted from any moment before the node was started.
    fn now(&self) -> Time;
    /// Messages to one address must arrive in order.
    fn send(&mut self, to: Address, message: &[u8]) -> Result<()>;
    fn log(&mut self, level: Level, text: &str);
    /// Adds whole lines to the output of a rank, which may be on another node.
    fn output(&mut self, owner: OutputOwner, stream: Stream, lines: &[u8]);
    /// Gives the user the outcome of the command with this ticket.
    fn report(&mut self, ticket: Ticket, report: &Report);
    /// Adds a report to the job's eventlog, if the host keeps one.
    fn record(&mut self, record: Record, text: &str);
    /// Ends the host's job.
    fn fail(&mut self, failure: Failure);
    /// The host's job uses PMIx, so the host must stay until [`Self::release`]. It is called once.
    fn engage(&mut self, job: &JobSpec) -> Result<()>;
    /// The node may now be stopped. Until then, other nodes may need it even if it has no ranks.
    fn release(&mut self);

    /// Signs bytes in the name of the job's owner. Where nobody else can send to nodes, a signature may
    /// be empty.
    fn sign(&self, payload: &[u8]) -> Result<String>;
    /// Fails unless a node of the job's owner has made this signature of these bytes.
    fn verify(&self, payload: &[u8], signature: &str) -> Result<()>;
    /// Starts a rank of a child on this node, and returns its process id. It leads to `Input::Exited`.
    fn start_rank(&mut self, launch: RankLaunch) -> Result<i32>;
    /// Runs a child as a job like `parent`, and passes its output on. Returns whether that job has been
    /// placed already. Unless this fails, it leads to `Input::Child`.
    fn submit(&mut self, parent: &JobSpec, child: Child) -> Result<bool>;
    fn cancel(&mut self, child: Namespace) -> Result<()>;
    /// Like [`Self::cancel`], but the job must not start, and its end need not be reported.
    fn withdraw(&mut self, child: Namespace) -> Result<()>;

    /// Watches a job for its failure or end. Leads to `Input::JobEnded`.
    fn watch(&mut self, job: JobId) -> Result<()>;
    /// Finds the leaders of the user's other jobs. Leads to `Input::JobsListed`.
    fn list_jobs(&mut self) -> Result<()>;
    /// Asks whether a node is there, and which wire format it uses. May lead to `Input::Probed`.
    fn probe(&mut self, node: Address) -> Result<()>;
    /// The `flux-pmix` command of this installation, which unwinds stacks.
    fn command_path(&self) -> Result<PathBuf>;
}

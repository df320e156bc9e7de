//! What a node needs from whatever launched it.

use anyhow::Result;

use crate::job::spawn::Origin;
use crate::job::{Address, Job, JobId, Level, Namespace, Rank, Stream};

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
}

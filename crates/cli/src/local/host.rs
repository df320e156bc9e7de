//! The [`Host`] that a node gets without Flux. The launcher does most of its work.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use flux_pmix_core::input::{Ticket, Time};
use flux_pmix_core::inspection::Record;
use flux_pmix_core::inspection::report::Report;
use flux_pmix_core::job::{
    Address, Child, Failure, JobId, JobMap, JobSpec, Level, Namespace, OutputOwner, Stream,
};
use flux_pmix_core::placement::{self, Candidate, Placement, Program};
use flux_pmix_flux::transfer::output::Frame;
use flux_pmix_server::node::{Host, RankLaunch};
use nix::unistd::gethostname;

use super::link::{self, ToLauncher};
use super::process;
use super::ranks::Ranks;

pub struct LocalHost {
    pub link: UnixStream,
    pub ranks: Ranks,
    /// How many cores each pretend node has: all of the machine's.
    pub cores: u32,
    pub verbose: bool,
    pub started: Instant,
    pub released: bool,
    /// Whether the node has called `list_jobs`, and still waits for `Input::JobsListed`.
    pub listing: bool,
}

impl LocalHost {
    /// Ignores a failed write: the launcher is then gone, which the link's reader thread is about to report.
    pub fn tell(&self, frame: &ToLauncher) {
        let _ = link::write(&self.link, frame);
    }
}

impl Host for LocalHost {
    fn now(&self) -> Time {
        self.started.elapsed()
    }

    fn send(&mut self, to: Address, message: &[u8]) -> Result<()> {
        self.tell(&ToLauncher::Message(to, Bytes::copy_from_slice(message)));
        Ok(())
    }

    fn log(&mut self, level: Level, text: &str) {
        if level != Level::Debug || self.verbose {
            process::say(text);
        }
    }

    fn output(&mut self, owner: OutputOwner, stream: Stream, lines: &[u8]) {
        self.ranks.write(&Frame { rank: owner.rank, stream, bytes: Bytes::copy_from_slice(lines) });
    }

    /// Does nothing, as commands such as `flux-pmix ps` cannot reach a pretend node.
    fn report(&mut self, _: Ticket, _: &Report) {}

    /// Does nothing, as there is no eventlog without Flux.
    fn record(&mut self, _: Record, _: &str) {}

    fn fail(&mut self, failure: Failure) {
        self.tell(&ToLauncher::Fail(failure));
    }

    /// Nothing is queued here: the child gets pretend nodes of its own, named as the parent's are.
    fn submit(&mut self, parent: &JobSpec, mut child: Child) -> Result<bool> {
        let machine = gethostname()?.to_string_lossy().into_owned();
        let stays = child.apps.iter().all(|app| app.mapping.is_indifferent());
        let nodes = if stays { vec![parent.node] } else { parent.map.node_indexes().collect() };
        let names = |&node| vec![parent.map.host_name(node).to_owned(), machine.clone()];
        let candidates: Vec<_> =
            nodes.iter().map(|node| Candidate::counted(names(node), self.cores)).collect();
        child.apps.iter_mut().for_each(|app| _ = app.mapping.oversubscribe.get_or_insert(true));
        let programs: Vec<_> = child.apps.iter().map(Program::from).collect();
        let Placement { nodes: used, layout, .. } = placement::place(&programs, &candidates, 0)?;
        let (name, used) = (child.origin.name, used.iter().map(|node| nodes[node.place]));
        let map = JobMap { id: link::id_of(name), ..parent.map.for_child(name, layout, used) };
        self.tell(&ToLauncher::Spawn(Box::new((map, child))));
        Ok(true)
    }

    /// No signature is needed: messages come only from the launcher, over an unnamed socket pair.
    fn sign(&self, _: &[u8]) -> Result<String> {
        Ok(String::new())
    }

    fn verify(&self, _: &[u8], _: &str) -> Result<()> {
        Ok(())
    }

    fn start_rank(&mut self, launch: RankLaunch) -> Result<i32> {
        self.ranks.start(launch, &[], false)
    }

    fn withdraw(&mut self, child: Namespace) -> Result<()> {
        self.cancel(child)
    }

    fn cancel(&mut self, child: Namespace) -> Result<()> {
        self.tell(&ToLauncher::Cancel(child));
        Ok(())
    }

    fn watch(&mut self, job: JobId) -> Result<()> {
        self.tell(&ToLauncher::Watch(job));
        Ok(())
    }

    fn list_jobs(&mut self) -> Result<()> {
        self.listing = true;
        Ok(())
    }

    fn command_path(&self) -> Result<PathBuf> {
        Ok(crate::install::RUNNING_PROGRAM.into())
    }

    /// No probe is needed: all nodes run the launcher's own version, and the launcher reports a lost one.
    fn probe(&mut self, _: Address) -> Result<()> {
        Ok(())
    }

    /// A pretend node always stays until it is released.
    fn engage(&mut self, _: &JobSpec) -> Result<()> {
        Ok(())
    }

    fn release(&mut self) {
        self.released = true;
    }
}

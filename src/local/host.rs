//! The [`Host`] that a node gets without Flux. The launcher does most of its work.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Result, bail};
use bytes::Bytes;
use nix::unistd::gethostname;

use super::link::{self, ToLauncher};
use super::process;
use super::ranks::{RankPlan, Ranks};
use crate::job::spawn::{Origin, SeparateJob};
use crate::job::{Address, Failure, Job, JobId, JobMap, Level, Namespace, NodeIndex, Rank, Stream};
use crate::launch::placement::{self, Candidate, Placement, Program};
use crate::node::{Host, InsideRank};

pub struct LocalHost {
    pub link: UnixStream,
    pub ranks: Ranks,
    /// How many each pretend node has: all of the machine's.
    pub cores: u32,
    pub verbose: bool,
    pub label_io: bool,
    pub released: bool,
    /// Whether the node is owed a list of the user's other jobs.
    pub listing: bool,
}

impl LocalHost {
    pub fn label(&self, rank: Rank) -> String {
        if self.label_io { format!("{rank}: ") } else { String::new() }
    }

    /// If the launcher is gone, the link's reader is about to say so.
    pub fn tell(&self, frame: &ToLauncher) {
        let _ = link::write(&self.link, frame);
    }
}

impl Host for LocalHost {
    fn send(&mut self, to: Address, message: &[u8]) -> Result<()> {
        self.tell(&ToLauncher::Message(to, Bytes::copy_from_slice(message)));
        Ok(())
    }

    fn log(&mut self, level: Level, text: &str) {
        if level != Level::Debug || self.verbose {
            let _ =
                process::write_line(Stream::Stderr, "flux-pmix: ", format!("{text}\n").as_bytes());
        }
    }

    fn output(&mut self, rank: Rank, stream: Stream, text: &str) {
        for line in text.split_inclusive('\n') {
            let _ = process::write_line(stream, &self.label(rank), line.as_bytes());
        }
    }

    fn fail(&mut self, status: u8, note: &str) {
        self.tell(&ToLauncher::Fail(Failure { status, note: note.to_owned() }));
    }

    fn spawn(&mut self, _: &Job, _: Origin, _: &[String]) -> Result<()> {
        bail!("a node submits its children")
    }

    /// Nothing is queued here: the child gets pretend nodes of its own, named as the parent's are.
    fn submit(&mut self, parent: &Job, job: SeparateJob) -> Result<bool> {
        let SeparateJob { origin, mut mappings, .. } = job;
        let machine = gethostname()?.to_string_lossy().into_owned();
        let nodes: Vec<NodeIndex> = match mappings.iter().all(|mapping| mapping.is_indifferent()) {
            true => vec![parent.node()],
            false => parent.map.node_indexes().collect(),
        };
        let names = |&node| vec![parent.map.host_name(node).to_owned(), machine.clone()];
        let candidates: Vec<_> = nodes
            .iter()
            .map(|node| Candidate { names: names(node), free_cores: self.cores })
            .collect();
        mappings.iter_mut().for_each(|mapping| _ = mapping.oversubscribe.get_or_insert(true));
        let programs = origin.apps.iter().zip(&mappings);
        let programs: Vec<_> = programs
            .map(|(app, mapping)| Program { ranks: Some(app.ranks.len()), mapping })
            .collect();
        let Placement { nodes: used, layout, .. } = placement::place(&programs, &candidates, 0)?;
        let used = used.iter().map(|&(place, _)| nodes[place]);
        let map = JobMap {
            id: link::id_of(origin.name),
            name: origin.name,
            layout,
            nodes: used.clone().filter_map(|node| Some(parent.map.broker_of(node)?.0)).collect(),
            hosts: used.map(|node| parent.map.host_name(node).to_owned()).collect(),
            fault_tolerant: parent.map.fault_tolerant,
        };
        self.tell(&ToLauncher::Spawn(Box::new((map, origin, mappings))));
        Ok(true)
    }

    fn start_rank(
        &mut self,
        InsideRank { job, rank, changes, cpus, output }: InsideRank,
    ) -> Result<i32> {
        let label = self.label(output.rank);
        self.ranks.start(RankPlan {
            job,
            rank,
            command: None,
            changes,
            cpus,
            label,
            reads_input: false,
        })
    }

    fn signal(&mut self, job: Namespace, signal: i32) {
        self.ranks.signal(Some(job), signal);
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
        Ok(std::env::current_exe()?)
    }

    fn how_to(&self, command: &str) -> Option<String> {
        (command == "release").then(|| format!("kill -USR1 {}", std::process::id()))
    }

    fn release(&mut self) {
        self.released = true;
    }
}

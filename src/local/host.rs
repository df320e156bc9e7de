//! The [`Host`] that a node gets without Flux. The launcher does most of its work.

use std::os::unix::net::UnixStream;

use anyhow::{Result, bail};
use bytes::Bytes;
use nix::unistd::gethostname;

use super::link::{self, ToLauncher};
use super::process;
use crate::job::spawn::Origin;
use crate::job::{Address, Failure, Job, JobId, Level, Namespace, Rank, Stream};
use crate::node::Host;

pub struct LocalHost {
    pub link: UnixStream,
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

    fn spawn(&mut self, parent: &Job, origin: Origin, hosts: &[String]) -> Result<()> {
        let machine = gethostname()?;
        if let Some(host) =
            hosts.iter().find(|&host| !parent.map.hosts.contains(host) && machine != **host)
        {
            bail!("without Flux there is no host {host}");
        }
        let hosts = if hosts.is_empty() { vec![parent.host().to_owned()] } else { hosts.to_vec() };
        self.tell(&ToLauncher::Spawn(origin, hosts));
        Ok(())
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

    fn release(&mut self) {
        self.released = true;
    }
}

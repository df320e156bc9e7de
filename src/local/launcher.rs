//! `flux-pmix run`: starts the node processes, passes their messages on, and ends the job.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::gethostname;

use super::link::{self, Plan, ToLauncher, ToNode};
use super::{process, settings};
use crate::job::{
    Address, App, Ending, IdSet, JobId, JobMap, Layout, Namespace, Options, Stream, hostlist,
};
use crate::node::ScratchDir;

/// How long ranks get between the signal that ends a job and SIGKILL.
const KILL_DELAY: Duration = Duration::from_secs(2);

/// Each node is a process with a server of its own.
const MAX_NODES: u32 = 1024;

pub struct Launch {
    pub nodes: u32,
    pub ranks: u32,
    pub options: Vec<String>,
    pub label_io: bool,
    pub command: Vec<OsString>,
}

enum Event {
    /// `None` once the node is gone.
    Node(Address, Option<ToLauncher>),
    Signal(Signal),
}

struct Launcher {
    events: Sender<Event>,
    /// The signal mask that we were started with.
    mask: SigSet,
    nodes: BTreeMap<Address, (Child, UnixStream)>,
    /// The highest exit status of any rank.
    worst: u8,
    /// The status of the first failure, which overrides the ranks'.
    failure: Option<u8>,
    kill_at: Option<Instant>,
}

/// Runs a job to its end, and returns the exit status that `flux run` would.
pub fn launch(launch: Launch) -> Result<u8> {
    ensure!(launch.nodes <= MAX_NODES, "one machine can pretend to be {MAX_NODES} nodes at most");
    let layout = Layout::even(launch.nodes, launch.ranks)?;
    let options = settings::parse(&launch.options)?;
    ensure!(options["pmi"] != "off", "pmi=off needs Flux: this launcher always serves PMIx");
    Options::parse(&options["pmix"])?;

    let (sender, events) = mpsc::channel();
    let signals = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];
    let mask = process::forward_signals(&signals, sender.clone(), Event::Signal)?;
    process::adopt_orphans()?;
    let tmpdir = ScratchDir::new(&std::path::absolute(env::temp_dir())?)?;
    let shm_dir = ScratchDir::in_memory(tmpdir.path())?;

    let id = JobId::from(std::process::id());
    let map =
        job_map(id, Namespace::of_leader(Address { job: id, node: 0 }), layout, launch.nodes)?;
    let argv = launch.command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let cwd = env::current_dir().context("the current directory is gone")?.display().to_string();
    let plan = Plan {
        apps: vec![App { ranks: map.all_ranks(), argv, cwd }],
        map,
        index: 0,
        command: launch.command,
        options: launch.options,
        label_io: launch.label_io,
        tmpdir: tmpdir.path().to_owned(),
        shm_dir: shm_dir.path().to_owned(),
    };
    let nodes = BTreeMap::new();
    let mut launcher =
        Launcher { events: sender, mask, nodes, worst: 0, failure: None, kill_at: None };
    if let Err(error) = launcher.start(&plan) {
        launcher.fail(1, &format!("{error:#}"), Signal::SIGTERM);
    }
    launcher.run(&events);
    process::kill_descendants(&[tmpdir.janitor(), shm_dir.janitor()]);
    Ok(launcher.failure.unwrap_or(launcher.worst))
}

fn job_map(id: JobId, name: Namespace, layout: Layout, nodes: u32) -> Result<JobMap> {
    let host = gethostname()?.to_string_lossy().into_owned();
    let hosts = hostlist::distinct(vec![host; nodes as usize]);
    Ok(JobMap { id, name, layout, nodes: IdSet::below(nodes), hosts, fault_tolerant: false })
}

impl Launcher {
    fn start(&mut self, plan: &Plan) -> Result<()> {
        for index in plan.map.nodes.iter() {
            let (ours, theirs) = UnixStream::pair().context("cannot connect to a node")?;
            let mut command = Command::new(env::current_exe()?);
            command.arg("node").stdin(if index == 0 { Stdio::piped() } else { Stdio::null() });
            process::prepare_node(&mut command, &theirs, self.mask);
            let mut child = command.spawn().context("cannot start a node")?;
            if let Some(mut pipe) = child.stdin.take() {
                // Rank 0 is in a process group of its own, which may not read a terminal. Neither
                // may we in the background, and with SIGTTIN blocked that is an error, not a stop.
                thread::Builder::new().spawn(move || {
                    SigSet::from(Signal::SIGTTIN).thread_block()?;
                    io::copy(&mut io::stdin(), &mut pipe)
                })?;
            }
            let address = plan.map.address(index);
            link::listen(&ours, self.events.clone(), move |frame| Event::Node(address, frame))?;
            link::write(&ours, &ToNode::Start(Box::new(Plan { index, ..plan.clone() })))?;
            self.nodes.insert(address, (child, ours));
        }
        Ok(())
    }

    fn run(&mut self, events: &Receiver<Event>) {
        while !self.nodes.is_empty() {
            let left = |time: Instant| time.saturating_duration_since(Instant::now());
            match events.recv_timeout(self.kill_at.map_or(Duration::MAX, left)) {
                Ok(Event::Node(_, Some(ToLauncher::Message(to, bytes)))) => {
                    self.tell(to, &ToNode::Message(bytes))
                }
                Ok(Event::Node(_, Some(ToLauncher::Exited(status)))) => {
                    self.worst = self.worst.max(status)
                }
                Ok(Event::Node(_, Some(ToLauncher::Fail { status, note }))) => {
                    self.fail(status, &note, Signal::SIGTERM)
                }
                Ok(Event::Node(address, None)) => self.node_ended(address),
                Ok(Event::Signal(signal)) if self.failure.is_none() => {
                    self.fail(128 + signal as u8, &format!("ending the job on {signal}"), signal);
                }
                Ok(Event::Signal(_)) | Err(_) => {
                    self.kill_at = None;
                    self.signal(Signal::SIGKILL);
                }
            }
        }
    }

    fn node_ended(&mut self, address: Address) {
        let Some((mut child, _)) = self.nodes.remove(&address) else { return };
        let ending = child
            .wait()
            .map_or(Ending::Code(1), |status| Ending::from_wait_status(status.into_raw()));
        if ending == Ending::Code(0) {
            return;
        }
        self.worst = self.worst.max(ending.status());
        match address.node {
            0 => self.fail(ending.status(), &format!("the first node {ending}"), Signal::SIGTERM),
            node => self.tell(Address { node: 0, ..address }, &ToNode::Lost(node)),
        }
    }

    fn fail(&mut self, status: u8, note: &str, signal: Signal) {
        if self.failure.is_none() {
            self.failure = Some(status);
            let _ =
                process::write_line(Stream::Stderr, "flux-pmix: ", format!("{note}\n").as_bytes());
            self.signal(signal);
            self.kill_at = Some(Instant::now() + KILL_DELAY);
        }
    }

    fn signal(&self, signal: Signal) {
        self.nodes.keys().for_each(|&node| self.tell(node, &ToNode::Signal(signal as i32)));
    }

    /// If the node is gone, its link's reader is about to say so.
    fn tell(&self, node: Address, frame: &ToNode) {
        if let Some((_, link)) = self.nodes.get(&node) {
            let _ = link::write(link, frame);
        }
    }
}

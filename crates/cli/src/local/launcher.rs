//! The launcher: starts the node processes, passes their messages on, and ends the job.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use flux_pmix_core::job::{
    Address, App, BrokerRank, ChildEvent, Ending, Failure, JobId, JobMap, Layout, Namespace,
    NodeIndex, Rank,
};
use flux_pmix_core::notation::{IdSet, hostlist};
use flux_pmix_server::rank::job_dir::JobDir;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::gethostname;

use super::link::{self, NodeLaunch, Settings, ToLauncher, ToNode, id_of};
use super::output::{Outcome, SharedWriter};
use super::process;
use crate::launch::inherited::Input;
use crate::launch::output_writer::{OutputOptions, OutputWriter};
use crate::launch::signals;
use crate::launch::supervisor::Supervisor;

/// How long ranks get between the signal that ends a job and SIGKILL.
const KILL_DELAY: Duration = Duration::from_secs(2);

/// As much as a pipe holds.
const INPUT_PIECE: usize = 64 << 10;

/// A job for the local host.
pub struct Launch {
    /// How many nodes this machine pretends to be.
    pub nodes: u32,
    pub layout: Layout,
    pub apps: Vec<App>,
    pub settings: Settings,
    pub output: OutputOptions,
    pub forwarded_signals: Vec<Signal>,
    pub supervisor: Supervisor,
}

enum Event {
    /// `None` once the node is gone.
    Node(Address, Option<ToLauncher>),
    Signal(Signal),
    Output(Outcome),
}

struct Launcher {
    events: Sender<Event>,
    /// The signal mask that we were started with.
    mask: SigSet,
    /// The launch of the user's own job, and the template for the jobs that it spawns.
    plan: NodeLaunch,
    jobs: BTreeMap<JobId, Running>,
    /// The jobs that have ended badly.
    failed: BTreeMap<JobId, Failure>,
    writer: SharedWriter,
    /// How many nodes still have output to be written.
    undrained: usize,
    supervisor: Supervisor,
}

struct Running {
    /// Each node's process and link.
    nodes: BTreeMap<BrokerRank, (Child, UnixStream)>,
    leader: Address,
    spawner: Option<Address>,
    watchers: BTreeSet<Address>,
    /// The highest exit status of any rank.
    worst: u8,
    /// The message about the first rank that a signal killed. It is printed only if there is no `failure`.
    first_killed: Option<String>,
    /// The job's first failure. Its status overrides those of the ranks.
    failure: Option<Failure>,
    kill_at: Option<Instant>,
}

/// Runs a job to its end, and returns its exit status.
pub fn launch(launch: Launch) -> Result<u8> {
    let Launch { nodes, layout, apps, settings, output, forwarded_signals, supervisor } = launch;
    let (sender, events) = mpsc::channel();
    let (is_raw, writer) =
        (output.raw, SharedWriter::new(OutputWriter::new(output, layout.size())?));
    let handled = [&signals::ENDING[..], &forwarded_signals].concat();
    let mask = signals::forward(&handled, sender.clone(), Event::Signal)?;
    process::adopt_orphans()?;
    let tmpdir = JobDir::inside(&std::path::absolute(env::temp_dir())?)?;
    let shm_dir = JobDir::in_memory(Some(tmpdir.path()))?;

    // A spawned job's id is this one plus the job's index; see `id_of`.
    let id = JobId::from(std::process::id()) * 100_000;
    let name = Namespace::of_leader(Address { job: id, node: 0 });
    let machine = gethostname()?.to_string_lossy().into_owned();
    let hosts = hostlist::distinct(vec![machine; nodes as usize]);
    let fault_tolerant = settings.options.fault_tolerant;
    let plan = NodeLaunch {
        map: JobMap { id, name, layout, nodes: IdSet::below(nodes), hosts, fault_tolerant },
        node: NodeIndex(0),
        apps,
        origin: None,
        settings,
        is_raw,
        tmpdir: tmpdir.path().to_owned(),
        shm_dir: shm_dir.path().to_owned(),
    };
    let (jobs, failed) = (BTreeMap::new(), BTreeMap::new());
    let mut launcher = Launcher {
        events: sender,
        mask,
        plan: plan.clone(),
        jobs,
        failed,
        writer,
        undrained: 0,
        supervisor,
    };
    launcher.start(&plan);
    launcher.run(&events);
    process::kill_descendants();
    Ok(launcher.failed.remove(&id).map_or(0, |failure| failure.status))
}

impl Launcher {
    fn start(&mut self, plan: &NodeLaunch) {
        let (id, spawner) = (plan.map.id, plan.origin.as_ref().map(|origin| origin.spawner));
        let mut job = Running {
            nodes: BTreeMap::new(),
            leader: plan.map.leader(),
            spawner,
            watchers: BTreeSet::new(),
            worst: 0,
            first_killed: None,
            failure: None,
            kill_at: None,
        };
        let mut nodes = plan.map.node_indexes().zip(plan.map.nodes.iter().map(BrokerRank));
        let started = nodes.try_for_each(|(node, broker)| {
            let process = self.start_node(broker, NodeLaunch { node, ..plan.clone() })?;
            job.nodes.insert(broker, process);
            anyhow::Ok(())
        });
        self.jobs.insert(id, job);
        if let Err(error) = started {
            self.fail(id, Failure::new(format!("{error:#}")), Signal::SIGTERM);
            self.retire_if_empty(id);
        }
    }

    fn start_node(&mut self, broker: BrokerRank, plan: NodeLaunch) -> Result<(Child, UnixStream)> {
        let (ours, theirs) = UnixStream::pair().context("cannot connect to a node")?;
        let mut command = Command::new(crate::install::RUNNING_PROGRAM);
        let has_input = plan.node == NodeIndex(0) && plan.settings.stdin.is_some();
        command.arg0("flux-pmix").arg("node");
        command.stdin(if has_input { Stdio::piped() } else { Stdio::null() });
        process::prepare_node(&mut command, &theirs, self.mask);
        let (output, of_node) = UnixStream::pair().context("cannot connect to a node")?;
        let events = self.events.clone();
        self.writer.copy_from(output, move |outcome| _ = events.send(Event::Output(outcome)))?;
        self.undrained += 1;
        command.stdout(OwnedFd::from(of_node));
        let mut child = command.spawn().context("cannot start a node")?;
        if let Some(pipe) = child.stdin.take() {
            let events = self.events.clone();
            thread::Builder::new().spawn(move || copy_input(pipe, &events))?;
        }
        let address = plan.map.address_at(broker);
        link::listen(&ours, self.events.clone(), move |frame| Event::Node(address, frame))?;
        link::write(&ours, &ToNode::Start(Box::new(plan)))?;
        Ok((child, ours))
    }

    fn run(&mut self, events: &Receiver<Event>) {
        let (own, mut interrupted) = (self.plan.map.id, false);
        while !self.jobs.is_empty() {
            let next_kill = self.jobs.values().filter_map(|job| job.kill_at).min();
            let left = |time: Instant| time.saturating_duration_since(Instant::now());
            match events.recv_timeout(next_kill.map_or(Duration::MAX, left)) {
                Ok(Event::Node(from, Some(frame))) => self.handle(from, frame),
                Ok(Event::Node(from, None)) => self.node_ended(from),
                Ok(Event::Output(outcome)) => self.on_output(outcome),
                Ok(Event::Signal(signal)) => match self.on_signal(signal) {
                    Some(failure)
                        if self.jobs.get(&own).is_some_and(|job| job.failure.is_none()) =>
                    {
                        interrupted = true;
                        self.fail(own, failure, signal);
                    }
                    Some(_) => self.jobs.values().for_each(Running::hang_up),
                    None => {}
                },
                Err(_) => {
                    for job in self.jobs.values_mut().filter(|job| job.kill_at == next_kill) {
                        job.kill_at = None;
                        if interrupted { job.hang_up() } else { job.signal(Signal::SIGKILL, true) }
                    }
                }
            }
        }
        // After an interrupt, the user should not have to wait for a stalled reader of our output.
        while self.undrained > 0 {
            match events.recv_timeout(if interrupted { KILL_DELAY } else { Duration::MAX }) {
                Ok(Event::Output(outcome)) => self.on_output(outcome),
                Ok(Event::Signal(signal)) => {
                    if let Some(failure) = self.on_signal(signal) {
                        self.failed.insert(own, failure);
                        return;
                    }
                }
                Ok(Event::Node(..)) => {}
                Err(_) => return,
            }
        }
    }

    fn on_signal(&self, signal: Signal) -> Option<Failure> {
        let signal_ranks = |signal| self.jobs.values().for_each(|job| job.signal(signal, false));
        self.supervisor.on_signal(signal, signal_ranks)
    }

    fn on_output(&mut self, outcome: Outcome) {
        let Outcome::Failed(error) = outcome else { return self.undrained -= 1 };
        let (own, failure) = (self.plan.map.id, self.supervisor.on_failed_stream(&error));
        if self.jobs.contains_key(&own) {
            self.fail(own, failure, Signal::SIGTERM);
        } else {
            process::say(&failure.note);
            self.failed.entry(own).or_insert(failure);
        }
    }

    fn handle(&mut self, from: Address, frame: ToLauncher) {
        match frame {
            ToLauncher::Message(to, bytes) => self.tell(to, &ToNode::Message(bytes)),
            ToLauncher::Exited(rank, ending) => self.rank_ended(from.job, rank, ending),
            ToLauncher::Fail(failure) => self.fail(from.job, failure, Signal::SIGTERM),
            ToLauncher::Spawn(job) => {
                let (map, child) = *job;
                self.start(&NodeLaunch {
                    map,
                    apps: child.apps,
                    origin: Some(child.origin),
                    settings: self.plan.settings.for_child(),
                    ..self.plan.clone()
                });
            }
            ToLauncher::Cancel(name) => {
                let failure = Failure::new("no longer wanted by its parent");
                self.fail(id_of(name), failure, Signal::SIGTERM);
            }
            ToLauncher::Watch(id) => match self.jobs.get_mut(&id) {
                Some(Running { watchers, failure: None, .. }) => _ = watchers.insert(from),
                job => {
                    let failure =
                        job.map_or(self.failed.get(&id).cloned(), |job| job.failure.clone());
                    self.tell(from, &ToNode::JobEnded(id, failure));
                }
            },
        }
    }

    fn rank_ended(&mut self, id: JobId, rank: Rank, ending: Ending) {
        let NodeLaunch { map, settings: Settings { rules, .. }, .. } = &self.plan;
        // The leader already reports each death in a fault-tolerant job, and under mpirun such deaths
        // do not count towards the exit status.
        if rules.ends_on_any_failure && (map.fault_tolerant || !rules.is_fatal(ending)) {
            return;
        }
        if let (Ending::Signal(signal), Some(job), false) =
            (ending, self.jobs.get_mut(&id), map.fault_tolerant)
            && id == map.id
            && i32::from(signal) != libc::SIGPIPE
        {
            job.first_killed
                .get_or_insert(format!("rank {rank} on {} {ending}", map.host_of(rank)));
        }
        self.note_status(id, ending.status());
    }

    fn note_status(&mut self, id: JobId, status: u8) {
        self.jobs.entry(id).and_modify(|job| job.worst = job.worst.max(status));
    }

    fn node_ended(&mut self, address: Address) {
        let (id, node) = (address.job, address.broker());
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let (Some((mut child, _)), leader) = (job.nodes.remove(&node), job.leader) else { return };
        let ending = child
            .wait()
            .map_or(Ending::Code(1), |status| Ending::from_wait_status(status.into_raw()));
        self.note_status(id, ending.status());
        match ending.status() {
            0 => {}
            status if address == leader => {
                let note = format!("the first node {ending}");
                self.fail(id, Failure { status, note }, Signal::SIGTERM)
            }
            _ => self.tell(leader, &ToNode::Lost(node)),
        }
        self.retire_if_empty(id);
    }

    fn retire_if_empty(&mut self, id: JobId) {
        let Some((_, job)) = self.jobs.extract_if(id..=id, |_, job| job.nodes.is_empty()).next()
        else {
            return;
        };
        for other in self.jobs.values_mut() {
            other.watchers.retain(|watcher| watcher.job != id);
        }
        if let (None, Some(note)) = (&job.failure, &job.first_killed) {
            process::say(note);
        }
        let failure = job.failure.or(Failure::of_status(job.worst));
        job.watchers
            .iter()
            .for_each(|&node| self.tell(node, &ToNode::JobEnded(id, failure.clone())));
        if let Some(spawner) = job.spawner {
            let name = Namespace { index: (id - self.plan.map.id) as u16, ..self.plan.map.name };
            self.tell(spawner, &ToNode::Child(name, ChildEvent::Ended(failure.clone())));
        }
        self.failed.extend(failure.map(|failure| (id, failure)));
    }

    fn fail(&mut self, id: JobId, failure: Failure, signal: Signal) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.failure.is_none()) else { return };
        // A spawned job's failure is for its parent to report.
        if job.spawner.is_none() {
            process::say(&failure.note);
        }
        job.signal(signal, true);
        (job.failure, job.kill_at) = (Some(failure.clone()), Some(Instant::now() + KILL_DELAY));
        for node in std::mem::take(&mut job.watchers) {
            self.tell(node, &ToNode::JobEnded(id, Some(failure.clone())));
        }
    }

    /// Ignores a failed write: the node is then gone, which its link's reader thread is about to report.
    fn tell(&self, to: Address, frame: &ToNode) {
        if let Some((_, link)) = self.jobs.get(&to.job).and_then(|job| job.nodes.get(&to.broker()))
        {
            let _ = link::write(link, frame);
        }
    }
}

/// Copies our standard input to a node, as a process in another group may not read the terminal. A failure
/// is reported before the node sees the end of the input, so that the job cannot succeed first.
fn copy_input(mut node: ChildStdin, events: &Sender<Event>) {
    let (mut input, mut piece) = (Input::default(), vec![0; INPUT_PIECE]);
    loop {
        match input.read(&mut piece) {
            // The write fails if the rank has closed its input.
            Ok(length @ 1..) if node.write_all(&piece[..length]).is_ok() => {}
            Ok(_) => return,
            Err(error) => {
                let _ = events.send(Event::Output(Outcome::Failed(error)));
                return;
            }
        }
    }
}

impl Running {
    /// Closes our side of each link. The nodes then kill their ranks, and do not wait for the ranks'
    /// output to be read.
    fn hang_up(&self) {
        self.nodes.values().for_each(|(_, link)| _ = link.shutdown(Shutdown::Write));
    }

    fn signal(&self, signal: Signal, terminates: bool) {
        let frame = ToNode::Signal { signal: signal as i32, terminates };
        self.nodes.values().for_each(|(_, link)| _ = link::write(link, &frame));
    }
}

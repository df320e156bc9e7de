//! One pretend node: a process that runs a [`Node`] and its ranks.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, Read};
use std::os::fd::RawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flux_pmix_libpmix::locate;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::Pid;
use serde_json::Value;

use super::host::LocalHost;
use super::link::{self, Plan, ToLauncher, ToNode};
use super::{process, settings};
use crate::job::{Binding, Job, Options, Rank, Stream};
use crate::launch::binding::own_cpus;
use crate::node::{Host, Node};
use crate::protocol::{Input, Overlay};

enum Event {
    /// `None` once the launcher is gone.
    Launcher(Option<ToNode>),
    Signal(Signal),
    Woken,
    /// One stream of one rank has all been written.
    Drained,
}

struct Ranks {
    running: HashMap<Pid, Rank>,
    events: Sender<Event>,
    /// The streams that may still hold output that the launcher wants.
    undrained: usize,
}

/// The whole life of a node process, which talks to its launcher on `descriptor`.
pub fn serve(descriptor: RawFd) -> Result<()> {
    let mut link = process::inherited_link(descriptor)?;
    let ToNode::Start(plan) = link::read(&mut link)? else { bail!("the launcher sent no plan") };
    let options = settings::parse(&plan.options)?;
    let verbose = options["verbose"].as_u64().is_some_and(|level| level > 0);
    let mut host =
        LocalHost { link, verbose, label_io: plan.label_io, released: false, listing: false };
    let dirs = [&plan.tmpdir, &plan.shm_dir]
        .map(|root| root.join(format!("{}-{}", plan.map.id, plan.node.0)));
    if let Err(error) = run(&plan, &options, &dirs, &mut host) {
        host.fail(1, &format!("cannot start PMIx: {error:#}"));
    }
    // The launcher removes these too, but it may have been killed while ranks still wrote there.
    dirs.iter().for_each(|dir| _ = fs::remove_dir_all(dir));
    Ok(())
}

fn run(plan: &Plan, options: &Value, dirs: &[PathBuf; 2], host: &mut LocalHost) -> Result<()> {
    let (sender, events) = mpsc::channel();
    let signals = [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP];
    let mask = process::forward_signals(&signals, sender.clone(), Event::Signal)?;
    process::adopt_orphans()?;
    link::listen(&host.link, sender.clone(), Event::Launcher)?;

    let job = describe(plan, options, dirs)?;
    let local_ranks = job.local_ranks();
    let mut ranks = Ranks { running: HashMap::new(), events: sender.clone(), undrained: 0 };
    let wake = Box::new(move || _ = sender.send(Event::Woken));
    let mut node = Node::start(job, Overlay::flat(plan.map.nodes.len()), wake, host)?;
    let bind =
        options["cpu-affinity"].as_str().is_some_and(|policy| !["on", "off"].contains(&policy));
    match local_ranks
        .iter()
        .try_for_each(|rank| ranks.start(plan, &mut node, host, rank, bind, mask))
    {
        Ok(()) => ranks.supervise(&mut node, host, &events),
        Err(error) => {
            let status = match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
                Some(ErrorKind::NotFound) => 127,
                Some(ErrorKind::PermissionDenied) => 126,
                _ => 1,
            };
            host.fail(status, &format!("{error:#}"));
        }
    }
    process::kill_descendants(&[]);
    node.stop(host);
    let remaining = events.iter().take_while(|event| !matches!(event, Event::Launcher(None)));
    remaining.filter(|event| matches!(event, Event::Drained)).take(ranks.undrained).for_each(drop);
    Ok(())
}

fn describe(plan: &Plan, options: &Value, [tmpdir, shm_dir]: &[PathBuf; 2]) -> Result<Job> {
    let create = |dir: &Path| {
        DirBuilder::new()
            .mode(0o700)
            .create(dir)
            .with_context(|| format!("cannot create {}", dir.display()))
    };
    create(tmpdir).and_then(|()| create(shm_dir))?;
    let (cpus, settings) = (own_cpus()?, Options::parse(&options["pmix"])?);
    Ok(Job {
        map: Arc::new(plan.map.clone()),
        index: plan.node.0,
        label: plan.map.id.to_string(),
        apps: plan.apps.clone(),
        parent: plan.parent,
        universe_size: settings.universe_size(plan.map.size(), || Ok(cpus.len()))?,
        options: settings,
        variables: locate::own_variables(),
        tmpdir: tmpdir.clone(),
        shm_dir: shm_dir.clone(),
        topology: None,
        // Open MPI 4 takes itself for a singleton under a launcher that it does not know.
        host_defaults: vec![("OMPI_MCA_schizo", "^orte".into())],
        host_keys: Vec::new(),
        // A spawned job shares the machine with its parent.
        oversubscribed: plan.parent.is_some() || plan.map.size() > cpus.len(),
        binding: Binding {
            cpus,
            option: options["cpu-affinity"].as_str().unwrap_or_default().into(),
        },
    })
}

impl Ranks {
    fn start(
        &mut self,
        plan: &Plan,
        node: &mut Node,
        host: &mut LocalHost,
        rank: Rank,
        bind: bool,
        mask: SigSet,
    ) -> Result<()> {
        let (_, app) = node.job().app_of(rank).context("a rank has no program")?;
        let spawned: Vec<OsString> = app.argv.iter().map(Into::into).collect();
        let argv = if plan.parent.is_some() { &spawned } else { &plan.command };
        let (program, arguments) = argv.split_first().context("no program was given")?;
        let mut command = Command::new(program);
        if plan.parent.is_some() {
            command.current_dir(&app.cwd);
        }
        let stdin = if rank == 0 { Stdio::inherit() } else { Stdio::null() };
        command.args(arguments).stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let changes = node.environment(rank)?;
        changes.unset.iter().for_each(|name| _ = command.env_remove(name));
        command.envs(changes.set);
        process::prepare_rank(&mut command, if bind { node.cpus(rank) } else { None }, mask)?;

        let failure = || {
            format!("rank {rank} on {} cannot run {}", plan.map.host_of(rank), program.display())
        };
        let mut child = command.spawn().with_context(failure)?;
        let pid = child.id() as i32;
        self.running.insert(Pid::from_raw(pid), rank);
        node.handle(Input::Forked { rank, pid }, host);
        if let (Some(stdout), Some(stderr)) = (child.stdout.take(), child.stderr.take()) {
            self.pump(stdout, Stream::Stdout, host.label(rank))?;
            self.pump(stderr, Stream::Stderr, host.label(rank))?;
        }
        Ok(())
    }

    fn pump(&mut self, pipe: impl Read + Send + 'static, to: Stream, label: String) -> Result<()> {
        let events = self.events.clone();
        process::pump(pipe, to, label, move || _ = events.send(Event::Drained))?;
        self.undrained += 1;
        Ok(())
    }

    /// Runs until the job needs this node no more, or is ending and has no rank left here.
    fn supervise(&mut self, node: &mut Node, host: &mut LocalHost, events: &Receiver<Event>) {
        let mut ending = false;
        node.handle(Input::Launched, host);
        while !(self.running.is_empty() && (host.released || ending)) {
            // A launcher knows of no job but its own.
            while std::mem::take(&mut host.listing) {
                node.handle(Input::JobsListed(Vec::new()), host);
            }
            let left = |time: Instant| time.saturating_duration_since(Instant::now());
            match events.recv_timeout(node.deadline().map_or(Duration::MAX, left)) {
                Ok(Event::Woken) | Err(RecvTimeoutError::Timeout) => node.handle(Input::Tick, host),
                Ok(Event::Launcher(Some(ToNode::Message(bytes)))) => {
                    node.handle(Input::Received(bytes), host)
                }
                Ok(Event::Launcher(Some(ToNode::Lost(lost)))) => {
                    node.handle(Input::NodeLost(lost.0), host)
                }
                Ok(Event::Launcher(Some(ToNode::Child(name, event)))) => {
                    node.handle(Input::Child(name, event), host)
                }
                Ok(Event::Launcher(Some(ToNode::JobEnded(id, failure)))) => {
                    node.handle(Input::JobEnded(id, failure), host)
                }
                Ok(Event::Launcher(Some(ToNode::Signal(number)))) => {
                    ending = true;
                    let signal = Signal::try_from(number).ok();
                    self.running.keys().for_each(|&group| _ = killpg(group, signal));
                }
                Ok(Event::Signal(Signal::SIGCHLD)) => self.reap(node, host),
                Ok(Event::Signal(signal)) => {
                    host.fail(128 + signal as u8, &format!("a node got {signal}"))
                }
                Ok(Event::Drained) => self.undrained -= 1,
                Ok(Event::Launcher(_)) | Err(RecvTimeoutError::Disconnected) => {
                    self.undrained = 0;
                    return;
                }
            }
        }
    }

    fn reap(&mut self, node: &mut Node, host: &mut LocalHost) {
        while let Some((pid, ending)) = process::reap() {
            if let Some(rank) = self.running.remove(&pid) {
                node.handle(Input::Exited(rank, ending), host);
                host.tell(&ToLauncher::Exited(ending.status()));
            }
        }
    }
}

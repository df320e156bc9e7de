//! One pretend node: a process that runs a [`Node`] and its ranks.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::fd::RawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flux_pmix_libpmix::locate;
use nix::sys::signal::Signal;
use nix::unistd::gethostname;
use serde_json::Value;

use super::host::LocalHost;
use super::link::{self, Plan, ToLauncher, ToNode};
use super::ranks::{RankPlan, Ranks};
use super::{process, settings, signals};
use crate::job::mapping::Object;
use crate::job::options::Universe;
use crate::job::{Allocation, Binding, Job, Options, Policies, Rank};
use crate::launch::binding::{count_on_this_machine, own_cpus};
use crate::launch::plan;
use crate::node::{Host, Node, Setup};
use crate::protocol::{Input, Overlay};

enum Event {
    /// `None` once the launcher is gone.
    Launcher(Option<ToNode>),
    Signal(Signal),
    Woken,
    /// One stream of one rank has all been written.
    Drained,
}

/// The whole life of a node process, which talks to its launcher on `descriptor`.
pub fn serve(descriptor: RawFd) -> Result<()> {
    let mut link = process::inherited_link(descriptor)?;
    let ToNode::Start(plan) = link::read(&mut link)? else { bail!("the launcher sent no plan") };
    let options = settings::parse(&plan.options)?;
    let verbose = options["verbose"].as_u64().is_some_and(|level| level > 0);
    let (sender, events) = mpsc::channel();
    let signals =
        [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGUSR1];
    let (mask, drained) =
        (signals::forward(&signals, sender.clone(), Event::Signal)?, sender.clone());
    let mut host = LocalHost {
        link,
        ranks: Ranks::new(mask, move || _ = drained.send(Event::Drained)),
        cores: count_on_this_machine(Object::Core, &own_cpus()?),
        verbose,
        label_io: plan.label_io,
        released: false,
        listing: false,
    };
    let dirs = [&plan.tmpdir, &plan.shm_dir]
        .map(|root| root.join(format!("{}-{}", plan.map.id, plan.node.0)));
    if let Err(error) = run(&plan, &options, &dirs, &mut host, (sender, events)) {
        host.fail(1, &format!("cannot start PMIx: {error:#}"));
    }
    // The launcher removes these too, but it may have been killed while ranks still wrote there.
    dirs.iter().for_each(|dir| _ = fs::remove_dir_all(dir));
    Ok(())
}

fn run(
    plan: &Plan,
    options: &Value,
    dirs: &[PathBuf; 2],
    host: &mut LocalHost,
    (sender, events): (Sender<Event>, Receiver<Event>),
) -> Result<()> {
    process::adopt_orphans()?;
    link::listen(&host.link, sender.clone(), Event::Launcher)?;

    let each_node = (gethostname()?.to_string_lossy().into_owned(), host.cores);
    let allocation = Allocation { nodes: vec![each_node; plan.map.hosts.len()], cores_per_rank: 1 };
    let job = describe(plan, options, &allocation, dirs)?;
    let mut policies = Policies::parse(&options["pmix"])?;
    policies.hold &= plan.parent.is_none();
    host.ranks.line_buffered = policies.line_buffered != Some(false);
    let planned =
        plan::Plan { mappings: plan.mappings.clone(), rules: plan.rules, ..Default::default() };
    let setup = Setup { policies, allocation, cores: None, plan: planned };
    let (local_ranks, overlay) =
        (job.local_ranks(), Overlay::flat(plan.map.nodes.last().unwrap_or(0) + 1));
    let wake = Box::new(move || _ = sender.send(Event::Woken));
    let mut node = Node::start_with(job, setup, overlay, wake, host)?;
    match local_ranks.iter().try_for_each(|rank| start_rank(plan, &mut node, host, rank)) {
        Ok(()) => supervise(&mut node, host, &events),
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
    remaining
        .filter(|event| matches!(event, Event::Drained))
        .take(host.ranks.undrained)
        .for_each(drop);
    Ok(())
}

fn describe(
    plan: &Plan,
    options: &Value,
    allocation: &Allocation,
    [tmpdir, shm_dir]: &[PathBuf; 2],
) -> Result<Job> {
    let create = |dir: &Path| {
        DirBuilder::new()
            .mode(0o700)
            .create(dir)
            .with_context(|| format!("cannot create {}", dir.display()))
    };
    create(tmpdir).and_then(|()| create(shm_dir))?;
    let (cpus, settings) = (own_cpus()?, Options::parse(&options["pmix"])?);
    let universe = || match settings.universe {
        Universe::Allocation => Ok(plan.map.size() + allocation.idle_cores(&plan.map.layout)),
        _ => Ok(cpus.len()),
    };
    Ok(Job {
        map: Arc::new(plan.map.clone()),
        index: plan.node.0,
        label: plan.map.id.to_string(),
        apps: plan.apps.clone(),
        parent: plan.parent,
        universe_size: settings.universe_size(plan.map.size(), universe)?,
        options: settings,
        variables: locate::own_variables(),
        tmpdir: tmpdir.clone(),
        shm_dir: shm_dir.clone(),
        topology: None,
        host_defaults: against_singletons(plan),
        host_keys: Vec::new(),
        // A spawned job shares the machine with its parent.
        oversubscribed: plan.parent.is_some() || plan.map.size() > cpus.len(),
        binding: Binding {
            cpus,
            option: options["cpu-affinity"].as_str().unwrap_or_default().into(),
        },
    })
}

fn against_singletons(plan: &Plan) -> Vec<(&'static str, String)> {
    // Open MPI 4 takes itself for a singleton under a launcher that it does not know.
    let mut variables = vec![("OMPI_MCA_schizo", "^orte".into())];
    // An MPICH without PMIx would too. It fails over a port that has no colon, and prints it.
    if plan.map.size() > 1 {
        let advice = "(none; this MPICH has no PMIx, so run it under Flux or its own mpiexec)";
        variables.push(("PMI_PORT", advice.into()));
    }
    variables
}

fn start_rank(plan: &Plan, node: &mut Node, host: &mut LocalHost, rank: Rank) -> Result<()> {
    let job = node.job();
    let pid = host.ranks.start(RankPlan {
        job,
        rank,
        command: if plan.command.is_empty() { None } else { Some(&plan.command) },
        changes: node.environment(rank)?,
        cpus: if job.binding.is_per_rank() { node.cpus(rank) } else { None },
        label: host.label(rank),
        reads_input: plan.stdin == Some(rank),
    })?;
    node.handle(Input::Forked { rank, pid }, host);
    Ok(())
}

/// Runs until the job needs this node no more, or is ending and has no rank left here.
fn supervise(node: &mut Node, host: &mut LocalHost, events: &Receiver<Event>) {
    let mut ending = false;
    node.handle(Input::Launched, host);
    while !(host.ranks.running.is_empty() && (host.released || ending)) {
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
                host.ranks.signal(None, number);
            }
            Ok(Event::Launcher(Some(ToNode::Forward(number)))) => host.ranks.signal(None, number),
            Ok(Event::Signal(Signal::SIGCHLD)) => reap(node, host),
            Ok(Event::Signal(Signal::SIGUSR1)) => {
                node.release_held();
                node.handle(Input::Tick, host);
            }
            Ok(Event::Signal(signal)) => {
                host.fail(128 + signal as u8, &format!("a node got {signal}"))
            }
            Ok(Event::Drained) => host.ranks.undrained -= 1,
            Ok(Event::Launcher(_)) | Err(RecvTimeoutError::Disconnected) => {
                host.ranks.undrained = 0;
                return;
            }
        }
    }
}

fn reap(node: &mut Node, host: &mut LocalHost) {
    while let Some((pid, ending)) = process::reap() {
        let Some(proc) = host.ranks.running.remove(&pid) else { continue };
        node.handle(Input::Of(proc.job, Box::new(Input::Exited(proc.rank, ending))), host);
        if proc.job == node.job().map.name {
            host.tell(&ToLauncher::Exited(proc.rank, ending));
        }
    }
}

//! One pretend node: a process that runs a [`Node`] and its ranks.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use flux_pmix_core::input::Input;
use flux_pmix_core::job::options::Universe;
use flux_pmix_core::job::{
    Allocation, Failure, JobSpec, NodeSpec, Overlay, Proc, Rank, Runner, UserCommands,
};
use flux_pmix_libpmix::locate;
use flux_pmix_server::node::{Host, Node};
use flux_pmix_server::rank::cpus::{cores_on_this_machine, own_cpus};
use nix::poll::PollFlags;
use nix::sys::signal::Signal;
use nix::unistd::gethostname;

use super::host::LocalHost;
use super::link::{self, NodeLaunch, ToLauncher, ToNode};
use super::process;
use super::ranks::Ranks;
use crate::launch::{inherited, signals};

enum Event {
    /// `None` once the launcher is gone.
    Launcher(Option<ToNode>),
    Signal(Signal),
    Woken,
    /// A process has connected to the port, and the server has yet to start.
    Connection,
    /// One stream of one rank has all been written.
    Drained,
}

/// The whole life of a node process, which talks to its launcher on `descriptor`.
pub fn serve(descriptor: RawFd) -> Result<()> {
    let mut link = process::inherited_link(descriptor)?;
    let ToNode::Start(plan) = link::read(&mut link)? else { bail!("the launcher sent no plan") };
    let (sender, events) = mpsc::channel();
    let signals =
        [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGUSR1];
    let (mask, drained) =
        (signals::forward(&signals, sender.clone(), Event::Signal)?, sender.clone());
    let mut host = LocalHost {
        link,
        ranks: Ranks::new(mask, plan.is_raw, Arc::new(move || _ = drained.send(Event::Drained)))?,
        cores: cores_on_this_machine(&own_cpus()?),
        verbose: plan.settings.verbose,
        started: Instant::now(),
        released: false,
        listing: false,
    };
    let dirs = [&plan.tmpdir, &plan.shm_dir]
        .map(|root| root.join(format!("{}-{}", plan.map.id, plan.node.0)));
    if let Err(error) = run(&plan, &dirs, &mut host, (sender, events)) {
        host.fail(Failure::new(format!("cannot start PMIx: {error:#}")));
    }
    dirs.iter().for_each(|dir| _ = fs::remove_dir_all(dir));
    if link::is_closed(&host.link) {
        // The launcher has been killed, so the nodes remove its directories. That succeeds for the
        // last node, when they are empty.
        for dir in [&plan.shm_dir, &plan.tmpdir] {
            let _ = fs::remove_dir(dir);
        }
    }
    Ok(())
}

fn run(
    plan: &NodeLaunch,
    dirs: &[PathBuf; 2],
    host: &mut LocalHost,
    (sender, events): (Sender<Event>, Receiver<Event>),
) -> Result<()> {
    process::adopt_orphans()?;
    link::listen(&host.link, sender.clone(), Event::Launcher)?;

    let spec = describe(plan, host.cores, dirs)?;
    let waker = sender.clone();
    let mut node = Node::new(spec.clone(), Box::new(move || _ = waker.send(Event::Woken)), host)?;
    watch_port(&node, &sender)?;
    match spec.job.local_ranks().iter().try_for_each(|rank| start_rank(plan, &mut node, host, rank))
    {
        Ok(()) => supervise(&mut node, host, &sender, &events),
        Err(error) => {
            let status = match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
                Some(ErrorKind::NotFound) => 127,
                Some(ErrorKind::PermissionDenied) => 126,
                _ => 1,
            };
            host.fail(Failure { status, note: format!("{error:#}") });
        }
    }
    process::kill_descendants();
    node.stop(host);
    let remaining = events.iter().take_while(|event| !matches!(event, Event::Launcher(None)));
    let drained = remaining.filter(|event| matches!(event, Event::Drained));
    drained.take(host.ranks.undrained).for_each(drop);
    Ok(())
}

/// Sends one `Event::Connection`, unless the server has started.
fn watch_port(node: &Node, events: &Sender<Event>) -> Result<()> {
    let Some(port) = node.unattended_port() else { return Ok(()) };
    let (port, events) = (port.as_fd().try_clone_to_owned()?, events.clone());
    thread::Builder::new().spawn(move || {
        inherited::wait_until(port.as_fd(), PollFlags::POLLIN);
        events.send(Event::Connection)
    })?;
    Ok(())
}

fn describe(plan: &NodeLaunch, cores: u32, [tmpdir, shm_dir]: &[PathBuf; 2]) -> Result<NodeSpec> {
    for dir in [tmpdir, shm_dir] {
        let created = DirBuilder::new().mode(0o700).create(dir);
        created.with_context(|| format!("cannot create {}", dir.display()))?;
    }
    let each_node = (gethostname()?.to_string_lossy().into_owned(), cores);
    let allocation = Allocation { nodes: vec![each_node; plan.map.hosts.len()], cores_per_rank: 1 };
    let (cpus, settings) = (own_cpus()?, &plan.settings);
    let universe = || match settings.options.universe {
        Universe::Allocation => Ok(plan.map.size() + allocation.idle_cores(&plan.map.layout)),
        _ => Ok(cpus.len()),
    };
    let job = JobSpec {
        apps: plan.apps.clone(),
        origin: plan.origin.clone(),
        universe_size: settings.options.universe_size(plan.map.size(), universe)?,
        options: settings.options.clone(),
        rules: settings.rules,
        variables: locate::own_variables(),
        tmpdir: tmpdir.clone(),
        shm_dir: shm_dir.clone(),
        affinity: settings.affinity.clone(),
        // A spawned job shares the machine with its parent.
        oversubscribed: plan.origin.is_some() || plan.map.size() > cpus.len(),
        host_defaults: variables_against_singletons(plan),
        ..JobSpec::new(Arc::new(plan.map.clone()), plan.node)
    };
    let links_open_mpi = job.apps.iter().any(|app| {
        let programs = locate::programs_in(&app.argv, Path::new(&app.cwd), &job.variables);
        programs.iter().any(|program| locate::links_open_mpi_5(program, &job.variables))
    });
    let release = Some(format!("kill -USR1 {}", std::process::id()));
    Ok(NodeSpec {
        job: Arc::new(job),
        overlay: Overlay::flat(plan.map.nodes.last().unwrap_or(0) + 1),
        allocation,
        cpus,
        cores: None,
        topology: settings.topology.clone(),
        // As under Flux, a job that may never connect is spared libpmix, unless binding needs its hwloc.
        serves_at_once: links_open_mpi || settings.topology.is_none(),
        refusal: None,
        is_guest: false,
        user_commands: UserCommands { release, ..UserCommands::default() },
    })
}

fn variables_against_singletons(plan: &NodeLaunch) -> Vec<(&'static str, String)> {
    // Open MPI 4 takes itself for a singleton under a launcher that it does not know.
    let mut variables = vec![("OMPI_MCA_schizo", "^orte".into())];
    // So would an MPICH without PMIx. A `PMI_PORT` without a colon makes it fail instead, and print
    // the value, which is our advice.
    if plan.map.size() > 1 {
        let advice = "(none; this MPICH has no PMIx, so run it under Flux or its own mpiexec)";
        variables.push(("PMI_PORT", advice.into()));
    }
    variables
}

fn start_rank(plan: &NodeLaunch, node: &mut Node, host: &mut LocalHost, rank: Rank) -> Result<()> {
    let pid = host.ranks.start(
        node.launch_of(rank)?,
        &plan.settings.command,
        plan.settings.stdin == Some(rank),
    )?;
    node.handle(Input::Forked(Proc { job: plan.map.name, rank }, pid), host);
    Ok(())
}

/// Runs until the job needs this node no more, or is ending and has no rank left here.
fn supervise(
    node: &mut Node,
    host: &mut LocalHost,
    sender: &Sender<Event>,
    events: &Receiver<Event>,
) {
    let mut ending = false;
    node.handle(Input::Launched(node.job().map.name), host);
    while !(host.ranks.running.is_empty() && (host.released || ending)) {
        // The list of other jobs is empty, as a launcher knows only its own.
        while std::mem::take(&mut host.listing) {
            node.handle(Input::JobsListed(Ok(Vec::new())), host);
        }
        let left = node.deadline().map_or(Duration::MAX, |time| time.saturating_sub(host.now()));
        let input = match events.recv_timeout(left) {
            Ok(Event::Woken) | Err(RecvTimeoutError::Timeout) => Input::Tick,
            Ok(Event::Launcher(Some(ToNode::Message(bytes)))) => Input::Received(bytes),
            Ok(Event::Launcher(Some(ToNode::Lost(lost)))) => Input::NodeLost(lost),
            Ok(Event::Launcher(Some(ToNode::Child(name, event)))) => Input::Child(name, event),
            Ok(Event::Launcher(Some(ToNode::JobEnded(id, failure)))) => {
                Input::JobEnded(id, failure)
            }
            Ok(Event::Launcher(Some(ToNode::Signal { signal, terminates }))) => {
                ending |= terminates;
                host.ranks.signal(signal);
                Input::Signal { signal, terminates }
            }
            Ok(Event::Connection) => {
                node.on_connection(host);
                // The server has not started if that was another user's process.
                if let Err(error) = watch_port(node, sender) {
                    host.fail(Failure::new(format!("cannot start PMIx: {error:#}")));
                }
                continue;
            }
            Ok(Event::Signal(Signal::SIGUSR1)) => Input::ReleaseHeld,
            Ok(Event::Signal(Signal::SIGCHLD)) => {
                reap(node, host);
                continue;
            }
            Ok(Event::Signal(signal)) => {
                let note = format!("a node got {signal}");
                host.fail(Failure { status: 128 + signal as u8, note });
                continue;
            }
            Ok(Event::Drained) => {
                host.ranks.undrained -= 1;
                continue;
            }
            Ok(Event::Launcher(_)) | Err(RecvTimeoutError::Disconnected) => {
                host.ranks.undrained = 0;
                return;
            }
        };
        node.handle(input, host);
    }
}

fn reap(node: &mut Node, host: &mut LocalHost) {
    while let Some((pid, ending)) = process::reap() {
        let Some((proc, runner)) = host.ranks.running.remove(&pid) else { continue };
        node.handle(Input::Exited(proc, ending), host);
        if runner == Runner::Host {
            host.tell(&ToLauncher::Exited(proc.rank, ending));
        }
    }
}

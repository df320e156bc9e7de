//! Builds the `JobSpec` and the `NodeSpec` from what the shell knows of its job.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use flux_pmix_core::job::{
    Activation, Address, Affinity, Allocation, App, JobId, JobMap, JobSpec, Layout, Level,
    Namespace, NodeIndex, NodeSpec, Options, Overlay, Runner, UserCommands, Variables,
};
use flux_pmix_core::machine::union;
use flux_pmix_core::notation::{IdSet, hostlist};
use flux_pmix_flux::api::Shell;
use flux_pmix_flux::api::broker::{Broker, job_name};
use flux_pmix_flux::formats::multi_prog;
use flux_pmix_flux::formats::plan::Plan;
use flux_pmix_flux::formats::resource_request::per_slot;
use flux_pmix_flux::formats::resource_set::ResourceSet;
use flux_pmix_libpmix::locate::{self, OpenMpi};
use flux_pmix_server::rank::cpus::own_cpus;
use flux_pmix_server::rank::job_dir::JobDir;
use nix::unistd::{SysconfVar, sysconf};
use serde::Deserialize;
use serde_json::Value;

use super::options::ShellOptions;
use super::{activation, exit_timeout, guest, nested_flux, universe};
use crate::output;

/// Flux's own rc files set this variable to the job's directory. That value is dropped, as it is not
/// the user's choice.
const FLUXS_SETTING: &str = "OMPI_MCA_btl_vader_backing_directory";

#[derive(Deserialize)]
struct ShellInfo {
    jobid: JobId,
    rank: u32,
    jobspec: Value,
    #[serde(rename = "R")]
    resources: Value,
}

/// What the job's ranks run.
pub struct Programs {
    layout: Layout,
    variables: Variables,
    apps: Vec<App>,
    /// What each of the `apps` links.
    open_mpis: Vec<Option<OpenMpi>>,
    pub activation: Activation,
}

/// `planned` has the programs from `pmix-plan`, if mpiexec or a spawn has submitted the job.
/// Otherwise it is empty, and the programs come from the jobspec.
pub fn programs(
    shell: Shell,
    info: &Value,
    given: &ShellOptions,
    planned: Vec<App>,
) -> Result<Programs> {
    let variables = Variables::deserialize(shell.environment()?).context("bad job environment")?;
    let layout = Layout::deserialize(shell.taskmap()?).context("the taskmap is malformed")?;
    let all_ranks = IdSet::below(layout.size());
    let apps = if planned.is_empty() { apps(&info["jobspec"], all_ranks)? } else { planned };
    let open_mpis: Vec<_> = apps.iter().map(|app| open_mpi_of(app, &variables)).collect();
    let activation = match given.activation {
        Activation::Standby if open_mpis.contains(&Some(OpenMpi::FiveOrLater)) => {
            Activation::Linked
        }
        activation => activation,
    };
    Ok(Programs { layout, variables, apps, open_mpis, activation })
}

/// Returns the node's spec, and the job's shared-memory directory, which must be kept while the node runs.
pub fn node(
    shell: Shell,
    info: &Value,
    given: &ShellOptions,
    plan: Plan,
    programs: Programs,
) -> Result<(NodeSpec, JobDir)> {
    let info = ShellInfo::deserialize(info).context("the shell's job info is malformed")?;
    let Programs { layout, mut variables, apps, open_mpis, activation } = programs;
    let links_open_mpi = open_mpis.contains(&Some(OpenMpi::FiveOrLater));
    let can_all_connect = open_mpis.iter().all(Option::is_some);
    let resources =
        ResourceSet::read(&info.resources).context("the job's resource set is malformed")?;
    let mut map = map_of(info.jobid, &resources, layout)?;
    let cores_per_rank = per_slot(&info.jobspec, "core").max(1);
    let sizes = resources.nodes.into_values().map(|node| (node.host, node.cores.len()));
    let allocation = Allocation { nodes: sizes.collect(), cores_per_rank };
    let hosts: Vec<_> = allocation.nodes.iter().map(|(host, _)| host.clone()).collect();
    let cores: IdSet =
        shell.own_rank_info()?["resources"]["cores"].as_str().unwrap_or_default().parse()?;
    let (options, refusal) = match given.parsed() {
        Err(error) if !activation.is_on() => (Options::default(), Some(format!("{error:#}"))),
        options => (options?, None),
    };
    let mut options = if plan.origin.is_some() { options.for_child() } else { options };
    // With Flux's option `pty` the job may be interactive, so our line buffering is off by default.
    if !shell.option(c"pty")?.is_null() {
        options.line_buffered.get_or_insert(false);
    }
    let planned = plan.bindings.into_iter().map(|node| node.of_ranks).find(|cpus| !cpus.is_empty());
    // Ranks that mpiexec has bound may each have a hardware thread.
    let slots = planned.as_ref().map_or(cores.len(), |cpus| union(cpus).len());
    let oversubscribed = is_oversubscribed(slots, &map.layout, &hosts, NodeIndex(info.rank))?;

    map.name = plan.origin.as_ref().map_or(map.name, |origin| origin.name);
    map.fault_tolerant = options.fault_tolerant;
    // The other nodes wait for the leader's universe size, so this precedes what may fail on one node alone.
    let (universe, mode, broker) = (options.universe, options.spawn, shell.broker()?);
    let question = universe::Question { universe, mode, map: &map, allocation: &allocation };
    let universe_size =
        options.universe_size(map.size(), || question.answer(broker, info.rank == 0))?;
    let job_tmpdir =
        PathBuf::from(variables.get("FLUX_JOB_TMPDIR").context("FLUX_JOB_TMPDIR is not set")?);
    let tmpdir = if given.is_guest {
        guest::private_directory(&job_tmpdir)
    } else {
        Some(job_tmpdir.clone())
    };
    let shm_dir = JobDir::in_memory(tmpdir.as_deref())?;
    let tmpdir = tmpdir.unwrap_or_else(|| shm_dir.path().to_owned());
    variables
        .retain(|name, value| name != FLUXS_SETTING || job_tmpdir.as_os_str() != value.as_str());
    let job = JobSpec {
        may_be_independent_tasks: given.values["pmix-plan"].is_null(),
        apps,
        activation,
        origin: plan.origin,
        runner: Runner::Host,
        universe_size,
        rules: exit_timeout::rules(shell, plan.rules)?,
        is_known_to_use_open_mpi_5: links_open_mpi || activation::names_open_mpi_5(&given.values),
        host_defaults: nested_flux::variables(
            &given.values,
            &variables,
            activation,
            can_all_connect,
        ),
        host_keys: nested_flux::keys(broker, &map.layout),
        map: Arc::new(map),
        node: NodeIndex(info.rank),
        label: variables.get("FLUX_JOB_ID").cloned().unwrap_or_else(|| job_name(info.jobid)),
        options,
        variables,
        tmpdir,
        shm_dir: shm_dir.path().to_owned(),
        affinity: match planned {
            Some(cpus) => Affinity::Planned(cpus),
            None => Affinity::parse(shell.option(c"cpu-affinity")?.as_str().unwrap_or_default())
                .unwrap_or(Affinity::Inherited),
        },
        oversubscribed,
    };
    if let [app] = &job.apps[..]
        && let Some(config) = multi_prog::config_file(&app.argv)
        && job.is_leader()
        && activation.is_on()
    {
        let text =
            format!("cannot read the programs in {config}, so MPI_APPNUM is 0 for all ranks");
        output::log(Level::Warning, &text);
    }
    let [ps, stacks, why, release] = ["ps", "stacks", "why", "release"]
        .map(|command| Some(format!("flux pmix {command} {}", job_name(info.jobid))));
    let topology = shell.topology();
    let node = NodeSpec {
        // Without Flux's topology, binding needs libpmix's hwloc, so the server has to start before
        // the ranks.
        serves_at_once: links_open_mpi || job.is_bound_by_us() && topology.is_none(),
        refusal,
        is_guest: given.is_guest,
        overlay: overlay(broker, &job)?,
        job: Arc::new(job),
        allocation,
        cpus: own_cpus()?,
        cores: Some(cores),
        topology,
        user_commands: UserCommands { ps, stacks, why, release },
    };
    Ok((node, shm_dir))
}

/// The little that a shell needs to know of a job that gets no PMIx.
pub fn bystander(shell: Shell, info: &Value, options: Options) -> Result<(JobSpec, Overlay)> {
    let (id, node) =
        (JobId::deserialize(&info["jobid"])?, NodeIndex(u32::deserialize(&info["rank"])?));
    let map = map_of(id, &ResourceSet::read(&info["R"])?, Layout::deserialize(shell.taskmap()?)?)?;
    let argv = Vec::deserialize(&info["jobspec"]["tasks"][0]["command"]).unwrap_or_default();
    let job = JobSpec {
        apps: vec![App { ranks: map.all_ranks(), argv, ..App::default() }],
        activation: Activation::Off,
        label: job_name(id),
        options,
        ..JobSpec::new(Arc::new(map), node)
    };
    let overlay = overlay(shell.broker()?, &job)?;
    Ok((job, overlay))
}

fn map_of(id: JobId, resources: &ResourceSet, layout: Layout) -> Result<JobMap> {
    let (nodes, hosts) =
        (resources.brokers(), resources.nodes.values().map(|node| node.host.clone()));
    let name = Namespace::of_leader(Address {
        job: id,
        node: nodes.first().context("the job has no node")?,
    });
    Ok(JobMap {
        id,
        name,
        layout,
        nodes,
        hosts: hostlist::distinct(hosts.collect()),
        fault_tolerant: false,
    })
}

/// Checks only the command's first word, as a later one may be just a file that the program copies.
fn open_mpi_of(app: &App, variables: &Variables) -> Option<OpenMpi> {
    let program = locate::executable(app.argv.first()?, Path::new(&app.cwd), variables)?;
    locate::open_mpi_of(&program, variables)
}

fn overlay(broker: Broker, job: &JobSpec) -> Result<Overlay> {
    // Asking takes two round trips, and one node has no tree.
    if job.map.nodes.len() == 1 {
        return Ok(Overlay::flat(1));
    }
    let size = broker.attribute(c"size").and_then(|size| size.parse().ok());
    let size = size.context("the broker does not know the instance's size")?;
    Ok(Overlay::parse(&broker.attribute(c"tbon.topo").unwrap_or_default(), size))
}

fn apps(jobspec: &Value, ranks: IdSet) -> Result<Vec<App>> {
    let argv = match &jobspec["tasks"][0]["command"] {
        Value::String(command) => vec![command.clone()],
        command => Vec::deserialize(command).context("the job's command is malformed")?,
    };
    let cwd = match jobspec["attributes"]["system"]["cwd"].as_str() {
        Some(cwd) if Path::new(cwd).is_dir() => cwd.to_owned(),
        _ => std::env::current_dir()?.display().to_string(),
    };
    let whole = App { ranks, argv, cwd, ..App::default() };
    Ok(multi_prog::apps(&whole).unwrap_or_else(|| vec![whole]))
}

/// Whether ranks must share CPUs: those allocated here, or those of a machine with several brokers.
fn is_oversubscribed(
    slots: u32,
    layout: &Layout,
    hosts: &[String],
    NodeIndex(index): NodeIndex,
) -> Result<bool> {
    let sharing = (0..).zip(hosts).filter(|(_, host)| Some(*host) == hosts.get(index as usize));
    let on_machine: u32 = sharing.map(|(node, _)| layout.ranks_on(node).len()).sum();
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(libc::c_long::MAX);
    Ok(layout.ranks_on(index).len() > slots || libc::c_long::from(on_machine) > cpus)
}

//! Reads the job from the shell.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::unistd::{SysconfVar, sysconf};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::broker::{Broker, job_name};
use super::api::shell::Shell;
use super::shm_dir::ShmDir;
use super::{jobspec, neighbours, output, universe};
use crate::job::spawn::Origin;
use crate::job::{
    Address, Allocation, App, Binding, IdSet, Job, JobId, JobMap, Layout, Level, Namespace,
    NodeIndex, Options, Policies, Variables, activation, hostlist,
};
use crate::launch::binding::own_cpus;
use crate::launch::multi_prog;
use crate::launch::plan::{self, Plan};
use crate::launch::resource_request::per_slot;
use crate::launch::resource_set::ResourceSet;
use crate::node::Setup;
use crate::protocol::Overlay;

#[derive(Deserialize)]
struct ShellInfo {
    jobid: JobId,
    rank: u32,
    jobspec: Value,
    #[serde(rename = "R")]
    resources: Value,
}

pub fn asks_for_pmix(shell: Shell) -> Result<bool> {
    Ok(activation::asks_for_pmix(&switches(shell)?))
}

pub fn switches(shell: Shell) -> Result<Value> {
    Ok(json!({ "mpi": shell.option(c"mpi")?, "pmi": shell.option(c"pmi")? }))
}

/// The job, and the directory in memory that it must not outlive.
pub fn job(shell: Shell) -> Result<(Job, Setup, ShmDir)> {
    let options = Options::parse(&shell.option(c"pmix")?)?;
    let policies = Policies::parse(&shell.option(c"pmix")?)?;
    let plan = Option::<Plan>::deserialize(shell.option(plan::OPTION)?)
        .context("bad pmix-plan")?
        .unwrap_or_default();
    let info =
        ShellInfo::deserialize(shell.info()?).context("the shell's job info is malformed")?;
    let variables = Variables::deserialize(shell.environment()?).context("bad job environment")?;
    let layout = Layout::deserialize(shell.taskmap()?).context("the taskmap is malformed")?;
    let resources =
        ResourceSet::read(&info.resources).context("the job's resource set is malformed")?;
    let nodes = resources.brokers();
    let cores_per_rank = per_slot(&info.jobspec, "core").max(1);
    let allocation = Allocation { nodes: resources.nodes.into_values().collect(), cores_per_rank };
    let hosts: Vec<_> = allocation.nodes.iter().map(|(host, _)| host.clone()).collect();
    let cores: IdSet =
        shell.own_rank_info()?["resources"]["cores"].as_str().unwrap_or_default().parse()?;
    let oversubscribed = is_oversubscribed(&cores, &layout, &hosts, NodeIndex(info.rank))?;

    let leader = Address { job: info.jobid, node: nodes.first().context("the job has no node")? };
    let origin =
        Option::<Origin>::deserialize(shell.option(jobspec::ORIGIN)?).context("bad pmix-origin")?;
    let name = origin.as_ref().map_or(Namespace::of_leader(leader), |origin| origin.name);
    let (hosts, fault_tolerant) = (hostlist::distinct(hosts), options.fault_tolerant);
    let map = JobMap { id: info.jobid, name, layout, nodes, hosts, fault_tolerant };
    let tmpdir =
        PathBuf::from(variables.get("FLUX_JOB_TMPDIR").context("FLUX_JOB_TMPDIR is not set")?);
    let shm_dir = ShmDir::new(&tmpdir)?;
    let affinity = shell.option(c"cpu-affinity")?.as_str().unwrap_or_default().to_owned();
    let (universe, mode, jobspec) = (options.universe, policies.spawn, &info.jobspec);
    let question =
        universe::Question { universe, mode, map: &map, allocation: &allocation, jobspec };
    let universe_size =
        options.universe_size(map.size(), || question.answer(shell.broker()?, info.rank == 0))?;
    let job = Job {
        parent: origin.as_ref().map(|origin| (origin.parent, origin.spawner)),
        apps: match origin {
            Some(origin) => origin.apps,
            None if !plan.apps.is_empty() => plan.apps.clone(),
            None => apps(&info.jobspec, map.all_ranks())?,
        },
        universe_size,
        host_keys: neighbours::keys(shell.broker()?, &map.layout),
        map: Arc::new(map),
        index: info.rank,
        label: variables.get("FLUX_JOB_ID").cloned().unwrap_or_else(|| job_name(info.jobid)),
        options,
        variables,
        tmpdir,
        shm_dir: shm_dir.path().to_owned(),
        topology: shell.topology(),
        binding: Binding { cpus: own_cpus()?, option: affinity },
        oversubscribed,
        host_defaults: neighbours::variables(&switches(shell)?),
    };
    if let [app] = &job.apps[..]
        && let Some(config) = multi_prog::config_file(&app.argv)
        && job.is_leader()
    {
        let text =
            format!("cannot read the programs in {config}, so MPI_APPNUM is 0 for all ranks");
        output::log(Level::Warning, &text);
    }
    Ok((job, Setup { policies, allocation, cores: Some(cores), plan }, shm_dir))
}

pub fn overlay(broker: Broker, job: &Job) -> Result<Overlay> {
    // Asking takes two round trips, and one node has no tree.
    if job.map.nodes.len() == 1 {
        return Ok(Overlay::flat(1));
    }
    let size = broker.attribute(c"size").and_then(|size| size.parse().ok());
    let size = size.context("the broker does not know the instance's size")?;
    Ok(Overlay::parse(&broker.attribute(c"tbon.topo").unwrap_or_default(), size))
}

pub fn apps(jobspec: &Value, ranks: IdSet) -> Result<Vec<App>> {
    let argv = match &jobspec["tasks"][0]["command"] {
        Value::String(command) => vec![command.clone()],
        command => Vec::deserialize(command).context("the job's command is malformed")?,
    };
    let cwd = match jobspec["attributes"]["system"]["cwd"].as_str() {
        Some(cwd) if Path::new(cwd).is_dir() => cwd.to_owned(),
        _ => std::env::current_dir()?.display().to_string(),
    };
    let whole = App { ranks, argv, cwd, variables: Variables::new() };
    Ok(multi_prog::apps(&whole).unwrap_or_else(|| vec![whole]))
}

/// Whether ranks must share CPUs: those allocated here, or those of a machine with several brokers.
fn is_oversubscribed(
    cores: &IdSet,
    layout: &Layout,
    hosts: &[String],
    NodeIndex(index): NodeIndex,
) -> Result<bool> {
    let sharing = (0..).zip(hosts).filter(|(_, host)| Some(*host) == hosts.get(index as usize));
    let on_machine: u32 = sharing.map(|(node, _)| layout.ranks_on(node).len()).sum();
    let cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(libc::c_long::MAX);
    Ok(layout.ranks_on(index).len() > cores.len() || libc::c_long::from(on_machine) > cpus)
}

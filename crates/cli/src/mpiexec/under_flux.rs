//! An mpirun command line as one Flux job.

use std::collections::HashMap;
use std::env;

use anyhow::{Context, Result, ensure};
use flux_pmix_core::job::{MapBy, Object, Variables};
use flux_pmix_core::notation::IdSet;
use flux_pmix_core::placement::{Program, UsedNode};
use flux_pmix_flux::api::broker::{ANY_BROKER, DEFAULT_URGENCY};
use flux_pmix_flux::formats::bypass;
use flux_pmix_flux::formats::forwarding::Forwarding;
use flux_pmix_flux::formats::plan::{self, NodeBindings, Plan};
use flux_pmix_flux::formats::resource_request::{Pool, ResourceRequest};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::getuid;
use serde_json::{Value, json};

use super::flux_job::UnsubmittedJob;
use super::instance::{Instance, Resources};
use super::invocation::Invocation;
use super::job::Job;
use super::place::{self, Placed};
use super::placement_lock::PlacementLock;
use super::{hosts, streams};
use crate::install::Installation;
use crate::launch::inherited::say;
use crate::launch::output_writer::OutputWriter;

/// The jobspec's command. The plugin replaces it with each rank's program, so it runs only if the
/// plugin is missing.
const WITHOUT_PLUGIN: [&str; 3] = [
    "sh",
    "-c",
    "echo 'mpiexec: Flux does not find the PMIx plugin; run flux-pmix doctor' >&2; exit 1",
];

/// The resource limits that the ranks inherit, by their names in the shell option `rlimit`.
const LIMITS: [(&str, Resource); 15] = [
    ("cpu", Resource::RLIMIT_CPU),
    ("fsize", Resource::RLIMIT_FSIZE),
    ("data", Resource::RLIMIT_DATA),
    ("stack", Resource::RLIMIT_STACK),
    ("core", Resource::RLIMIT_CORE),
    ("nofile", Resource::RLIMIT_NOFILE),
    ("as", Resource::RLIMIT_AS),
    ("rss", Resource::RLIMIT_RSS),
    ("nproc", Resource::RLIMIT_NPROC),
    ("memlock", Resource::RLIMIT_MEMLOCK),
    ("msgqueue", Resource::RLIMIT_MSGQUEUE),
    ("nice", Resource::RLIMIT_NICE),
    ("rtprio", Resource::RLIMIT_RTPRIO),
    ("rttime", Resource::RLIMIT_RTTIME),
    ("sigpending", Resource::RLIMIT_SIGPENDING),
];

pub fn run(instance: &Instance, invocation: &mut Invocation, environment: Variables) -> Result<u8> {
    let (broker, local) = (instance.broker, instance.broker.rank()?);
    let placement_lock =
        instance.starts_at_once(invocation).then(|| PlacementLock::take(broker)).transpose()?;
    let mut resources = instance.resources(invocation)?;
    let own_gpus = resources
        .pool
        .nodes
        .iter()
        .find(|node| node.broker == local)
        .map(|node| node.resources.gpus.clone());
    hosts::resolve_names(invocation, &mut resources.pool, local)?;
    let placed = place::place(invocation, &resources.pool, |places| {
        instance.hardware(&resources.pool, places)
    })?;
    let Some(mut job) = Job::new(invocation, &placed, &environment)? else { return Ok(0) };
    let writer = OutputWriter::new(invocation.output.clone(), placed.placement.layout.size())?;

    let service = format!(
        "{}-mpiexec-{}-{}",
        getuid(),
        std::process::id(),
        flux_pmix_flux::formats::resource_set::now().to_bits()
    );
    let forwarding = Forwarding {
        service,
        broker: local,
        stdin: invocation.stdin,
        is_raw: invocation.output.raw,
    };
    let request = resource_request(&resources, &placed, &mut job)?;
    let mut options = shell_options(&job, instance)?;
    if resources.ownership.is_some() {
        // Flux would bind the shell to just the cores that the ranks take.
        options["cpu-affinity"] = "off".into();
    }
    if !flux_sets_visible_gpus(instance, &resources, own_gpus, &environment) {
        options["gpu-affinity"] = "off".into();
    }
    let app = job.apps.first().context("no program was given")?;
    options[plan::OPTION.to_str()?] = json!(Plan {
        apps: job.apps.clone(),
        rules: job.rules,
        forwarding: Some(forwarding.clone()),
        umask: Some(own_umask()),
        bindings: if resources.ownership.is_some() {
            bindings(&resources.pool, &placed)
        } else {
            Vec::new()
        },
        ownership: resources.ownership,
        preloads: job.preloads.clone(),
        ..Plan::default()
    });
    let mut system = json!({
        "duration": 0,
        "cwd": app.cwd,
        "environment": job_environment(environment),
        "job": { "name": invocation.programs[0].argv[0].rsplit('/').next() },
        "shell": { "options": options },
    });
    resources.queue.into_iter().for_each(|queue| system["queue"] = queue.into());
    let jobspec = request.into_jobspec(&WITHOUT_PLUGIN.map(str::to_owned), system);

    let unsubmitted = UnsubmittedJob::new(invocation, placement_lock.is_some())?;
    let streams =
        streams::serve(&forwarding, writer, job.preloads, unsubmitted.on_failed_stream())?;
    let id = broker.submit(&jobspec, DEFAULT_URGENCY)?.job_id().context("Flux refused the job")?;
    let job = unsubmitted.watch(id)?;
    if placement_lock.is_some() {
        broker.ask("job-list.list-id", ANY_BROKER, &bypass::listed_request(id))?;
    }
    drop(placement_lock);
    let status = job.wait(broker)?;
    streams.flush(broker)?;
    job.finish(status)
}

/// What to ask of Flux. A job that waits for the scheduler gets other cores than it was placed on, so
/// its programs are given their mappings, by which its nodes bind the ranks.
fn resource_request(
    resources: &Resources,
    placed: &Placed,
    job: &mut Job,
) -> Result<ResourceRequest> {
    let Resources { pool, ownership, expiration, .. } = resources;
    if ownership.is_some() {
        let cores_of = |node: &UsedNode| {
            let (taken, of_pool) = (placed.cores_on(node), &pool.nodes[node.place]);
            // An instance may be configured with cores that its machine does not have.
            let is_usable = !taken.is_empty() && taken.without(&of_pool.resources.cores).is_empty();
            if is_usable { taken } else { of_pool.first_cores(node.cpus) }
        };
        let in_cores = placed.programs.iter().map(|(_, mapping)| match mapping.cpu_kind() {
            Object::Core => mapping.cpus_per_rank(),
            _ => 1,
        });
        let cores = placed.placement.nodes.iter().map(cores_of).collect();
        return Ok(pool.claim(&placed.placement, cores, in_cores.max().unwrap_or(1), *expiration));
    }
    for (app, (_, mapping)) in job.apps.iter_mut().zip(&placed.programs) {
        ensure!(
            !matches!(mapping.map_by, MapBy::PeList | MapBy::RankFile),
            "a job that waits for the scheduler cannot choose its CPUs; run this under flux alloc or flux batch"
        );
        app.mapping = mapping.clone();
    }
    let programs: Vec<_> = job.apps.iter().map(Program::from).collect();
    Ok(pool.request(&programs, &placed.placement, 0))
}

fn bindings(pool: &Pool, placed: &Placed) -> Vec<NodeBindings> {
    let (mut groups, mut places) = (Vec::<NodeBindings>::new(), HashMap::new());
    for node in &placed.placement.nodes {
        let (all, of_ranks) = (placed.all_cpus_on(node), placed.cpus_on(node));
        let place =
            *places.entry(postcard::to_stdvec(&(&all, &of_ranks)).ok()).or_insert(groups.len());
        if place == groups.len() {
            groups.push(NodeBindings { brokers: IdSet::default(), all, of_ranks });
        }
        groups[place].brokers.insert(pool.nodes[node.place].broker);
    }
    groups
}

/// Whether Flux is to set `CUDA_VISIBLE_DEVICES` to each node's GPUs, or to -1 for none. A value that
/// just lists this node's GPUs was set for the enclosing job, and is not the user's choice.
fn flux_sets_visible_gpus(
    instance: &Instance,
    resources: &Resources,
    own_gpus: Option<IdSet>,
    environment: &Variables,
) -> bool {
    let given = environment.get("CUDA_VISIBLE_DEVICES");
    if resources.ownership.is_none() {
        return given.is_none() && !instance.is_owner;
    }
    let listed = |gpus: IdSet| gpus.iter().map(|gpu| gpu.to_string()).collect::<Vec<_>>().join(",");
    let own = own_gpus.map(|gpus| if gpus.is_empty() { "-1".into() } else { listed(gpus) });
    let has_gpus = resources.pool.nodes.iter().any(|node| !node.resources.gpus.is_empty());
    has_gpus && (given.is_none() || given == own.as_ref())
}

fn shell_options(job: &Job, instance: &Instance) -> Result<Value> {
    let soft_limit = |(name, resource)| {
        let (soft, _) = getrlimit(resource)?;
        Ok((name, if soft == RLIM_INFINITY { -1 } else { i64::try_from(soft)? }))
    };
    // A guest may be on a login node, whose limit on locked memory is too low for verbs. So `flux run` does
    // not pass that on either.
    let limits =
        LIMITS.into_iter().filter(|&(_, it)| instance.is_owner || it != Resource::RLIMIT_MEMLOCK);
    Ok(json!({
        "mpi": "openmpi@5",
        "pmix": job.pmix.to_shell_option(),
        "exit-timeout": "none",
        "rlimit": limits.map(soft_limit).collect::<Result<Value>>()?,
        // Where the mpibind plugin is installed, it would bind the ranks anew, and choose GPUs for them.
        "mpibind": "off",
    }))
}

/// The umask can only be read by setting it. That is safe, as this command has no other thread yet.
fn own_umask() -> u32 {
    let mask = umask(Mode::empty());
    umask(mask);
    mask.bits()
}

fn job_environment(mut environment: Variables) -> Variables {
    for (name, _) in
        env::vars_os().filter(|(name, value)| name.to_str().and(value.to_str()).is_none())
    {
        let name = name.to_string_lossy();
        say(&format!("mpiexec: warning: the ranks do not get {name}, as it is not UTF-8"));
        environment.remove(&*name);
    }
    if let Some(installation) = Installation::find() {
        let dir = installation.rc_dir().display().to_string();
        let dirs = environment.entry("FLUX_SHELL_RC_PATH".into()).or_default();
        if !dirs.split(':').any(|known| known == dir) {
            *dirs = if dirs.is_empty() { dir } else { format!("{dirs}:{dir}") };
        }
    }
    environment
}

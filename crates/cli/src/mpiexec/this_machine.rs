//! An mpirun command line on this machine alone, with the launcher of `flux-pmix run`.

use std::env;
use std::fs::File;

use anyhow::{Context, Result};
use flux_pmix_core::job::{Affinity, Layout, Object, Variables};
use flux_pmix_core::notation::IdSet;
use flux_pmix_flux::formats::resource_request::{Pool, PoolNode};
use flux_pmix_flux::formats::resource_set::NodeResources;
use flux_pmix_flux::node_lock::NodeLock;
use flux_pmix_server::rank::cpus::own_cpus;
use nix::unistd::gethostname;

use super::hosts;
use super::invocation::Invocation;
use super::job::Job;
use super::place::{self, Hardware};
use crate::launch::supervisor::Supervisor;
use crate::local::{self, Launch, Settings};

pub fn run(invocation: &mut Invocation, environment: &Variables) -> Result<u8> {
    let (topology, cpus) = (local::topology(environment)?, own_cpus()?);
    let (xml, machine) = (topology.xml, topology.machine);
    let (host, cores) =
        (gethostname()?.to_string_lossy().into_owned(), machine.touched(Object::Core, &cpus));
    // Launches with the same temporary directory avoid each other's cores, by holding a lock for each core.
    let scope = env::temp_dir().display().to_string();
    let placement_lock = NodeLock::take(&scope)?;
    let lock_of = |core| NodeLock::try_take(&format!("{scope} {core}"));
    let mut busy_cores = IdSet::default();
    for core in cores.iter() {
        if lock_of(core)?.is_none() {
            busy_cores.insert(core);
        }
    }
    let resources = NodeResources { host, cores, gpus: IdSet::default() };
    let mut pool = Pool { nodes: vec![PoolNode { resources, busy_cores, ..PoolNode::default() }] };
    hosts::resolve_names(invocation, &mut pool, 0)?;
    let hardware = Hardware { machine, cpus };
    let placed = place::place(invocation, &pool, |_| Ok(vec![hardware.clone()]))?;
    let node = placed.placement.nodes.first().context("there is no slot for a rank")?;
    let _held = placed.cores_on(node).iter().map(lock_of).collect::<Result<Vec<_>, _>>()?;
    drop(placement_lock);

    let Some(job) = Job::new(invocation, &placed, environment)? else { return Ok(0) };
    job.preloads.iter().try_for_each(|file| file.install(File::open(&file.source)?))?;
    for (name, value) in &invocation.variables {
        // SAFETY: this command has no other thread yet.
        unsafe { env::set_var(name, value) };
    }
    // In a task of a Flux job, these would lead an MPICH to that job's PMI.
    for name in ["PMI_FD", "PMI_RANK", "PMI_SIZE"] {
        // SAFETY: as above.
        unsafe { env::remove_var(name) };
    }
    let bindings = placed.cpus_on(node);
    local::launch(Launch {
        nodes: 1,
        layout: Layout::even(1, placed.placement.layout.size())?,
        apps: job.apps,
        settings: Settings {
            command: Vec::new(),
            options: job.pmix.to_options(),
            rules: job.rules,
            affinity: if bindings.is_empty() {
                Affinity::Inherited
            } else {
                Affinity::Planned(bindings)
            },
            topology: Some(xml),
            stdin: invocation.stdin,
            verbose: false,
        },
        output: invocation.output.clone(),
        forwarded_signals: invocation.forwarded_signals(),
        supervisor: Supervisor::LikeMpirun,
    })
}

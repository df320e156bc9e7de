//! What a shell does first in a job of mpiexec's, so that its ranks inherit what mpirun's would.

use anyhow::{Context, Result};
use flux_pmix_flux::api::Shell;
use flux_pmix_flux::formats::bypass;
use flux_pmix_flux::formats::plan::{self, NodeBindings, Plan};
use flux_pmix_server::rank::cpus::cpu_set;
use nix::sched::sched_setaffinity;
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::Value;

use super::{forwarder, orphan_watch};

/// Reads the job's plan, and applies its CPUs, umask and files to preload. The plan is empty unless
/// mpiexec or a spawn has submitted the job. The result has only this node's bindings.
pub fn follow(shell: Shell, info: &Value) -> Result<Plan> {
    let plan = Option::<Plan>::deserialize(shell.option(plan::OPTION)?).context("bad pmix-plan")?;
    let Some(mut plan) = plan else { return Ok(Plan::default()) };
    let broker = shell.broker()?;
    let own = broker.rank()?;
    plan.bindings.retain(|bindings| bindings.brokers.contains(own));
    if let Some(NodeBindings { all, .. }) = plan.bindings.first() {
        sched_setaffinity(Pid::from_raw(0), &cpu_set(all)?)
            .with_context(|| format!("cannot use CPUs {all}"))?;
    }
    if plan.ownership.is_some() {
        // Flux caches the attribute that this reads, so a later spawn need not block for it.
        bypass::lock_name(broker);
    }
    if let Some(mask) = plan.umask {
        umask(Mode::from_bits_truncate(mask));
    }
    if let Some(forwarding) = &plan.forwarding {
        // A spawned job is ended with its parent.
        if info["rank"] == 0 && plan.origin.is_none() {
            let job = info["jobid"].as_u64().context("the shell has no job id")?;
            orphan_watch::start(job, forwarding.clone(), plan.ownership.is_none())?;
        }
        forwarder::install_files(broker, forwarding, &plan.preloads)?;
    }
    Ok(plan)
}

//! What a job needs to be a nested Flux instance, or to use Flux's own PMI beside ours.

use std::ffi::CStr;

use anyhow::Result;
use flux_pmix_core::job::{Activation, Layout, Variables};
use flux_pmix_flux::api::{Broker, Shell};
use flux_pmix_server::rank::environment::{self, Changes};
use serde::Deserialize;
use serde_json::{Value, json};

use super::activation;
use super::options::ShellOptions;

/// The PMIx keys that the broker of a nested instance reads when it starts.
pub fn keys(broker: Broker, layout: &Layout) -> Vec<(&'static CStr, String)> {
    let level = broker.attribute(c"instance-level").and_then(|level| level.parse::<u32>().ok());
    let keys = [
        (c"flux.instance-level", level.map(|level| (level + 1).to_string())),
        (c"flux.taskmap", Some(json!({ "version": 1, "map": layout }).to_string())),
        (c"flux.tbon-interface-hint", broker.attribute(c"tbon.interface-hint")),
    ];
    keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// The changes to the environment of every task, whether or not its job gets PMIx.
pub fn changes_for_all(shell: Shell, options: &ShellOptions) -> Result<Changes> {
    let mut changes = Changes { set: options.for_inner_jobs()?, unset: Vec::new() };
    if options.activation == Activation::Off {
        changes.unset = environment::of_outer_job(&Variables::deserialize(shell.environment()?)?);
    }
    Ok(changes)
}

/// The defaults that steer MPICH, Open MPI 4 and a nested broker to the PMI that they can use.
/// `switches` has the options `mpi` and `pmi`, and `users` the job's variables. With
/// `can_all_connect`, each of the job's programs links an Open MPI that we can serve.
pub fn variables(
    switches: &Value,
    users: &Variables,
    activation: Activation,
    can_all_connect: bool,
) -> Vec<(&'static str, String)> {
    match activation::keeps_pmi1(switches) {
        true => beside_pmi1(users, activation.is_on() || can_all_connect),
        false if activation.is_on() => for_brokers(),
        false => Vec::new(),
    }
}

fn beside_pmi1(users: &Variables, serves_open_mpi_4: bool) -> Vec<(&'static str, String)> {
    let mut variables = Vec::new();
    // An MPICH without PMIx aborts when it is offered both PMI-1 and PMIx, so choose PMI-1. This variable
    // would override its two older names, so it is left out if the user has set one of those.
    if !["MPICH_PMI_VERSION", "MPIR_PARAM_PMI_VERSION"].iter().any(|&name| users.contains_key(name))
    {
        variables.push(("MPIR_CVAR_PMI_VERSION", "1".into()));
    }
    // Open MPI 4 gives its own PMIx the priority 100 on seeing PMIX_NAMESPACE. With a higher one for
    // Flux's PMI, it starts as it does without us. Open MPI 5 has no such parameter.
    if !serves_open_mpi_4 {
        variables.push(("OMPI_MCA_pmix_flux_priority", "101".into()));
    }
    variables
}

/// A nested broker does not try PMIx by default, and would start an instance of its own, of size one.
/// Without our client plugin the list omits `single`, so that the broker fails instead.
fn for_brokers() -> Vec<(&'static str, String)> {
    const METHODS: &str = "FLUX_PMI_CLIENT_METHODS";
    match super::installed::client_plugin_dir() {
        Some(dir) => vec![
            (METHODS, "config simple pmix libpmi2 libpmi single".into()),
            ("FLUX_PMI_CLIENT_SEARCHPATH", dir.display().to_string()),
        ],
        None => vec![(METHODS, "config simple pmix".into())],
    }
}

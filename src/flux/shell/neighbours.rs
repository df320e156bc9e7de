//! What a job needs to be a nested Flux instance, or to use Flux's own PMI beside ours.

use std::ffi::CStr;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::activation::{self, Activation};
use super::options::{OF_INSTANCE, ShellOptions};
use crate::flux::api::{Broker, Shell};
use crate::model::{Layout, Options, Variables};
use crate::process::environment::{self, Changes};

/// The keys that a broker reads when it starts.
pub fn keys(broker: Broker, layout: &Layout) -> Vec<(&'static CStr, String)> {
    let level = broker.attribute(c"instance-level").and_then(|level| level.parse::<u32>().ok());
    let keys = [
        (c"flux.instance-level", level.map(|level| (level + 1).to_string())),
        (c"flux.taskmap", Some(json!({ "version": 1, "map": layout }).to_string())),
        (c"flux.tbon-interface-hint", broker.attribute(c"tbon.interface-hint")),
    ];
    keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// What any task gets, whether or not its job is served.
pub fn changes_for_all(shell: Shell, options: &ShellOptions) -> Result<Changes> {
    let mut changes = Changes::default();
    if options.activation == Activation::Off {
        changes.unset = environment::of_outer_job(&Variables::deserialize(shell.environment()?)?);
    }
    if options.starts_flux && !options.values["pmix"].is_null() {
        let pmix = options.pmix()?;
        Options::parse(&pmix)?;
        changes.set.push((OF_INSTANCE.to_owned(), pmix.to_string()));
    }
    Ok(changes)
}

/// `switches` has the options `mpi` and `pmi`.
pub fn variables(switches: &Value, is_known_to_use_pmix: bool) -> Vec<(&'static str, String)> {
    let also_pmi1 = activation::keeps_pmi1(switches);
    let mut variables =
        if also_pmi1 || is_known_to_use_pmix { for_pmi_clients(also_pmi1) } else { Vec::new() };
    // If the job is an instance, etc/shell/lua.d/pmix.lua.in makes this the default of its jobs.
    if let Some(mpi) = switches["mpi"].as_str() {
        variables.push(("FLUX_PMIX_DEFAULT_MPI", mpi.to_owned()));
    }
    variables
}

fn for_pmi_clients(also_pmi1: bool) -> Vec<(&'static str, String)> {
    const METHODS: &str = "FLUX_PMI_CLIENT_METHODS";
    if also_pmi1 {
        // An MPICH without PMIx aborts when it is offered both.
        return vec![("MPIR_CVAR_PMI_VERSION", "1".into())];
    }
    // A broker does not try PMIx by default, and would be an instance of one. Without our client
    // plugin, it had better fail.
    match super::installed::client_plugin_dir() {
        Some(dir) => vec![
            (METHODS, "config simple pmix libpmi2 libpmi single".into()),
            ("FLUX_PMI_CLIENT_SEARCHPATH", dir.display().to_string()),
        ],
        None => vec![(METHODS, "config simple pmix".into())],
    }
}

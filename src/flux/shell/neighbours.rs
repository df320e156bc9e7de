//! What a job needs to be a nested Flux instance, or to use Flux's own PMI beside ours.

use std::ffi::CStr;

use serde_json::{Value, json};

use super::activation;
use crate::flux::api::Broker;
use crate::model::Layout;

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

/// `switches` are the options `mpi` and `pmi`.
pub fn variables(switches: &Value) -> Vec<(&'static str, String)> {
    let mut variables = for_pmi_clients(activation::keeps_pmi1(switches));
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

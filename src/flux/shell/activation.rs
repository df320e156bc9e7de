//! Whether a job's shell options ask for PMIx.

use serde_json::Value;

pub fn asks_for_pmix(options: &Value) -> bool {
    let lists_pmix = pmi_entries(options).any(|entry| is_pmix(&entry));
    pmi_entries(options).all(|entry| entry != "off") && (lists_pmix || selects_open_mpi_5(options))
}

/// Whether Flux serves its own PMI too.
pub fn keeps_pmi1(options: &Value) -> bool {
    options["pmi"].is_null()
        || pmi_entries(options).any(|entry| ["simple", "pmi1", "pmi2"].contains(&entry.as_str()))
}

/// Whether PMIx is off only because nobody has said either way.
pub fn is_undecided(options: &Value) -> bool {
    options["pmi"].is_null() && options["mpi"].is_null()
}

fn pmi_entries(options: &Value) -> impl Iterator<Item = String> {
    options["pmi"].as_str().unwrap_or_default().split(',').map(|entry| entry.trim().to_lowercase())
}

/// Slurm's users know it as `pmix_v5` too.
fn is_pmix(entry: &str) -> bool {
    entry == "pmix" || entry.strip_prefix("pmix_v").is_some_and(|n| n.parse::<u32>().is_ok())
}

/// The version may follow as Spack, a module or a package would write it. Open MPI before 5 boots
/// through Flux's own PMI, so asking for one by version is not for us.
fn selects_open_mpi_5(options: &Value) -> bool {
    let mpi = options["mpi"].as_str().unwrap_or_default().trim().to_lowercase();
    let names = ["openmpi", "open-mpi", "ompi"];
    let Some(rest) = names.iter().find_map(|name| mpi.strip_prefix(name)) else { return false };
    let version = rest.trim_start_matches(['@', '-', '/', '_']).trim_start_matches('v');
    let major = version.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
    match major.parse::<u32>() {
        Ok(major) => major >= 5,
        Err(_) => rest.is_empty() || rest.starts_with(['@', '/']),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn is_on_as_people_type_it() {
        let spack = ["openmpi", "openmpi@5", "openmpi@5.0.3", "OpenMPI@6", "openmpi@10"];
        let others = ["openmpi5", "openmpi-5", "openmpi/5.0.11-gcc", "openmpi/default", "ompi"];
        for mpi in spack.into_iter().chain(others) {
            assert!(asks_for_pmix(&json!({ "mpi": mpi })), "{mpi}");
            assert!(!asks_for_pmix(&json!({ "mpi": mpi, "pmi": "off" })), "{mpi}");
        }
        for pmi in ["pmix", "simple,pmix", "pmix,cray-pals", "simple, PMIx", "pmix_v5"] {
            assert!(asks_for_pmix(&json!({ "pmi": pmi })), "{pmi}");
        }
    }

    #[test]
    fn is_off_otherwise() {
        for options in [
            json!(null),
            json!({ "mpi": "openmpi@4.1" }),
            json!({ "mpi": "openmpi4" }),
            json!({ "mpi": "ompi/4.1.6-gcc" }),
            json!({ "mpi": "ompitest" }),
            json!({ "mpi": "spectrum" }),
            json!({ "mpi": 5, "pmi": 1 }),
            json!({ "pmi": "simple,pmix2" }),
            json!({ "pmi": "pmix,off" }),
        ] {
            assert!(!asks_for_pmix(&options), "{options}");
        }
    }
}

//! Whether a job's shell options ask for PMIx.

use serde_json::Value;

pub fn asks_for_pmix(options: &Value) -> bool {
    !lists_pmi(options, "off") && (lists_pmi(options, "pmix") || selects_open_mpi_5(options))
}

/// Whether Flux serves its own PMI too.
pub fn keeps_pmi1(options: &Value) -> bool {
    options["pmi"].is_null()
        || ["simple", "pmi1", "pmi2"].iter().any(|name| lists_pmi(options, name))
}

fn lists_pmi(options: &Value, name: &str) -> bool {
    let list = options["pmi"].as_str().unwrap_or_default();
    list.split(',').any(|entry| entry.trim().eq_ignore_ascii_case(name))
}

/// Open MPI before 5 boots through Flux's own PMI, so asking for one by version is not for us.
fn selects_open_mpi_5(options: &Value) -> bool {
    let mpi = options["mpi"].as_str().unwrap_or_default().trim();
    let (name, version) = mpi.split_once('@').unwrap_or((mpi, ""));
    let major = version.trim_start_matches(['v', 'V']).split('.').next().unwrap_or_default();
    name.eq_ignore_ascii_case("openmpi") && !major.parse::<u32>().is_ok_and(|major| major < 5)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn is_on_as_people_type_it() {
        for mpi in ["openmpi", "openmpi@5", "openmpi@5.0.3", "openmpi@6", "OpenMPI@5", "openmpi@10"]
        {
            assert!(asks_for_pmix(&json!({ "mpi": mpi })), "{mpi}");
            assert!(!asks_for_pmix(&json!({ "mpi": mpi, "pmi": "off" })), "{mpi}");
        }
        for pmi in ["pmix", "simple,pmix", "pmix,cray-pals", "simple, PMIx"] {
            assert!(asks_for_pmix(&json!({ "pmi": pmi })), "{pmi}");
        }
    }

    #[test]
    fn is_off_otherwise() {
        for options in [
            json!(null),
            json!({ "mpi": "openmpi@4.1" }),
            json!({ "mpi": "spectrum" }),
            json!({ "mpi": 5, "pmi": 1 }),
            json!({ "pmi": "simple,pmix2" }),
            json!({ "pmi": "pmix,off" }),
        ] {
            assert!(!asks_for_pmix(&options), "{options}");
        }
    }
}

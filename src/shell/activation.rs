//! The one rule for whether a job gets PMIx.

use std::cell::LazyCell;

use flux_pmix_core::job::Activation;
use flux_pmix_core::job::options::{boolean, is_for_inspection};
use serde_json::Value;

/// The shell option by which a site switches the default off.
pub const BY_DEFAULT: &str = "pmix-default";

/// What the job's tasks run.
pub struct Tasks<F> {
    pub count: u32,
    pub start_flux: bool,
    /// Tells whether the tasks link Open MPI 5. It is a closure, as it reads their programs, which
    /// most jobs do not need.
    pub link_open_mpi_5: F,
}

/// `options` are the shell's options, including what rc files have added. `users` returns only those that the
/// user has chosen. A result of `Standby` may still become `Linked`, once the job's programs are read.
pub fn decide(
    options: &Value,
    users: impl FnOnce() -> Value,
    tasks: Tasks<impl FnOnce() -> bool>,
) -> Activation {
    // `users` asks Flux for the jobspec. That takes a round trip, which most jobs do not need.
    let users = LazyCell::new(users);
    let is_users = |name| !options[name].is_null() && !users[name].is_null();
    let lists =
        |options: &Value, wanted: fn(&str) -> bool| pmi_entries(options).any(|it| wanted(&it));
    let (is_off, open_mpi) = (|entry: &str| entry == "off", open_mpi_major(options));
    let has_pmix_option = |options: &Value| match &options["pmix"] {
        Value::Object(keys) => keys.keys().any(|key| !is_for_inspection(key)),
        other => !other.is_null(),
    };
    // Flux's rc file for Spectrum MPI removes all variables of PMIx on purpose.
    let is_other_mpi = open_mpi.is_some() || options["mpi"] == "spectrum";
    if !options["pmix-plan"].is_null() {
        Activation::Asked
    } else if lists(options, is_off) && lists(&users, is_off) {
        Activation::Off
    } else if open_mpi >= Some(5) || lists(options, is_pmix) && lists(&users, is_pmix) {
        Activation::Asked
    } else if is_users("pmi") || is_users("mpi") || is_other_mpi || tasks.start_flux {
        Activation::Off
    } else if has_pmix_option(options) && has_pmix_option(&users) {
        Activation::Asked
    } else if lists(options, is_pmix) {
        Activation::Standby
    } else if tasks.count == 1 || boolean(&options[BY_DEFAULT]) == Some(false) {
        Activation::Off
    // MPICH 4.3 and later abort if they see the variables of PMIx without those of Flux's own PMI.
    } else if keeps_pmi1(options) || (tasks.link_open_mpi_5)() {
        Activation::Standby
    } else {
        Activation::Off
    }
}

/// Whether the option `mpi` names an Open MPI that boots only through PMIx.
pub fn names_open_mpi_5(options: &Value) -> bool {
    open_mpi_major(options) >= Some(5)
}

/// Whether Flux serves its own PMI too.
pub fn keeps_pmi1(options: &Value) -> bool {
    options["pmi"].is_null()
        || pmi_entries(options).any(|entry| ["simple", "pmi1", "pmi2"].contains(&entry.as_str()))
}

fn pmi_entries(options: &Value) -> impl Iterator<Item = String> {
    options["pmi"].as_str().unwrap_or_default().split(',').map(|entry| entry.trim().to_lowercase())
}

/// Whether an entry of the option `pmi` names PMIx. Slurm's users know it as `pmix_v5` too.
fn is_pmix(entry: &str) -> bool {
    entry == "pmix" || entry.strip_prefix("pmix_v").is_some_and(|n| n.parse::<u32>().is_ok())
}

/// The major version of the Open MPI that the option `mpi` names, as Spack, a module or a package would write
/// it. A name without a number counts as 5. Versions before 5 boot through Flux's own PMI.
fn open_mpi_major(options: &Value) -> Option<u32> {
    let mpi = options["mpi"].as_str()?.trim().to_lowercase();
    let rest = ["openmpi", "open-mpi", "ompi"].iter().find_map(|name| mpi.strip_prefix(name))?;
    let version = rest.trim_start_matches(['@', '-', '/', '_']).trim_start_matches('v');
    let major = version.split(|c: char| !c.is_ascii_digit()).next().unwrap_or_default();
    major.parse().ok().or((rest.is_empty() || rest.starts_with(['@', '/'])).then_some(5))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Activation::*;
    use super::*;

    fn tasks(count: u32, are_open_mpi: bool) -> Tasks<impl FnOnce() -> bool> {
        Tasks { count, start_flux: false, link_open_mpi_5: move || are_open_mpi }
    }

    fn typed(options: Value, count: u32) -> Activation {
        decide(&options, || options.clone(), tasks(count, false))
    }

    fn of_site(options: Value, count: u32) -> Activation {
        decide(&options, || Value::Null, tasks(count, false))
    }

    #[test]
    fn is_asked_for_as_people_type_it() {
        let spack = ["openmpi", "openmpi@5", "openmpi@5.0.3", "OpenMPI@6", "openmpi@10"];
        let others = ["openmpi5", "openmpi-5", "openmpi/5.0.11-gcc", "openmpi/default", "ompi"];
        for mpi in spack.into_iter().chain(others) {
            assert_eq!(typed(json!({ "mpi": mpi }), 1), Asked, "{mpi}");
            assert_eq!(typed(json!({ "mpi": mpi, "pmi": "off" }), 2), Off, "{mpi}");
        }
        for pmi in ["pmix", "simple,pmix", "pmix,cray-pals", "simple, PMIx", "pmix_v5"] {
            assert_eq!(typed(json!({ "pmi": pmi }), 1), Asked, "{pmi}");
        }
        assert_eq!(typed(json!({ "pmix": { "hold": 1 } }), 1), Asked);
    }

    #[test]
    fn a_user_opts_out_by_naming_anything_else() {
        for options in [
            json!({ "mpi": "openmpi@4.1" }),
            json!({ "mpi": "openmpi4" }),
            json!({ "mpi": "ompi/4.1.6-gcc" }),
            json!({ "mpi": "ompitest" }),
            json!({ "mpi": "spectrum" }),
            json!({ "mpi": 5, "pmi": 1 }),
            json!({ "pmi": "simple" }),
            json!({ "pmi": "simple,pmix2" }),
            json!({ "pmi": "pmix,off" }),
        ] {
            assert_eq!(typed(options.clone(), 2), Off, "{options}");
        }
    }

    #[test]
    fn the_options_for_inspection_change_nothing() {
        let options =
            json!({ "pmix": { "stall-warning": "10m", "on-deadlock": "end", "stacks": 1 } });
        assert_eq!([typed(options.clone(), 2), typed(options, 1)], [Standby, Off]);
    }

    #[test]
    fn the_defaults_of_a_site_neither_ask_nor_opt_out() {
        for pmi in ["cray-pals,simple", "simple", "simple,pmix", "pmix"] {
            let options = json!({ "pmi": pmi, "mpi": "mpich", "pmix": { "signals": "default" } });
            assert_eq!(of_site(options, 2), Standby, "{pmi}");
        }
        assert_eq!(of_site(json!({ "pmi": "simple,pmix" }), 1), Standby);
        assert_eq!(of_site(json!({ BY_DEFAULT: "off" }), 2), Off);
        assert_eq!(of_site(json!({ "mpi": "spectrum" }), 2), Off);
    }

    #[test]
    fn without_the_pmi_of_flux_only_open_mpi_stands_by() {
        for options in [json!({ "pmi": "cray-pals" }), json!({ "pmi": "off" })] {
            let of = |are_open_mpi| decide(&options, || Value::Null, tasks(2, are_open_mpi));
            assert_eq!([of(true), of(false)], [Standby, Off]);
        }
    }

    #[test]
    fn with_no_option_only_a_job_of_several_tasks_stands_by_and_nothing_is_read() {
        let plain = |count, start_flux| {
            let tasks = Tasks { count, start_flux, link_open_mpi_5: || panic!() };
            decide(&Value::Null, || panic!(), tasks)
        };
        assert_eq!([plain(2, false), plain(1, false), plain(2, true)], [Standby, Off, Off]);
    }
}

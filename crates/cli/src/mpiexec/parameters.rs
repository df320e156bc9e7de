//! The MCA parameters that govern a launch, from flags, variables, and the user's and the site's files.
//!
//! Those of Open MPI itself reach the ranks as variables, or the ranks read the same files.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flux_pmix_core::job::{Mapping, Variables};
use flux_pmix_core::placement::{hostfile, rankfile};
use flux_pmix_libpmix::locate;

use super::invocation::{Invocation, RuntimeOptions, parse_bool, read_signals};
use super::parse::{read_host_file, read_text};
use crate::install::AGENT_OF_OTHER_MPIRUN;

/// What a parameter sets. In a pattern, the parameter's value replaces `{}`.
#[derive(Clone, Copy)]
enum Meaning {
    MapBy,
    /// Adds this `--map-by` modifier if the parameter is true.
    Modifier(&'static str),
    HwThreads,
    RankBy,
    BindTo,
    BindToIfTrue(&'static str),
    MemoryPolicy,
    Slots,
    HostFile,
    Hosts,
    Display,
    Output,
    RuntimeOption(&'static str),
    Signals,
    EnvList,
    /// The parameter is an error, unless it has one of these values, which change nothing.
    Refused(&'static [&'static str]),
}

const OFF: &[&str] = &["0", "false", "no", "off", "none"];

/// The parameters that mpiexec reads. mpirun's others are about its daemons and their network, which
/// do not exist here.
#[rustfmt::skip]
const PARAMETERS: &[(&[&str], Meaning)] = {
    use Meaning::*;
    &[
        (&["mapby", "map_by", "rmaps_default_mapping_policy", "rmaps_base_mapping_policy"], MapBy),
        (&["rmaps_base_oversubscribe"], Modifier(":oversubscribe")),
        (&["rmaps_base_no_schedule_local", "ras_base_launch_orted_on_hn"], Modifier(":nolocal")),
        (&["hwloc_base_use_hwthreads_as_cpus"], HwThreads),
        (&["rankby", "rank_by", "rmaps_default_ranking_policy", "rmaps_base_ranking_policy"], RankBy),
        (&["bindto", "bind_to", "hwloc_default_binding_policy", "hwloc_base_binding_policy"], BindTo),
        (&["hwloc_base_bind_to_core"], BindToIfTrue("core")),
        (&["hwloc_base_bind_to_socket"], BindToIfTrue("package")),
        (&["hwloc_default_mem_alloc_policy"], MemoryPolicy),
        (&["prte_set_default_slots"], Slots),
        (&["prte_default_dash_host"], Hosts),
        (&["prte_default_hostfile"], HostFile),
        (&["display"], Display),
        (&["output"], Output),
        (&["rtos", "runtime_options"], RuntimeOption("{}")),
        (&["odls_base_exec_agent"], RuntimeOption("exec-agent={}")),
        (&["state_base_error_non_zero_exit", "prte_abort_on_non_zero_status"], RuntimeOption("error-nonzero-status={}")),
        (&["state_base_recoverable", "state_base_continuous"], RuntimeOption("recoverable={}")),
        (&["ess_base_forward_signals", "ess_hnp_forward_signals"], Signals),
        (&["mca_base_env_list"], EnvList),
        (&["hwloc_default_cpu_list", "hwloc_base_cpu_list", "hwloc_base_cpu_set", "prte_daemon_cores"], Refused(&[])),
        (&["hwloc_use_topo_file", "hwloc_base_use_topo_file", "rmaps", "pmix_server_uri"], Refused(&[])),
        (&["prte_set_max_sys_limits", "prte_set_default_slots_override"], Refused(OFF)),
        (&["prte_allowed_exit_without_sync", "prte_report_child_jobs_separately", "rmaps_default_inherit"], Refused(OFF)),
        (&["state_base_autorestart", "state_base_max_restarts", "odls_base_signal_direct_children_only"], Refused(OFF)),
        (&["ras_base_multiplier"], Refused(&["0", "1"])),
    ]
};

struct Setting {
    name: String,
    value: String,
    /// The variable, or the file and line, that sets it, for error messages.
    origin: String,
}

/// Fills in what the command line has left open, and reads the files that it names.
pub fn apply(invocation: &mut Invocation, environment: &Variables) -> Result<()> {
    for path in std::mem::take(&mut invocation.tune_files) {
        let read = read_text(&path).map_err(Into::into).and_then(|text| tune(invocation, &text));
        read.with_context(|| format!("--tune {path}"))?;
    }
    let site_dirs = site_dirs(environment);
    let settings = settings(invocation, environment, &site_dirs)?;
    let find =
        |names: &[&str]| settings.iter().find(|setting| names.contains(&setting.name.as_str()));
    let delimiter = find(&["mca_base_env_list_delimiter"]).map_or(";", |setting| &setting.value);
    for &(names, meaning) in PARAMETERS {
        if let Some(Setting { value, origin, .. }) =
            find(names).filter(|setting| !setting.value.is_empty())
        {
            apply_parameter(invocation, meaning, value, delimiter)
                .with_context(|| origin.clone())?;
        }
    }
    let of_site = site_dirs.iter().map(|dir| dir.join("prte-default-hostfile"));
    let mut of_site = of_site
        .filter(|path| read_text(path).is_ok_and(|text| hostfile::lines(&text).next().is_some()));
    let host_file =
        invocation.default_host_file.take().or_else(|| Some(of_site.next()?.display().to_string()));
    if let Some(path) = host_file.filter(|path| {
        path != "none" && !invocation.programs.iter().all(|line| line.mapping.names_hosts())
    }) {
        let hosts =
            read_host_file(&path).with_context(|| format!("the default host file {path}"))?;
        mappings(invocation)
            .filter(|it| !it.names_hosts())
            .for_each(|mapping| mapping.hosts = hosts.clone());
    }
    if let Some(path) = invocation.programs.iter().find_map(|line| line.mapping.file.clone()) {
        let lines = read_text(&path).map_err(Into::into).and_then(|text| rankfile::read(&text));
        invocation.rank_file = lines.with_context(|| format!("the rank file {path}"))?;
    }
    let given = |name| environment.get(name).filter(|value: &&String| !value.is_empty());
    if let Some(value) = given("FLUX_PMIX_WAIT_FOR_SCHEDULER") {
        invocation.waits_for_scheduler |=
            parse_bool(value).context("FLUX_PMIX_WAIT_FOR_SCHEDULER")?;
    }
    invocation.queue = invocation.queue.take().or(given("FLUX_PMIX_QUEUE").cloned());
    Ok(())
}

fn mappings(invocation: &mut Invocation) -> impl Iterator<Item = &mut Mapping> {
    invocation.programs.iter_mut().map(|line| &mut line.mapping)
}

fn apply_parameter(
    invocation: &mut Invocation,
    meaning: Meaning,
    value: &str,
    delimiter: &str,
) -> Result<()> {
    match meaning {
        Meaning::MapBy => {
            let mut default = Mapping::default();
            default.read_map_by(value)?;
            for line in &mut invocation.programs {
                let given = line.mapping.clone();
                if !line.is_mapped {
                    line.map_by(value)?;
                }
                line.mapping.cpus_per_rank = given.cpus_per_rank.or(line.mapping.cpus_per_rank);
                line.mapping.oversubscribe = given.oversubscribe.or(default.oversubscribe);
                line.mapping.uses_hwthreads |= default.uses_hwthreads;
                line.mapping.no_local |= default.no_local;
            }
        }
        Meaning::Modifier(modifier) if parse_bool(value)? => {
            for mapping in mappings(invocation) {
                let given = mapping.oversubscribe;
                mapping.read_map_by(modifier)?;
                mapping.oversubscribe = given.or(mapping.oversubscribe);
            }
        }
        Meaning::BindToIfTrue(object) if parse_bool(value)? => {
            apply_parameter(invocation, Meaning::BindTo, object, delimiter)?
        }
        Meaning::HwThreads if parse_bool(value)? => {
            invocation.counts_hwthreads = true;
            mappings(invocation).for_each(|mapping| mapping.uses_hwthreads = true);
        }
        Meaning::Modifier(_) | Meaning::BindToIfTrue(_) | Meaning::HwThreads => {}
        Meaning::RankBy => mappings(invocation)
            .filter(|it| it.rank_by.is_none())
            .try_for_each(|it| it.read_rank_by(value))?,
        // mpirun binds no job that may oversubscribe, unless its command line says so.
        Meaning::BindTo => mappings(invocation)
            .filter(|it| it.bind_to.is_none() && it.oversubscribe != Some(true))
            .try_for_each(|it| it.read_bind_to(value))?,
        Meaning::MemoryPolicy => match value.to_lowercase().as_str() {
            "local_only" | "local-only" => invocation.binds_memory = true,
            other => ensure!(OFF.contains(&other), "use none or local_only"),
        },
        Meaning::Slots => match value.to_lowercase().as_str() {
            "cores" => {}
            "hwthreads" => invocation.counts_hwthreads = true,
            number => {
                invocation.slots_per_node =
                    Some(number.parse().ok().context("use cores, hwthreads or a number")?)
            }
        },
        Meaning::Hosts => {
            let hosts = hostfile::read_list(value, Some(1))?;
            mappings(invocation)
                .filter(|it| !it.names_hosts())
                .for_each(|mapping| mapping.hosts = hosts.clone());
        }
        Meaning::HostFile => _ = invocation.default_host_file.get_or_insert(value.to_owned()),
        Meaning::Display => invocation.display.read(value)?,
        Meaning::Output => {
            let given = invocation.output.clone();
            invocation.output.read(value)?;
            invocation.output.label = given.label.or(invocation.output.label);
            invocation.output.files = given.files.or(invocation.output.files.take());
        }
        Meaning::RuntimeOption(_) if Path::new(value).ends_with(AGENT_OF_OTHER_MPIRUN) => {}
        Meaning::RuntimeOption(pattern) => {
            let mut defaults = RuntimeOptions::default();
            defaults.read(&pattern.replace("{}", value))?;
            invocation.runtime.fill_from(defaults);
        }
        Meaning::Signals => _ = invocation.forwarded_signals.get_or_insert(read_signals(value)?),
        Meaning::EnvList => value.split(delimiter).for_each(|entry| export(invocation, entry)),
        Meaning::Refused(harmless) => {
            ensure!(
                harmless.contains(&value.to_lowercase().as_str()),
                "this mpiexec cannot honour that; unset it"
            )
        }
    }
    Ok(())
}

/// Sets a variable from `NAME=VALUE`. A name alone has no effect, as the ranks get the whole environment.
fn export(invocation: &mut Invocation, entry: &str) {
    if let Some((name, value)) = entry.split_once('=') {
        invocation.variables.entry(name.trim().to_owned()).or_insert(value.to_owned());
    }
}

/// Reads a `--tune` file: lines of `-x NAME=VALUE`, `--mca NAME VALUE` or `NAME = VALUE`. The command
/// line takes precedence.
fn tune(invocation: &mut Invocation, text: &str) -> Result<()> {
    for (number, line) in lines(text) {
        let is_flags = line.starts_with('-');
        let words = if is_flags {
            shlex::split(&line.replace(" = ", "="))
        } else {
            assignment(line).map(|(name, value)| ["-mca", name, value].map(str::to_owned).into())
        };
        let words: Vec<String> =
            words.with_context(|| format!("line {number} is neither flags nor NAME = VALUE"))?;
        let mut rest = &words[..];
        while !rest.is_empty() {
            rest = match rest {
                [flag, entry, rest @ ..] if flag == "-x" => {
                    export(invocation, entry);
                    rest
                }
                [flag, name, value, rest @ ..] if flag.trim_start_matches('-') == "mca" => {
                    export(
                        invocation,
                        &format!("OMPI_MCA_{}={value}", name.trim_start_matches("OMPI_MCA_")),
                    );
                    rest
                }
                _ => bail!(
                    "line {number}: {} is neither -x NAME=VALUE nor --mca NAME VALUE",
                    rest.join(" ")
                ),
            };
        }
    }
    Ok(())
}

fn lines(text: &str) -> impl Iterator<Item = (u32, &str)> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    let parts =
        lines.flat_map(|(number, line)| line.split('\r').map(move |part| (number, part.trim())));
    parts.filter(|(_, line)| !(line.is_empty() || line.starts_with('#') || line.starts_with("//")))
}

fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let value = value.split(" #").next()?.split("\t#").next()?;
    Some((name.trim(), value.trim().trim_matches(['"', '\''])))
}

/// The `etc` directories of the Open MPI and the PRRTE that the real mpirun would use.
fn site_dirs(environment: &Variables) -> Vec<PathBuf> {
    let named = ["PRTE_PREFIX", "OPAL_PREFIX"]
        .iter()
        .filter_map(|name| environment.get(*name).map(PathBuf::from));
    let programs =
        [locate::open_mpi(environment), locate::executable("prterun", Path::new("."), environment)];
    let found = programs
        .into_iter()
        .filter_map(|program| Some(program?.canonicalize().ok()?.ancestors().nth(2)?.to_owned()));
    let mut dirs: Vec<_> = named
        .chain(found)
        .flat_map(|prefix| match prefix == Path::new("/usr") {
            true => vec!["/etc/openmpi".into(), "/etc".into()],
            false => vec![prefix.join("etc")],
        })
        .collect();
    dirs.dedup();
    dirs
}

/// All MCA settings, in mpirun's order of precedence, highest first.
fn settings(
    invocation: &Invocation,
    environment: &Variables,
    site_dirs: &[PathBuf],
) -> Result<Vec<Setting>> {
    let setting = |name: &str, value: &str, origin| {
        // Open MPI 4 called its launcher ORTE.
        let name =
            name.strip_prefix("orte_").map_or(name.to_owned(), |rest| format!("prte_{rest}"));
        Setting { name, value: value.trim().to_owned(), origin }
    };
    let mut settings = Vec::new();
    for (variables, prefix) in [&invocation.variables, environment]
        .into_iter()
        .flat_map(|it| [(it, "PRTE_MCA_"), (it, "OMPI_MCA_")])
    {
        for (variable, value) in variables {
            settings.extend(
                variable
                    .strip_prefix(prefix)
                    .map(|name| setting(name, value, format!("{variable}={value}"))),
            );
        }
    }
    let listed = settings.iter().filter(|setting| setting.name == "mca_base_param_files");
    let mut files: Vec<_> =
        listed.flat_map(|setting| setting.value.split([',', ':'])).map(PathBuf::from).collect();
    for (of_user, of_site) in
        [(".openmpi", "openmpi-mca-params.conf"), (".prte", "prte-mca-params.conf")]
    {
        files.extend(
            environment
                .get("HOME")
                .map(|home| Path::new(home).join(of_user).join("mca-params.conf")),
        );
        files.extend(site_dirs.iter().map(|dir| dir.join(of_site)));
    }
    for path in files {
        let text = match read_text(&path) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied
                ) =>
            {
                continue;
            }
            text => text.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let of_file = lines(&text).filter_map(|(number, line)| {
            let (name, value) = assignment(line)?;
            Some(setting(
                name,
                value,
                format!("{}, line {number}: {name} = {value}", path.display()),
            ))
        });
        // Within a file, the last line counts.
        settings.extend(of_file.collect::<Vec<_>>().into_iter().rev());
    }
    Ok(settings)
}

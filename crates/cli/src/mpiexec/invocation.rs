//! An mpirun command line as plain data, and the small languages of its flags' values.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flux_pmix_core::job::options::boolean;
use flux_pmix_core::job::{HostSlots, Mapping, Rank, Variables};
use flux_pmix_core::placement::rankfile::RankLine;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::launch::output_writer::OutputOptions;
use crate::launch::signals;

#[derive(Debug, Default, PartialEq)]
pub struct Invocation {
    pub programs: Vec<ProgramLine>,
    /// MCA parameters and the like, which hold for all programs.
    pub variables: Variables,
    pub tune_files: Vec<String>,
    pub default_host_file: Option<String>,
    pub rank_file: Vec<RankLine>,
    /// How many slots a node has that is given no number. The default is its CPUs.
    pub slots_per_node: Option<u32>,
    /// Whether those CPUs are hardware threads. `HWTCPUS` alone does not make them slots.
    pub counts_hwthreads: bool,
    pub binds_memory: bool,
    /// How many ranks of several programs together go to each host, whatever its slots.
    pub ranks_per_host: Option<u32>,
    pub stdin: Option<Rank>,
    pub output: OutputOptions,
    pub display: Display,
    pub runtime: RuntimeOptions,
    /// `None` for all that mpirun forwards.
    pub forwarded_signals: Option<Vec<Signal>>,
    pub waits_for_scheduler: bool,
    pub queue: Option<String>,
}

/// One program and its flags: the part of the command line between two colons.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProgramLine {
    pub ranks: Option<u32>,
    pub argv: Vec<String>,
    pub mapping: Mapping,
    /// Whether `--map-by` has named a policy, and not just modifiers.
    pub is_mapped: bool,
    pub variables: Variables,
    /// The variables of Hydra's `-env`, which later programs do not inherit.
    pub own_variables: Variables,
    pub cwd: Option<String>,
    pub path: Option<String>,
    pub pset: Option<String>,
    pub host_file: Vec<HostSlots>,
    pub preloads: Vec<PathBuf>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Display {
    pub allocation: bool,
    pub map: bool,
    pub bindings: bool,
}

/// Each is `None` unless it is given, so that an MCA parameter can supply the default.
#[derive(Debug, Default, PartialEq)]
pub struct RuntimeOptions {
    /// Zero for none.
    pub timeout: Option<Duration>,
    pub spawn_timeout: Option<Duration>,
    pub reports_states: Option<bool>,
    pub reports_stacks: Option<bool>,
    pub fault_tolerant: Option<bool>,
    pub fails_on_exit_code: Option<bool>,
    pub is_dry_run: Option<bool>,
    pub holds: Option<bool>,
    /// `Duration::MAX` is never.
    pub stall_warning: Option<Duration>,
    pub ends_on_deadlock: Option<bool>,
    pub ends_on_stall: Option<bool>,
    /// The command that each rank's program is given to.
    pub exec_agent: Option<Vec<String>>,
}

impl ProgramLine {
    pub fn map_by(&mut self, text: &str) -> Result<()> {
        self.is_mapped |= !text.trim_start().starts_with(':');
        self.mapping.read_map_by(text)
    }
}

pub fn parse_bool(value: &str) -> Result<bool> {
    let word = match value.trim().to_lowercase().as_str() {
        "" | "t" | "enabled" => "1".to_owned(),
        "f" | "disabled" => "0".to_owned(),
        word => word.to_owned(),
    };
    boolean(&json!(word)).context("use true or false")
}

fn seconds(text: &str) -> Result<Duration> {
    let time =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.context("it is not a number of seconds")
}

fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

impl Display {
    pub fn read(&mut self, list: &str) -> Result<()> {
        for word in entries(list) {
            match word.to_lowercase().as_str() {
                "allocation" | "alloc" => self.allocation = true,
                "map" | "map-devel" => self.map = true,
                "bind" | "bindings" => self.bindings = true,
                _ => bail!("{word} is not supported; use allocation, map or bind"),
            }
        }
        Ok(())
    }
}

/// Reads a flag that takes the same values as the shell option `pmix.KEY`.
fn as_pmix_option(key: &str, value: &str) -> Result<flux_pmix_core::job::Options> {
    flux_pmix_core::job::Options::parse(&serde_json::json!({ key: value }))
}

impl RuntimeOptions {
    /// Reads `NAME[=VALUE],...`.
    pub fn read(&mut self, list: &str) -> Result<()> {
        for entry in entries(list) {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            match name.trim().to_lowercase().as_str() {
                "timeout" => self.timeout = Some(seconds(value)?),
                "spawn-timeout" => self.spawn_timeout = Some(seconds(value)?),
                "stall-warning" => {
                    self.stall_warning = Some(as_pmix_option("stall-warning", value)?.stall_warning)
                }
                "on-deadlock" => {
                    self.ends_on_deadlock =
                        Some(as_pmix_option("on-deadlock", value)?.ends_on_deadlock)
                }
                "on-stall" => {
                    self.ends_on_stall = Some(as_pmix_option("on-stall", value)?.ends_on_stall)
                }
                "report-state-on-timeout" => self.reports_states = Some(parse_bool(value)?),
                "get-stack-traces" => self.reports_stacks = Some(parse_bool(value)?),
                "recoverable" | "continuous" | "notifyerrors" => {
                    self.fault_tolerant = Some(parse_bool(value)?)
                }
                "error-nonzero-status" => self.fails_on_exit_code = Some(parse_bool(value)?),
                "donotlaunch" => self.is_dry_run = Some(parse_bool(value)?),
                "stop-in-init" | "stop-in-app" => self.holds = Some(parse_bool(value)?),
                "exec-agent" => {
                    self.exec_agent = Some(value.split_whitespace().map(str::to_owned).collect())
                }
                "default-exec-agent" => self.exec_agent = Some(Vec::new()),
                // These are about mpirun's own messages, and the ranks get the whole environment anyway.
                "show-progress" | "aggregate-help" | "fwd-environment" => _ = parse_bool(value)?,
                "autorestart"
                | "max-restarts"
                | "stop-on-exec"
                | "output-proctable"
                | "report-child-jobs-separately" => {
                    ensure!(parse_bool(value).is_ok_and(|is_on| !is_on), "{name} is not supported")
                }
                _ => bail!("{name} is no runtime option; see flux-pmix-mpiexec(1)"),
            }
        }
        Ok(())
    }

    pub fn fill_from(&mut self, defaults: Self) {
        self.timeout = self.timeout.or(defaults.timeout);
        self.spawn_timeout = self.spawn_timeout.or(defaults.spawn_timeout);
        self.reports_states = self.reports_states.or(defaults.reports_states);
        self.reports_stacks = self.reports_stacks.or(defaults.reports_stacks);
        self.fault_tolerant = self.fault_tolerant.or(defaults.fault_tolerant);
        self.fails_on_exit_code = self.fails_on_exit_code.or(defaults.fails_on_exit_code);
        self.is_dry_run = self.is_dry_run.or(defaults.is_dry_run);
        self.holds = self.holds.or(defaults.holds);
        self.stall_warning = self.stall_warning.or(defaults.stall_warning);
        self.ends_on_deadlock = self.ends_on_deadlock.or(defaults.ends_on_deadlock);
        self.ends_on_stall = self.ends_on_stall.or(defaults.ends_on_stall);
        self.exec_agent = self.exec_agent.take().or(defaults.exec_agent);
    }
}

/// Reads `none`, `all`, or signals by name or number.
pub fn read_signals(list: &str) -> Result<Vec<Signal>> {
    let signal = |word: &str| {
        let name = format!("SIG{}", word.to_uppercase().trim_start_matches("SIG"));
        let signal = name.parse().ok().or_else(|| word.parse::<i32>().ok()?.try_into().ok());
        signal
            .filter(|signal| signals::FORWARDED.contains(signal))
            .with_context(|| format!("{word} is no signal that can be forwarded"))
    };
    match list.trim().to_lowercase().as_str() {
        "none" => Ok(Vec::new()),
        "all" => Ok(signals::FORWARDED.into()),
        _ => entries(list).map(signal).collect(),
    }
}

impl Invocation {
    pub fn forwarded_signals(&self) -> Vec<Signal> {
        self.forwarded_signals.clone().unwrap_or_else(|| signals::FORWARDED.into())
    }
}

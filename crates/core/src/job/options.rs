//! The `pmix.*` shell options: a closed, typed set.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::notation::IdSet;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub library: Option<PathBuf>,
    /// Whether UCX is told to leave SIGSEGV to the ranks' language runtime.
    pub runtime_signals: bool,
    /// For this and `spawn_timeout`, `Duration::MAX` means never.
    pub stall_warning: Duration,
    pub spawn_timeout: Duration,
    pub fault_tolerant: bool,
    pub universe: Universe,
    pub remote_keys: RemoteKeys,
    pub spawn: SpawnMode,
    /// With `None`, `JobSpec::is_line_buffered` applies the default.
    pub line_buffered: Option<bool>,
    pub hold: bool,
    pub stacks: bool,
    /// `pmix.on-deadlock=end`.
    pub ends_on_deadlock: bool,
    /// `pmix.on-stall=end`.
    pub ends_on_stall: bool,
    /// Whether the ranks may be stopped, and their memory read.
    pub tracing: bool,
}

/// Whether ranks get keys about each rank on other nodes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RemoteKeys {
    /// All keys, unless the job is large and its MPI is known to do without them.
    Auto,
    All,
    Omitted,
}

/// Where spawned ranks run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SpawnMode {
    /// `Inside` if the ranks fit there, and else `Job`.
    Auto,
    /// On the job's idle cores.
    Inside,
    /// As a job of their own.
    Job,
}

/// The value of `pmix.universe-size`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Universe {
    Size(u32),
    /// The job's ranks, and as many more as one spawn could start.
    Instance,
    /// The job's ranks and its idle cores.
    Allocation,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            library: None,
            runtime_signals: true,
            stall_warning: Duration::from_secs(60),
            spawn_timeout: Duration::from_secs(30),
            fault_tolerant: false,
            universe: Universe::Allocation,
            remote_keys: RemoteKeys::Auto,
            spawn: SpawnMode::Auto,
            line_buffered: None,
            hold: false,
            stacks: false,
            ends_on_deadlock: false,
            ends_on_stall: false,
            tracing: true,
        }
    }
}

/// One `pmix.*` option: its key, the values that it accepts in words, and how to store one.
pub struct Spec {
    pub key: &'static str,
    accepted: &'static str,
    /// Stores the value, or returns `None` if it is not accepted.
    set: fn(&mut Options, &Value) -> Option<()>,
}

const BOOLEAN: &str = "no value, 1, true, 0 or false";
const DURATION: &str = "a duration such as 30, 30s or 2m, or off";

pub const SPECS: &[Spec] = &[
    Spec {
        key: "fault-tolerant",
        accepted: BOOLEAN,
        set: |options, value| boolean(value).map(|on| options.fault_tolerant = on),
    },
    Spec {
        key: "hold",
        accepted: BOOLEAN,
        set: |options, value| boolean(value).map(|on| options.hold = on),
    },
    Spec {
        key: "library",
        accepted: "the path of a libpmix or of its installation",
        set: |options, value| {
            value
                .as_str()
                .filter(|path| !path.is_empty())
                .map(|path| options.library = Some(path.into()))
        },
    },
    Spec {
        key: "line-buffered",
        accepted: BOOLEAN,
        set: |options, value| boolean(value).map(|on| options.line_buffered = Some(on)),
    },
    Spec {
        key: "on-deadlock",
        accepted: "report or end",
        set: |options, value| ends_job(value).map(|on| options.ends_on_deadlock = on),
    },
    Spec {
        key: "on-stall",
        accepted: "report or end",
        set: |options, value| ends_job(value).map(|on| options.ends_on_stall = on),
    },
    Spec {
        key: "remote-keys",
        accepted: "auto, all or none",
        set: |options, value| {
            use RemoteKeys::*;
            one_of(value, &[("auto", Auto), ("all", All), ("none", Omitted)])
                .map(|keys| options.remote_keys = keys)
        },
    },
    Spec {
        key: "signals",
        accepted: "default or runtime",
        set: |options, value| {
            one_of(value, &[("default", false), ("runtime", true)])
                .map(|on| options.runtime_signals = on)
        },
    },
    Spec {
        key: "stacks",
        accepted: BOOLEAN,
        set: |options, value| boolean(value).map(|on| options.stacks = on),
    },
    Spec {
        key: "stall-warning",
        accepted: DURATION,
        set: |options, value| duration(value).map(|time| options.stall_warning = time),
    },
    Spec {
        key: "spawn",
        accepted: "auto, inside or job",
        set: |options, value| {
            let modes =
                [("auto", SpawnMode::Auto), ("inside", SpawnMode::Inside), ("job", SpawnMode::Job)];
            one_of(value, &modes).map(|mode| options.spawn = mode)
        },
    },
    Spec {
        key: "spawn-timeout",
        accepted: DURATION,
        set: |options, value| duration(value).map(|time| options.spawn_timeout = time),
    },
    Spec {
        key: "tracing",
        accepted: BOOLEAN,
        set: |options, value| boolean(value).map(|on| options.tracing = on),
    },
    Spec {
        key: "universe-size",
        accepted: "a number of ranks, allocation or instance",
        set: |options, value| {
            let size = word(value).parse().ok().filter(|size| (1..=IdSet::MAX).contains(size));
            let words = [("allocation", Universe::Allocation), ("instance", Universe::Instance)];
            let universe = size.map(Universe::Size).or(one_of(value, &words));
            universe.map(|universe| options.universe = universe)
        },
    },
];

impl Options {
    /// The universe size of a job of `size` ranks, which is never less than `size`. `count` is called for
    /// `Instance` and `Allocation`, whose sizes only the host knows.
    pub fn universe_size(&self, size: u32, count: impl FnOnce() -> Result<u32>) -> Result<u32> {
        Ok(size.max(match self.universe {
            Universe::Size(asked) => asked,
            Universe::Instance | Universe::Allocation => count().context("pmix.universe-size")?,
        }))
    }

    /// Only the job that the user has started is held for a debugger.
    pub fn for_child(&self) -> Self {
        Self { hold: false, ..self.clone() }
    }

    /// Reads the value of the shell option `pmix`.
    pub fn parse(pmix: &Value) -> Result<Self> {
        let mut parsed = Self::default();
        if !pmix.is_null() && !pmix.is_object() {
            bail!("-o pmix takes a key, as in -o pmix.hold; to switch PMIx on, use -o pmi=pmix");
        }
        for (key, value) in pmix.as_object().into_iter().flatten() {
            let spec = SPECS.iter().find(|spec| spec.key == key).with_context(|| unknown(key))?;
            let refusal = || format!("pmix.{key} cannot be {value}; use {}", spec.accepted);
            (spec.set)(&mut parsed, value).with_context(refusal)?;
        }
        Ok(parsed)
    }
}

/// Whether `pmix.KEY` only configures inspection and the watch for hangs. Such an option is no sign that
/// the job uses PMIx.
pub fn is_for_inspection(key: &str) -> bool {
    ["on-deadlock", "on-stall", "stacks", "stall-warning", "tracing"].contains(&key)
}

fn unknown(key: &str) -> String {
    let keys = SPECS.iter().map(|spec| spec.key);
    let likeness = |known: &str| strsim::jaro_winkler(&key.to_lowercase(), known);
    let nearest =
        keys.clone().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or_default();
    let all = keys.collect::<Vec<_>>().join(", ");
    format!("unknown option pmix.{key}; did you mean pmix.{nearest}? (the keys are {all})")
}

/// Flux passes a value as JSON if it can be read so, and else as a string.
fn word(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

pub fn boolean(value: &Value) -> Option<bool> {
    let yes = ["1", "true", "yes", "on"].map(|word| (word, true));
    one_of(value, &[yes, ["0", "false", "no", "off"].map(|word| (word, false))].concat())
}

fn ends_job(value: &Value) -> Option<bool> {
    one_of(value, &[("report", false), ("end", true)])
}

fn one_of<T: Copy>(value: &Value, words: &[(&str, T)]) -> Option<T> {
    let text = word(value);
    words.iter().find(|(word, _)| word.eq_ignore_ascii_case(&text)).map(|&(_, meaning)| meaning)
}

/// A Flux standard duration (RFC 23), or one of the words that Flux users try for "never".
pub fn duration(value: &Value) -> Option<Duration> {
    const UNITS: [(&str, f64); 6] =
        [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86400.0), ("", 1.0)];
    let never = ["off", "none", "inf", "infinity"].map(|word| (word, Duration::MAX));
    one_of(value, &never).or_else(|| {
        let seconds = value.as_f64().or_else(|| {
            let scaled = |(unit, scale)| {
                Some(value.as_str()?.strip_suffix::<&str>(unit)?.parse::<f64>().ok()? * scale)
            };
            UNITS.into_iter().find_map(scaled)
        });
        Duration::try_from_secs_f64(seconds?).ok()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn refusal(pmix: Value) -> String {
        Options::parse(&pmix).unwrap_err().to_string()
    }

    #[test]
    fn durations_are_read_as_flux_users_type_them() {
        for (value, milliseconds) in [
            (json!(30), 30_000),
            (json!("30"), 30_000),
            (json!("30s"), 30_000),
            (json!("2m"), 120_000),
            (json!(0.5), 500),
            (json!("250ms"), 250),
        ] {
            assert_eq!(duration(&value), Some(Duration::from_millis(milliseconds)), "{value}");
        }
        assert_eq!(duration(&json!("off")), Some(Duration::MAX));
        for bad in [json!(-1), json!("soon"), json!("nan"), json!("1e99d"), json!(true), json!("")]
        {
            assert_eq!(duration(&bad), None, "{bad}");
        }
    }

    #[test]
    fn so_are_booleans() {
        for (value, on) in [
            (json!(1), true),
            (json!(true), true),
            (json!("True"), true),
            (json!(0), false),
            (json!("off"), false),
        ] {
            assert_eq!(
                Options::parse(&json!({ "fault-tolerant": value })).unwrap().fault_tolerant,
                on
            );
        }
        assert!(refusal(json!({ "fault-tolerant": 2 })).contains("1, true"));
    }

    #[test]
    fn an_unknown_key_names_the_nearest() {
        assert!(refusal(json!({ "stall_warn": 1 })).contains("did you mean pmix.stall-warning?"));
        assert!(refusal(json!({ "Signal": 1 })).contains("did you mean pmix.signals?"));
    }

    #[test]
    fn a_bad_value_names_the_accepted_ones() {
        assert!(refusal(json!({ "signals": "jvm" })).ends_with("use default or runtime"));
        assert!(refusal(json!({ "library": { "a": 1 } })).contains("the path"));
        assert!(refusal(json!(1)).contains("-o pmi=pmix"));
    }
}

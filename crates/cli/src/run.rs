//! `flux-pmix run`: a command line like that of `flux run`, for the local host.

use std::env;
use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, value_parser};
use flux_pmix_core::job::{Affinity, App, Layout, Options, Rules};
use flux_pmix_core::notation::IdSet;
use serde_json::{Value, json};

use crate::launch::output_writer::{Label, OutputOptions};
use crate::launch::signals;
use crate::launch::supervisor::Supervisor;
use crate::local::{self, Launch, Settings};

/// There is a limit, as each pretend node is a process with a PMIx server of its own.
const MAX_NODES: u32 = 1024;

/// The shell options that mean anything without Flux.
const KNOWN: [&str; 5] = ["cpu-affinity", "mpi", "pmi", "pmix", "verbose"];

#[derive(Args)]
pub struct Run {
    /// Number of pretend nodes, each with a PMIx server of its own
    #[arg(short = 'N', long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    nodes: u32,
    /// Number of ranks [default: one for each node]
    #[arg(short = 'n', long = "ntasks", value_name = "RANKS", value_parser = value_parser!(u32).range(1..))]
    ranks: Option<u32>,
    /// Set an option as for `flux run`: cpu-affinity, verbose or pmix.*
    #[arg(short = 'o', long = "setopt", value_name = "KEY[=VALUE]")]
    options: Vec<String>,
    /// Start each line of output with its rank
    #[arg(short = 'l', long)]
    label_io: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Returns the exit status that `flux run` would.
pub fn run(Run { nodes, ranks, options, label_io, command }: Run) -> Result<u8> {
    ensure!(nodes <= MAX_NODES, "one machine can pretend to be {MAX_NODES} nodes at most");
    let layout = Layout::even(nodes, ranks.unwrap_or(nodes))?;
    let options = parse(&options)?;
    ensure!(options["pmi"] != "off", "pmi=off needs Flux: this launcher always serves PMIx");
    let argv = command.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    let cwd = env::current_dir().context("the current directory is gone")?.display().to_string();
    local::launch(Launch {
        nodes,
        apps: vec![App { ranks: IdSet::below(layout.size()), argv, cwd, ..App::default() }],
        layout,
        settings: Settings {
            command,
            options: Options::parse(&options["pmix"])?,
            rules: Rules::default(),
            affinity: Affinity::parse(options["cpu-affinity"].as_str().unwrap_or_default())?,
            topology: None,
            stdin: Some(0),
            verbose: options["verbose"].as_u64().is_some_and(|level| level > 0),
        },
        output: OutputOptions {
            label: label_io.then_some(Label::Flux),
            ..OutputOptions::default()
        },
        forwarded_signals: signals::FORWARDED.into(),
        supervisor: Supervisor::LikeFluxRun,
    })
}

/// Builds the options as Flux does: dots nest, a value is JSON or else text, and no value is 1.
fn parse(arguments: &[String]) -> Result<Value> {
    let mut options = json!({});
    for argument in arguments {
        let (key, value) = argument.split_once('=').unwrap_or((argument, "1"));
        let top = key.split('.').next().unwrap_or_default();
        ensure!(
            KNOWN.contains(&top),
            "-o {key} needs Flux; without it there are {}",
            KNOWN.join(", ")
        );
        let mut place = &mut options;
        for part in key.split('.') {
            if !(place.is_object() || place.is_null()) {
                bail!("-o {argument} conflicts with an earlier option");
            }
            place = &mut place[part];
        }
        *place = serde_json::from_str(value).unwrap_or_else(|_| value.into());
    }
    let affinity = &options["cpu-affinity"];
    let policy = affinity.as_str().unwrap_or_default();
    ensure!(
        affinity.is_null()
            || ["on", "off", "per-task"].contains(&policy)
            || policy.starts_with("map:"),
        "cpu-affinity is {affinity}; use on, off, per-task or map:LIST"
    );
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(arguments: &[&str]) -> Result<Value> {
        parse(&arguments.iter().map(|&argument| argument.to_owned()).collect::<Vec<_>>())
    }

    #[test]
    fn builds_options_as_flux_does() {
        let options = parsed(&["verbose", "pmix.a=2m", "pmix.b=true", "mpi=a=b"]).unwrap();
        assert_eq!(
            options,
            json!({ "verbose": 1, "pmix": { "a": "2m", "b": true }, "mpi": "a=b" })
        );
    }

    #[test]
    fn names_the_option_that_it_refuses() {
        for bad in [&["gpu-affinity=off"][..], &["pmix", "pmix.a"], &["cpu-affinity=core"]] {
            let key = bad[0].split('=').next().unwrap();
            assert!(parsed(bad).unwrap_err().to_string().contains(key));
        }
    }
}

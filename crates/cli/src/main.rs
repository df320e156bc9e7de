//! The `flux-pmix` command.

mod doctor;
mod inspect;
mod install;
mod launch;
mod local;
mod mpiexec;
mod run;
mod running_job;

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use launch::inherited::{print, say};

/// Run MPI and PMIx programs with flux-pmix
#[derive(Parser)]
#[command(name = "flux-pmix", version)]
enum Command {
    /// Run a job on this machine, without Flux
    Run(run::Run),
    /// Run an mpirun command line, in this Flux instance or else on this machine
    Mpiexec,
    /// Show the states of a running job's ranks
    Ps(inspect::Ps),
    /// Show where a running job's ranks are, as one call tree
    Stacks(inspect::Stacks),
    /// Say whether a running job is healthy, stalled or in a deadlock, and what its ranks wait for
    Why(inspect::Why),
    /// Let ranks go on that -o pmix.hold holds
    Release { jobid: String },
    /// Say what a job would get, and prove it with a small one
    Doctor {
        /// Print the findings as JSON
        #[arg(long)]
        json: bool,
        /// Give the job this shell option, as you would to flux run
        #[arg(short = 'o', long = "setopt", value_name = "KEY[=VALUE]")]
        options: Vec<String>,
        /// Examine the MPI that this program uses, instead of the one on PATH
        program: Option<String>,
    },
    /// Print the exports that make Flux use this installation
    Env {
        /// Also put `mpiexec` first on PATH, as mpirun and mpiexec
        #[arg(long)]
        mpirun: bool,
    },
    /// One rank of the doctor's job
    #[command(hide = true)]
    Probe { library: PathBuf, program: Option<PathBuf> },
    /// Print the script for bash completion
    #[command(hide = true)]
    Completion,
    /// A shell's helper for `stacks` and `why`
    #[command(hide = true)]
    Unwind,
    /// Holds broker 0's lock for an `mpiexec` on another node
    #[command(hide = true)]
    HoldPlacementLock,
    /// One pretend node of `run`
    #[command(hide = true)]
    Node { link: RawFd },
}

fn main() -> ExitCode {
    let (name, outcome) = match mpirun_words() {
        Some(words) => ("mpiexec", mpiexec::run(words)),
        None => ("flux-pmix", execute(Command::parse())),
    };
    match outcome {
        Ok(status) => status.into(),
        Err(error) => {
            say(&format!("{name}: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

/// The arguments after `mpirun` or `mpiexec`, if we were called so. clap cannot parse mpirun's grammar.
fn mpirun_words() -> Option<Vec<OsString>> {
    let words: Vec<_> = std::env::args_os().collect();
    let is_mpirun =
        |word: &OsString| ["mpirun", "mpiexec"].iter().any(|name| Path::new(word).ends_with(name));
    let place = words.iter().take(2).position(is_mpirun)?;
    Some(words[place + 1..].to_vec())
}

fn execute(command: Command) -> Result<u8> {
    // These are started through /proc, and `ps` would show the name of that link.
    if matches!(command, Command::Unwind | Command::Node { .. }) {
        nix::sys::prctl::set_name(c"flux-pmix")?;
    }
    match command {
        Command::Run(arguments) => run::run(arguments),
        Command::Doctor { json, options, program } => {
            doctor::examine(json, &options, program.as_deref())
        }
        Command::Ps(ps) => inspect::ps(ps),
        Command::Stacks(stacks) => inspect::stacks(stacks),
        Command::Why(why) => inspect::why(why),
        Command::Release { jobid } => inspect::release(&jobid),
        Command::Unwind => flux_pmix_unwind::serve().map(|()| 0),
        Command::Probe { library, .. } => doctor::probe(&library).map(|()| 0),
        Command::Mpiexec => mpiexec::run(Vec::new()),
        Command::Env { mpirun } => install::print_exports(mpirun).map(|()| 0),
        Command::Completion => print_completion().map(|()| 0),
        Command::HoldPlacementLock => mpiexec::placement_lock::hold().map(|()| 0),
        Command::Node { link } => local::serve(link).map(|()| 0),
    }
}

fn print_completion() -> Result<()> {
    let all = Command::command().mut_subcommand("mpiexec", mpiexec::flags::add_to_command);
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command =
        clap::Command::new("flux-pmix").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    // clap_complete loses the subcommands' options when the command's name has a hyphen.
    let mut script = Vec::new();
    clap_complete::generate(clap_complete::Shell::Bash, &mut command, "flux_pmix", &mut script);
    print(&String::from_utf8(script)?.replace(" flux_pmix\n", " flux-pmix\n"))
}

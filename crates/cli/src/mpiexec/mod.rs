//! `flux-pmix mpiexec`: runs an mpirun command line, as a Flux job or on this machine.

mod display;
pub mod flags;
mod flux_job;
mod hosts;
mod instance;
mod invocation;
mod job;
mod parameters;
mod parse;
mod place;
pub mod placement_lock;
mod pmix_choices;
mod streams;
mod this_machine;
mod under_flux;

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use flux_pmix_core::job::Variables;
use flux_pmix_flux::formats::resource_set::ResourceSet;
use flux_pmix_libpmix::{locate, parse_version};

use crate::launch::inherited::print;
use instance::Instance;
use parse::Parsed;

pub fn run(words: Vec<OsString>) -> Result<u8> {
    let text = |word: OsString| {
        word.into_string()
            .map_err(|word| anyhow!("{word:?} is not UTF-8, which a job's command must be"))
    };
    let mut environment = locate::own_variables();
    let words = words.into_iter().map(text).collect::<Result<_>>()?;
    let mut invocation = match parse::parse(words, &environment)? {
        Parsed::Run(invocation) => invocation,
        Parsed::Help => return print_help(),
        Parsed::Version => return print_version(&environment),
    };
    parameters::apply(&mut invocation, &environment)?;
    environment.extend(invocation.variables.clone());
    if !environment.contains_key("FLUX_URI") {
        return this_machine::run(&mut invocation, &environment);
    }
    let instance = Instance::open(&environment)?;
    match &instance.enclosing_job {
        // A guest, who does not own the instance, can start nothing on the other nodes of the enclosing job.
        Some((_, resources)) if !instance.is_owner && !invocation.waits_for_scheduler => {
            let run = this_machine::run(&mut invocation, &environment);
            match ResourceSet::read(resources)?.nodes.len() {
                1 => run,
                _ => run.context("inside `flux run` in another user's instance, mpiexec can use only this node; use `flux batch`"),
            }
        }
        _ => under_flux::run(&instance, &mut invocation, environment),
    }
}

/// The first line imitates Open MPI 5's mpirun, whose flags we take, as build scripts choose flags by it.
fn print_version(environment: &Variables) -> Result<u8> {
    let asked = locate::open_mpi(environment)
        .and_then(|info| Command::new(info).arg("--version").output().ok());
    let version = asked.and_then(|output| {
        parse_version(&String::from_utf8_lossy(&output.stdout).replace(" v", " "))
    });
    let (major, minor, patch) = version.filter(|&(major, ..)| major >= 5).unwrap_or((5, 0, 0));
    print(&format!(
        "mpirun (Open MPI) {major}.{minor}.{patch}\n\n\
         This is the mpiexec of flux-pmix {}, which takes that mpirun's flags.\n",
        env!("CARGO_PKG_VERSION")
    ))?;
    Ok(0)
}

fn print_help() -> Result<u8> {
    let usage = "mpiexec [FLAG]... PROGRAM [ARG]... [: [FLAG]... PROGRAM [ARG]...]...";
    let notes = "A flag may have one dash or two. See flux-pmix-mpiexec(1).";
    let command = clap::Command::new("mpiexec").override_usage(usage).after_help(notes);
    print(&flags::add_to_command(command).render_help().to_string())?;
    Ok(0)
}

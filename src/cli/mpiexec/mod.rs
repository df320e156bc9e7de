//! `flux-pmix mpiexec`: runs an mpirun command line, as a Flux job or on this machine.

mod defaults;
pub mod flags;
mod output;
mod parse;
mod under_flux;

use std::env;
use std::ffi::OsString;

use anyhow::{Result, anyhow};
use flux_pmix_libpmix::locate;
use nix::unistd::gethostname;

use crate::flux::formats::resource_request::Pool;
use crate::local;
use crate::machine::binding::count_on_this_machine;
use crate::model::{Object, Variables};
use crate::placement::Candidate;
use crate::process::cpus::own_cpus;
use parse::{Invocation, Parsed};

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
        Parsed::Version => {
            let version = env!("CARGO_PKG_VERSION");
            println!("mpiexec (flux-pmix) {version}\n\nIt takes the flags of Open MPI 5's mpirun.");
            return Ok(0);
        }
    };
    environment.extend(invocation.variables.clone());
    if environment.contains_key("FLUX_URI") {
        under_flux::run(&mut invocation, environment)
    } else {
        on_this_machine(&mut invocation, &environment)
    }
}

fn print_help() -> Result<u8> {
    let usage = "mpiexec [FLAG]... PROGRAM [ARG]... [: [FLAG]... PROGRAM [ARG]...]...";
    let notes = "A flag may have one dash or two. See flux-pmix-mpiexec(1).";
    flags::described(clap::Command::new("mpiexec").override_usage(usage).after_help(notes))
        .print_help()?;
    Ok(0)
}

fn on_this_machine(invocation: &mut Invocation, environment: &Variables) -> Result<u8> {
    let (host, cpus) = (gethostname()?.to_string_lossy().into_owned(), own_cpus()?);
    let free_cores = count_on_this_machine(Object::Core, &cpus);
    let machine = vec![Candidate { names: vec![host.clone()], free_cores }];
    let pool = Pool { brokers: vec![0], eventually: machine.clone(), now: machine };
    let placed = invocation.place(&pool, &host, &cpus, environment)?;
    for (name, value) in &invocation.variables {
        // SAFETY: this command has no other thread yet.
        unsafe { env::set_var(name, value) };
    }
    let ranks = placed.placement.layout.size();
    let options = placed.pmix_options.iter().map(|(key, value)| format!("pmix.{key}={value}"));
    let launch = local::Launch {
        nodes: 1,
        ranks: Some(ranks),
        options: options.collect(),
        label_io: invocation.output.needs_labels(),
        command: Vec::new(),
        apps: placed.apps,
        rules: placed.rules,
        stdin: invocation.stdin,
    };
    invocation.output.around(ranks, || local::launch(launch))
}

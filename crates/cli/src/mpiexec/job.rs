//! A placed command line, as the job that either Flux or the local host runs.

use std::env;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flux_pmix_core::job::{App, Rules, TimeLimit, Variables};
use flux_pmix_core::notation::IdSet;
use flux_pmix_flux::transfer::preload::Preload;
use flux_pmix_server::rank::spawned::search_directory_too;

use super::display;
use super::invocation::{Invocation, ProgramLine};
use super::place::Placed;
use super::pmix_choices::PmixChoices;
use crate::launch::inherited::{print, say};

pub struct Job {
    /// The programs. They carry no mappings, as their ranks have been placed already.
    pub apps: Vec<App>,
    pub rules: Rules,
    pub pmix: PmixChoices,
    pub preloads: Vec<Preload>,
}

impl Job {
    /// Also prints the allocation and the map, if the user has asked for them. `None` for a dry run.
    pub fn new(
        invocation: &Invocation,
        placed: &Placed,
        environment: &Variables,
    ) -> Result<Option<Self>> {
        let (size, runtime) = (placed.placement.layout.size(), &invocation.runtime);
        ensure!(
            invocation.stdin.is_none_or(|rank| rank < size),
            "--stdin names a rank that the job of {size} does not have"
        );
        print(&display::text(invocation, placed)?)?;
        if runtime.is_dry_run == Some(true) {
            return Ok(None);
        }
        let (mut apps, mut preloads, mut first) = (Vec::new(), Vec::new(), 0);
        for (line, &(ranks, _)) in invocation.programs.iter().zip(&placed.programs) {
            let mut app = App { ranks: IdSet::span(first, ranks), ..app_of(line, environment)? };
            app.argv.splice(..0, runtime.exec_agent.iter().flatten().cloned());
            for file in &line.preloads {
                preloads.push(Preload::new(file, Path::new(&app.cwd))?);
            }
            apps.push(app);
            first += ranks;
        }
        Ok(Some(Self {
            apps,
            rules: rules(invocation),
            pmix: PmixChoices::new(invocation, placed),
            preloads,
        }))
    }
}

fn rules(Invocation { runtime, display, programs, binds_memory, .. }: &Invocation) -> Rules {
    let (prints_states, prints_stacks) =
        (runtime.reports_states == Some(true), runtime.reports_stacks != Some(false));
    let timeout = runtime.timeout.filter(|time| !time.is_zero());
    if timeout.is_none() && (prints_states || runtime.reports_stacks == Some(true)) {
        say("mpiexec: warning: without --timeout, no states or stacks will be printed");
    }
    Rules {
        ends_on_any_failure: true,
        ignores_exit_codes: runtime.fails_on_exit_code == Some(false),
        children_oversubscribe: programs
            .iter()
            .any(|line| line.mapping.oversubscribe == Some(true)),
        time_limit: timeout.map(|after| TimeLimit { after, prints_states, prints_stacks }),
        reports_bindings: display.bindings,
        binds_memory: *binds_memory,
        ..Rules::default()
    }
}

fn app_of(line: &ProgramLine, environment: &Variables) -> Result<App> {
    let here = env::current_dir().context("the current directory is gone")?;
    let cwd = here.join(line.cwd.as_deref().unwrap_or_default());
    ensure!(cwd.is_dir(), "the working directory {} does not exist", cwd.display());
    let cwd = cwd
        .components()
        .as_path()
        .to_str()
        .context("the working directory is not UTF-8")?
        .to_owned();
    let variables = line.variables.clone().into_iter().chain(line.own_variables.clone()).collect();
    let mut app =
        App { argv: line.argv.clone(), cwd, variables, pset: line.pset.clone(), ..App::default() };
    if line.cwd.is_some() {
        app.variables.insert("PWD".into(), app.cwd.clone());
    }
    let dirs = line.path.iter().flat_map(|path| path.split(':'));
    let mut files = dirs.map(|dir| here.join(dir).join(&app.argv[0]));
    if let Some(file) = files.find(|file| file.is_file()) {
        app.argv[0] = file.display().to_string();
    }
    search_directory_too(&mut app, environment);
    Ok(app)
}

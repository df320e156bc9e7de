//! What mpirun does where its command line is silent, and the job that results.

use std::env;

use anyhow::{Context, Result, anyhow, ensure};

use super::parse::{Invocation, implemented};
use crate::flux::formats::resource_request::Pool;
use crate::machine::binding::count_on_this_machine;
use crate::model::{App, BindTo, IdSet, MapBy, Object, Rules, TimeLimit, Variables};
use crate::placement::{Candidate, Directory, Placement, Program};
use crate::process::spawned::search_directory_too;

/// A job that either launcher can run.
pub struct Placed {
    pub apps: Vec<App>,
    pub rules: Rules,
    pub placement: Placement,
    /// As `KEY=VALUE`, for the shell option `pmix`.
    pub pmix_options: Vec<(&'static str, String)>,
}

impl Invocation {
    pub fn programs(&self) -> Vec<Program<'_>> {
        let lines = self.programs.iter();
        lines.map(|line| Program { ranks: line.ranks, mapping: &line.mapping }).collect()
    }

    /// `cpus` are those of this machine that stand for any node's. `localhost` is its first name.
    pub fn place(
        &mut self,
        pool: &Pool,
        localhost: &str,
        cpus: &IdSet,
        environment: &Variables,
    ) -> Result<Placed> {
        for line in &mut self.programs {
            apply_parameters(line, environment)?;
            line.mapping.count_objects(|kind| count_on_this_machine(kind, cpus));
            for host in line.mapping.hosts.iter_mut().filter(|host| host.is_localhost()) {
                host.name = localhost.to_owned();
            }
        }
        let threads = if self.use_hwthreads {
            cpus.len() / count_on_this_machine(Object::Core, cpus).max(1)
        } else {
            1
        };
        let slots = self.with_slots(pool, threads)?;
        let placement = slots
            .place(&self.programs())
            .map_err(|error| anyhow!("{error:#}; ask for fewer, or add --oversubscribe"))?;
        let size = placement.layout.size();
        ensure!(
            self.stdin.is_none_or(|rank| rank < size),
            "--stdin names a rank that the job of {size} does not have"
        );
        let shares_cpus = placement
            .nodes
            .iter()
            .any(|&(place, cores)| cores > pool.eventually[place].free_cores * threads);
        self.choose_binding(size, shares_cpus);

        let universe =
            slots.eventually.iter().map(|node| node.free_cores).fold(0, u32::saturating_add);
        let mut pmix_options =
            vec![("universe-size", universe.max(1).to_string()), ("line-buffered", "1".into())];
        if self.fault_tolerant {
            pmix_options.push(("fault-tolerant", "1".into()));
        }
        // Open MPI finds the members of a process set by a key of every rank.
        if self.programs.iter().any(|line| line.pset.is_some()) {
            pmix_options.push(("remote-keys", "all".into()));
        }
        if self.timeout.is_none() && (self.reports_states || self.reports_stacks) {
            eprintln!("mpiexec: warning: without --timeout, no states or stacks will be printed");
        }
        let (prints_states, prints_stacks) = (self.reports_states, self.reports_stacks);
        let rules = Rules {
            ends_on_any_failure: true,
            time_limit: self.timeout.map(|after| TimeLimit { after, prints_states, prints_stacks }),
            reports_bindings: self.report_bindings,
            ..Rules::default()
        };
        Ok(Placed { apps: self.apps(&placement, environment)?, rules, placement, pmix_options })
    }

    /// A host has the slots that the user gives it, even beyond its cores. If all programs name
    /// hosts, no other has any.
    fn with_slots(&self, pool: &Pool, threads: u32) -> Result<Pool> {
        let directory = Directory::of(&pool.eventually);
        let mut given = vec![None; pool.brokers.len()];
        for host in self.programs.iter().flat_map(|line| &line.mapping.hosts) {
            let places = directory.places_of(&host.name);
            ensure!(
                !places.is_empty(),
                "{} is not one of the hosts that can be used here: {}",
                host.name,
                pool.host_list()
            );
            for &place in places {
                let slots = host.slots.unwrap_or(pool.eventually[place].free_cores * threads);
                given[place] = Some(slots.saturating_add(given[place].unwrap_or(0)));
            }
        }
        let only_named = self.programs.iter().all(|line| !line.mapping.hosts.is_empty());
        let scaled = |nodes: &[Candidate]| {
            let nodes =
                nodes.iter().zip(&pool.eventually).zip(&given).map(|((node, whole), given)| {
                    let free_cores = match *given {
                        Some(slots) if only_named || slots > whole.free_cores * threads => slots,
                        None if only_named => 0,
                        _ => node.free_cores * threads,
                    };
                    Candidate { names: node.names.clone(), free_cores }
                });
            nodes.collect()
        };
        let (eventually, now) = (scaled(&pool.eventually), scaled(&pool.now));
        Ok(Pool { brokers: pool.brokers.clone(), eventually, now })
    }

    fn choose_binding(&mut self, size: u32, shares_cpus: bool) {
        let smallest = if self.use_hwthreads { Object::HwThread } else { Object::Core };
        for line in &mut self.programs {
            let mapping = &mut line.mapping;
            if !line.is_mapped && mapping.cores_per_rank.is_none() {
                mapping.map_by = match mapping.bind_to {
                    Some(BindTo::Object(object)) => MapBy::Object(object),
                    Some(BindTo::None) => MapBy::Slot,
                    None => MapBy::Object(if size <= 2 { smallest } else { Object::Package }),
                };
            }
            mapping.bind_to.get_or_insert(match mapping.map_by.object() {
                _ if shares_cpus => BindTo::None,
                _ if mapping.cores_per_rank.is_some() => BindTo::Object(smallest),
                Some(object) => BindTo::Object(object),
                None => BindTo::Object(if size <= 2 { smallest } else { Object::Numa }),
            });
        }
    }

    fn apps(&self, placement: &Placement, environment: &Variables) -> Result<Vec<App>> {
        let (here, mut first) = (env::current_dir().context("the current directory is gone")?, 0);
        let apps = self.programs.iter().zip(&placement.ranks_of_programs).map(|(line, &ranks)| {
            let cwd = here.join(line.cwd.as_deref().unwrap_or_default());
            ensure!(cwd.is_dir(), "the working directory {} does not exist", cwd.display());
            let cwd = cwd.components().as_path().to_str();
            let cwd = cwd.context("the working directory is not UTF-8")?.to_owned();
            first += ranks;
            let mut app = App {
                ranks: IdSet::span(first - ranks, ranks),
                argv: line.argv.clone(),
                cwd,
                variables: line.variables.clone(),
                mapping: line.mapping.clone(),
                pset: line.pset.clone(),
            };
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
        });
        apps.collect()
    }
}

/// The MCA parameters by which scripts set mpirun's own defaults.
fn apply_parameters(line: &mut super::parse::ProgramLine, environment: &Variables) -> Result<()> {
    let parameter = |names: &[&str]| {
        let mut spellings = names
            .iter()
            .flat_map(|name| ["OMPI", "PRTE"].map(|project| format!("{project}_MCA_{name}")));
        spellings.find_map(|name| environment.get_key_value(&name))
    };
    if let Some((name, policy)) =
        parameter(&["rmaps_default_mapping_policy", "rmaps_base_mapping_policy"])
        && (!line.is_mapped || policy.starts_with(':'))
    {
        line.map_by(policy).with_context(|| format!("{name}={policy}"))?;
    }
    if let Some((_, value)) = parameter(&["rmaps_base_oversubscribe"]) {
        line.mapping
            .oversubscribe
            .get_or_insert(!["0", "false", "no"].contains(&value.to_lowercase().as_str()));
    }
    if let Some((name, policy)) =
        parameter(&["hwloc_default_binding_policy", "hwloc_base_binding_policy"])
        && line.mapping.bind_to.is_none()
    {
        let read = line.mapping.read_bind_to(policy).and_then(implemented);
        read.with_context(|| format!("{name}={policy}"))?;
    }
    Ok(())
}

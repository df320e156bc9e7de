//! The local part of the jobs that ranks spawn: their requests, and the ranks that run inside.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::host::{Host, InsideRank};
use super::seating::Seating;
use crate::job::mapping::{BindTo, Object};
use crate::job::spawn::{Directives, InsideJob, OutputOwner, Spawn};
use crate::job::{Collective, Job, Level, Namespace, Proc};
use crate::launch::environment;
use crate::pmix::Server;

#[derive(Default)]
pub struct Children {
    inside: BTreeMap<Namespace, Inside>,
    /// The hints that a warning has named.
    ignored: BTreeSet<String>,
}

pub struct Inside {
    pub job: Job,
    pub output: OutputOwner,
    first_node_rank: u16,
}

impl Children {
    pub fn get(&self, job: Namespace) -> Option<&Inside> {
        self.inside.get(&job)
    }

    pub fn is_empty(&self) -> bool {
        self.inside.is_empty()
    }

    fn job_named<'a>(&'a self, own: &'a Job, name: Namespace) -> Option<&'a Job> {
        if name == own.map.name { Some(own) } else { self.get(name).map(|inside| &inside.job) }
    }

    pub fn are_all_local(&self, own: &Job, what: &Collective) -> bool {
        what.members.jobs().all(|name| {
            self.job_named(own, name).is_some_and(|job| {
                what.members.ranks_of(name, job.map.size()).without(&job.local_ranks()).is_empty()
            })
        })
    }

    /// Fills in what a spawn leaves to its host.
    pub fn complete(
        &mut self,
        own: &Job,
        seating: &Seating,
        (spawn, directives): (&mut Spawn, &mut Directives),
        host: &mut impl Host,
    ) -> Result<()> {
        let parent = self.job_named(own, spawn.parent.job).context("its job has ended")?;
        spawn.complete(parent)?;
        directives.complete(parent, spawn)?;
        for mapping in &mut directives.mappings {
            mapping.count_objects(|kind| seating.cores.count(kind));
            if mapping.cores_per_rank.is_some() {
                mapping.bind_to.get_or_insert(BindTo::Object(Object::Core));
            }
        }
        for hint in directives.ignored.drain(..) {
            if self.ignored.len() < 100 && self.ignored.insert(hint.clone()) {
                host.log(
                    Level::Warning,
                    &format!("the spawn hint {hint} is not implemented, and has no effect"),
                );
            }
        }
        Ok(())
    }

    /// Registers a job, whose local ranks can then be started.
    pub fn add(
        &mut self,
        own: &Job,
        server: &mut Server,
        seating: &mut Seating,
        job: InsideJob,
    ) -> Result<()> {
        let InsideJob { map, origin, mut mappings, output } = job;
        let name = map.name;
        let ends = self
            .inside
            .values()
            .map(|other| u32::from(other.first_node_rank) + other.job.local_ranks().len());
        let first_node_rank = ends.max().unwrap_or(own.local_ranks().len()).try_into().unwrap_or(0);
        let directory = format!("spawned-{}", name.index);
        let mut job = Job {
            index: map.node_at(own.address().broker()).map_or(0, |node| node.0),
            label: name.to_string(),
            apps: origin.apps,
            parent: Some((origin.parent, origin.spawner)),
            universe_size: own.universe_size.max(map.size()),
            map: Arc::clone(&map),
            options: own.options.clone(),
            variables: own.variables.clone(),
            tmpdir: own.tmpdir.join(&directory),
            shm_dir: own.shm_dir.join(&directory),
            topology: None,
            binding: own.binding.clone(),
            oversubscribed: own.oversubscribed,
            host_defaults: own.host_defaults.clone(),
            host_keys: Vec::new(),
        };
        job.variables.retain(|name, value| !environment::is_per_job(own, name, value));
        if own.binding.is_per_rank() {
            mappings.iter_mut().for_each(|mapping| {
                _ = mapping.bind_to.get_or_insert(BindTo::Object(Object::Core))
            });
        }
        job.binding = seating.add(&job, &mappings);
        job.oversubscribed |= seating.cores.is_oversubscribed();
        let job = &self.inside.entry(name).or_insert(Inside { job, output, first_node_rank }).job;
        for dir in
            job.local_ranks().iter().map(|rank| job.rank_dir(rank)).chain([job.shm_dir.clone()])
        {
            fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        }
        server.register(job, first_node_rank)
    }

    /// Returns the process id.
    pub fn start_rank(
        &self,
        server: &Server,
        seating: &Seating,
        proc: Proc,
        host: &mut impl Host,
    ) -> Result<i32> {
        let Inside { job, output, first_node_rank } =
            self.get(proc.job).context("the job has ended")?;
        let rank = proc.rank;
        let mut changes = environment::for_rank(job, rank);
        let node_rank = u32::from(*first_node_rank) + job.local_ranks().position(rank).unwrap_or(0);
        changes.set.push(("OMPI_COMM_WORLD_NODE_RANK".into(), node_rank.to_string()));
        changes.set.extend(server.contact_variables_of(proc)?);
        let cpus = seating.cpus(proc);
        host.start_rank(InsideRank { job, rank, changes, cpus, output: *output })
    }

    /// The host removes whatever a rank's own children keep us from removing.
    pub fn remove(&mut self, server: &mut Server, name: Namespace) -> Result<()> {
        let Some(Inside { job, .. }) = self.inside.remove(&name) else { return Ok(()) };
        let retired = server.retire(&job.map);
        [&job.tmpdir, &job.shm_dir].iter().for_each(|dir| _ = fs::remove_dir_all(dir));
        retired
    }
}

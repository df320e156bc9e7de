//! The jobs that have ranks on this node, as libpmix and the file system know them.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::host::{Host, RankLaunch};
use crate::machine::{CoreMap, LocalPlacement};
use crate::model::{JobSpec, Level, Namespace, Proc, Spawn};
use crate::pmix::Server;
use crate::process::lifeline::Lifeline;
use crate::process::{environment, spawned};

pub struct LocalJobs {
    jobs: BTreeMap<Namespace, (Arc<JobSpec>, LocalPlacement)>,
    /// They last as long as their job, and then kill whatever its ranks have left running.
    lifelines: Vec<(Namespace, Lifeline)>,
    pub cores: CoreMap,
}

impl LocalJobs {
    pub fn new(cores: CoreMap) -> Self {
        Self { jobs: BTreeMap::new(), lifelines: Vec::new(), cores }
    }

    pub fn spec(&self, name: Namespace) -> Option<&JobSpec> {
        self.jobs.get(&name).map(|(job, _)| &**job)
    }

    /// The job's local ranks can then be started.
    pub fn add(
        &mut self,
        server: &mut Server,
        job: Arc<JobSpec>,
        host: &mut impl Host,
    ) -> Result<()> {
        let placement = self.cores.add_job(&job)?;
        let (job, placement) = self.jobs.entry(job.map.name).or_insert((job, placement));
        for dir in
            job.local_ranks().iter().map(|rank| job.rank_dir(rank)).chain([job.shm_dir.clone()])
        {
            fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        }
        for (rank, cpus) in placement.cpus.iter().filter(|_| job.rules.reports_bindings) {
            let binding =
                if job.is_bound() { format!("bound to CPUs {cpus}") } else { "not bound".into() };
            host.log(Level::Notice, &format!("rank {rank} on {} is {binding}", job.host()));
        }
        server.add_job(job, placement)
    }

    pub fn launch_of(&self, server: &Server, proc: Proc) -> Result<RankLaunch<'_>> {
        let (job, placement) = self.jobs.get(&proc.job).context("the job has ended")?;
        let local_rank =
            job.local_ranks().position(proc.rank).context("the rank is not on this node")?;
        let node_rank = u32::from(placement.first_node_rank) + local_rank;
        let mut environment = environment::for_rank(job, proc.rank, node_rank);
        environment.set.extend(server.contact_variables(proc)?);
        let cpus = placement.cpus.get(&proc.rank).filter(|_| job.is_bound());
        Ok(RankLaunch { job, rank: proc.rank, environment, cpus })
    }

    pub fn rank_forked(&mut self, server: &Server, proc: Proc, pid: i32) -> Result<()> {
        let stored = server.rank_forked(proc, pid);
        if self.spec(proc.job).and_then(|job| job.local_ranks().last()) == Some(proc.rank) {
            server.admit_ranks();
        }
        let lifeline = Lifeline::of(pid).context("it may outlive its host")?;
        self.lifelines.extend(lifeline.map(|lifeline| (proc.job, lifeline)));
        stored.context("it gets no PMIX_PROC_PID")
    }

    pub fn complete(&self, spawn: &mut Spawn) -> Result<()> {
        let parent = self.spec(spawn.parent.job).context("its job has ended");
        let completed = parent.and_then(|parent| spawned::complete(spawn, parent, &self.cores));
        completed.with_context(|| format!("cannot start what rank {} spawned", spawn.parent.rank))
    }

    /// The host removes whatever a rank's own children keep us from removing.
    pub fn remove(&mut self, server: &mut Server, name: Namespace) -> Result<()> {
        self.cores.remove_job(name);
        self.lifelines.retain(|&(job, _)| job != name);
        let Some((job, _)) = self.jobs.remove(&name) else { return Ok(()) };
        let removed = server.remove_job(&job.map);
        [&job.tmpdir, &job.shm_dir].iter().for_each(|dir| _ = fs::remove_dir_all(dir));
        removed
    }
}

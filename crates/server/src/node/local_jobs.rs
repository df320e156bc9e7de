//! The jobs that have ranks on this node, as libpmix, the kernel and the file system know them.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result};
use flux_pmix_core::job::{JobSpec, Namespace, Proc, Rank, Spawn};
use flux_pmix_core::machine::{CoreMap, LocalPlacement};
use flux_pmix_core::notation::IdSet;

use super::host::RankLaunch;
use crate::pmix::Server;
use crate::rank::cpus::cpus_of;
use crate::rank::lifeline::Lifeline;
use crate::rank::{environment, limits, spawned};

#[derive(Default)]
pub struct LocalJobs {
    jobs: BTreeMap<Namespace, LocalJob>,
    /// `None` until the topology has been read, which is put off until a job has to be placed.
    pub cores: Option<CoreMap>,
    /// Whether ranks are to die with their host.
    has_lifelines: bool,
}

struct LocalJob {
    spec: Arc<JobSpec>,
    placement: Option<LocalPlacement>,
    is_registered: bool,
    /// The ranks that have been started, and the CPUs that each had as its program began.
    pids: BTreeMap<Rank, i32>,
    observed: BTreeMap<Rank, IdSet>,
    exited: IdSet,
    /// The lifelines are dropped with the job, which kills whatever its ranks have left running.
    lifelines: Vec<Lifeline>,
}

impl LocalJobs {
    pub fn add(&mut self, spec: Arc<JobSpec>) {
        let job = LocalJob {
            spec,
            placement: None,
            is_registered: false,
            pids: BTreeMap::new(),
            observed: BTreeMap::new(),
            exited: IdSet::default(),
            lifelines: Vec::new(),
        };
        self.jobs.insert(job.spec.map.name, job);
        limits::make_room_for(self.jobs.values().map(|job| job.spec.local_ranks().len()).sum());
    }

    pub fn spec(&self, name: Namespace) -> Option<&JobSpec> {
        self.jobs.get(&name).map(|job| &*job.spec)
    }

    pub fn pids(&self) -> impl Iterator<Item = i32> {
        self.jobs.values().flat_map(|job| job.pids.values().copied())
    }

    pub fn have_all_exited(&self, name: Namespace) -> bool {
        self.jobs.get(&name).is_some_and(|job| job.exited == job.spec.local_ranks())
    }

    pub fn pid_of(&self, proc: Proc) -> Option<i32> {
        self.jobs.get(&proc.job)?.pids.get(&proc.rank).copied()
    }

    /// Gives the job's ranks their cores, unless they have them.
    pub fn place(&mut self, name: Namespace) -> Result<()> {
        let (job, cores) =
            self.jobs.get_mut(&name).zip(self.cores.as_mut()).context("the job has ended")?;
        match &mut job.placement {
            Some(placement) => placement.cpus.extend(job.observed.clone()),
            None => job.placement = Some(cores.add_job(&job.spec, job.observed.clone())?),
        }
        job.exited.iter().for_each(|rank| cores.rank_exited(Proc { job: name, rank }));
        Ok(())
    }

    pub fn register(
        &mut self,
        name: Namespace,
        server: &mut Server,
        omits_remote_keys: bool,
    ) -> Result<()> {
        self.place(name)?;
        let Some(LocalJob { spec, placement: Some(placement), is_registered, pids, .. }) =
            self.jobs.get_mut(&name)
        else {
            return Ok(());
        };
        for dir in
            spec.local_ranks().iter().map(|rank| spec.rank_dir(rank)).chain([spec.shm_dir.clone()])
        {
            fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        }
        server.add_job(spec, placement, omits_remote_keys)?;
        *is_registered = true;
        pids.iter().try_for_each(|(&rank, &pid)| server.rank_forked(Proc { job: name, rank }, pid))
    }

    /// Makes each job's shared-memory directory again, after their common parent has been deleted and
    /// restored.
    pub fn restore_shm_dirs(&self) -> Result<()> {
        Ok(self.jobs.values().try_for_each(|job| fs::create_dir_all(&job.spec.shm_dir))?)
    }

    /// What a rank is started with, except for the variables by which it finds the server.
    pub fn launch_of(&self, Proc { job, rank }: Proc) -> Result<RankLaunch<'_>> {
        let LocalJob { spec: job, placement, .. } =
            self.jobs.get(&job).context("the job has ended")?;
        let local_rank =
            job.local_ranks().position(rank).context("the rank is not on this node")?;
        let first = placement.as_ref().map_or(0, |placement| placement.first_node_rank);
        let environment = environment::for_rank(job, rank, u32::from(first) + local_rank);
        let cpus = placement.as_ref().filter(|_| job.is_bound()).and_then(|it| it.cpus.get(&rank));
        Ok(RankLaunch { job, rank, environment, cpus })
    }

    /// Records a rank that has just started. Its CPUs are read now: all of the host's plugins have bound
    /// it, and its own threads have not yet changed their binding.
    pub fn rank_forked(&mut self, server: Option<&Server>, proc: Proc, pid: i32) -> Result<()> {
        let Some(job) = self.jobs.get_mut(&proc.job) else { return Ok(()) };
        job.pids.insert(proc.rank, pid);
        job.observed.extend(cpus_of(pid).map(|cpus| (proc.rank, cpus)));
        if let Some(server) = server.filter(|_| job.is_registered) {
            server.rank_forked(proc, pid).context("it gets no PMIX_PROC_PID")?;
        }
        if self.has_lifelines {
            job.lifelines.extend(
                Lifeline::of(pid).context("cannot have it killed when its launcher exits")?,
            );
        }
        Ok(())
    }

    /// Gives a [`Lifeline`] to each rank that is running, and to each that starts later.
    pub fn attach_lifelines(&mut self) -> Result<()> {
        self.has_lifelines = true;
        for job in self.jobs.values_mut() {
            for (_, &pid) in job.pids.iter().filter(|&(&rank, _)| !job.exited.contains(rank)) {
                job.lifelines.extend(Lifeline::of(pid).context("ranks may outlive their host")?);
            }
        }
        Ok(())
    }

    pub fn rank_exited(&mut self, proc: Proc) {
        self.jobs.get_mut(&proc.job).into_iter().for_each(|job| job.exited.insert(proc.rank));
        self.cores.iter_mut().for_each(|cores| cores.rank_exited(proc));
    }

    pub fn complete(&self, spawn: &mut Spawn) -> Result<()> {
        let parent =
            self.spec(spawn.parent.job).zip(self.cores.as_ref()).context("its job has ended");
        let completed = parent.and_then(|(parent, cores)| spawned::complete(spawn, parent, cores));
        completed.with_context(|| format!("cannot start what rank {} spawned", spawn.parent.rank))
    }

    /// Forgets a job and removes its directories. If a rank's own children keep us from removing something,
    /// the host removes it.
    pub fn remove(&mut self, server: &mut Server, name: Namespace) -> Result<()> {
        self.cores.iter_mut().for_each(|cores| cores.remove_job(name));
        let Some(job) = self.jobs.remove(&name).map(|job| job.spec) else { return Ok(()) };
        let removed = server.remove_job(&job.map);
        [&job.tmpdir, &job.shm_dir].iter().for_each(|dir| _ = fs::remove_dir_all(dir));
        removed
    }
}

//! Stands in for Flux: starts the jobs that are spawned, and tells of jobs' ends.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::*;

pub struct Running {
    pub map: Arc<JobMap>,
    spawner: Option<Address>,
    watchers: BTreeSet<Address>,
    released: IdSet,
}

impl Running {
    pub fn new(map: Arc<JobMap>, spawner: Option<Address>) -> Self {
        Self { map, spawner, watchers: BTreeSet::new(), released: IdSet::default() }
    }
}

impl Simulator {
    pub fn job_named(&self, name: Namespace) -> Option<Arc<JobMap>> {
        self.jobs.values().find(|job| job.map.name == name).map(|job| job.map.clone())
    }

    /// A job that a test has started stays, for the test to look at, until it is ended with this.
    pub fn end(&mut self, id: JobId, failure: Option<Failure>) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.forget(id);
        for other in self.jobs.values_mut() {
            other.watchers.retain(|watcher| watcher.job != id);
        }
        for watcher in job.watchers {
            self.within(self.max_latency, watcher, Input::JobEnded(id, failure.clone()));
        }
        if let Some(spawner) = job.spawner {
            let ended = Input::Child(job.map.name, ChildEvent::Ended(failure));
            self.after(self.max_latency, spawner, ended);
        }
    }

    pub(super) fn serve_as_host(&mut self, node: Address, effect: &Effect) {
        let child = self.jobs.get_mut(&node.job).filter(|job| job.spawner.is_some());
        match (effect, child) {
            (Effect::Submit(child), _) => self.start_child(child),
            (Effect::Sign(child, map), _) => {
                let signed = Input::Signed(child.clone(), map.clone(), Ok("signature".into()));
                self.after(Duration::ZERO, node, signed)
            }
            (Effect::AddJob(job, signature), _) => {
                assert_eq!(signature, "signature");
                for rank in job.local_ranks().iter() {
                    self.after(
                        Duration::ZERO,
                        node,
                        Input::Forked(job.map.proc(rank), pid_of(job.map.proc(rank))),
                    );
                }
                self.after(Duration::ZERO, node, Input::Launched(job.map.name))
            }
            (Effect::Cancel(name) | Effect::Withdraw(name), _) => {
                if let Some(child) = self.job_named(*name) {
                    self.end(child.id, Failure::of_status(1));
                }
            }
            (Effect::Fail(failure), Some(_)) => self.end(node.job, Some(failure.clone())),
            (Effect::Release, Some(child)) => {
                child.released.insert(node.node);
                if child.released == child.map.nodes {
                    self.end(node.job, None);
                }
            }
            (Effect::Watch(id), _) => match self.jobs.get_mut(id) {
                Some(job) => _ = job.watchers.insert(node),
                None => self.within(self.max_latency, node, Input::JobEnded(*id, None)),
            },
            (Effect::ListJobs, _) => {
                let started = self.jobs.values().filter(|job| job.spawner.is_none());
                let others = started.map(|job| job.map.leader()).filter(|&leader| leader != node);
                self.within(self.max_latency, node, Input::JobsListed(Ok(others.collect())));
            }
            _ => {}
        }
    }

    /// On the node that spawns it.
    fn start_child(&mut self, Child { origin, apps }: &Child) {
        self.last_child += 1;
        let size = apps.iter().map(|app| app.ranks.len()).sum();
        let map = job(self.last_child, IdSet::one(origin.spawner.node), size);
        self.start_nodes(JobMap { name: origin.name, ..map }, Some(origin.clone()));
        self.within(
            self.max_latency,
            origin.spawner,
            Input::Child(origin.name, ChildEvent::Placed),
        );
    }
}

/// A pretend process id, from which tests can tell the rank.
pub fn pid_of(proc: Proc) -> i32 {
    1_000_000 * (i32::from(proc.job.index) + 1) + proc.rank as i32
}

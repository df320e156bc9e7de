//! Stands in for Flux: starts the jobs that are spawned, and tells of jobs' ends.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use flux_pmix::job::spawn::Origin;
use flux_pmix::job::{Address, Failure, IdSet, JobId, JobMap, Namespace};
use flux_pmix::protocol::{ChildEvent, Effect, Input};

use super::{Simulator, job};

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
            (Effect::Spawn(origin, _), _) => self.start_child(origin),
            (Effect::Submit(job), _) => self.start_child(&job.origin),
            (Effect::StartInside(job), _) => {
                self.after(Duration::ZERO, node, Input::Of(job.map.name, Box::new(Input::Launched)))
            }
            (Effect::Cancel(name) | Effect::Withdraw(name), _) => {
                if let Some(child) = self.job_named(*name) {
                    self.end(child.id, Failure::of_status(1));
                }
            }
            (Effect::Fail { status, note }, Some(_)) => {
                self.end(node.job, Some(Failure { status: *status, note: note.clone() }))
            }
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
                self.within(self.max_latency, node, Input::JobsListed(others.collect()));
            }
            _ => {}
        }
    }

    /// On the node that spawns it.
    fn start_child(&mut self, origin: &Origin) {
        self.last_child += 1;
        let map = job(self.last_child, IdSet::one(origin.spawner.node), origin.size());
        let child = self.start_nodes(JobMap { name: origin.name, ..map }, Some(origin.spawner));
        self.within(self.max_latency, origin.spawner, Input::Child(child.name, ChildEvent::Placed));
        self.within(self.max_latency, child.leader(), Input::Launched);
    }
}

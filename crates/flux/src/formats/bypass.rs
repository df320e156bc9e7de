//! Jobs that start at once on cores of their own choice, through Flux's jobtap plugin `alloc-bypass`.
//!
//! The scheduler knows nothing of them. So the resource set (R) of each has just the cores that its
//! ranks take, and the next launch finds the busy cores by reading the R of all running jobs.

use anyhow::Result;
use flux_pmix_core::job::JobId;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::resource_set::{CoreSets, core_sets};
use super::service::running_jobs_request;
use crate::api::broker::{ANY_BROKER, Broker, Future};

/// The name of the `NodeLock` that keeps two launches from choosing the same cores. A launch holds it
/// from reading which cores are busy until its own job is listed.
pub fn lock_name(broker: Broker) -> String {
    broker.attribute(c"local-uri").unwrap_or_default()
}

/// The cores that mpiexec and the jobs that descend from it may use without asking the scheduler.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ownership {
    pub cores: CoreSets,
    /// The job that mpiexec is a task of. `cores` are that job's, so it does not count as keeping them busy.
    pub enclosing_job: Option<JobId>,
}

/// Finds the cores that running jobs take. mpiexec can block for each answer, but a shell must not. So the
/// caller waits for each future of [`Self::next_awaited`] in its own way, and gives it to [`Self::read`].
pub struct BusyCoreSearch {
    broker: Broker,
    enclosing_job: Option<JobId>,
    /// First the listing of the jobs, and then a lookup of each one's R.
    awaited: Vec<Future>,
    has_listing: bool,
    pub busy: CoreSets,
}

impl BusyCoreSearch {
    pub fn start(broker: Broker, ownership: &Ownership) -> Result<Self> {
        let awaited = vec![broker.call("job-list.list", ANY_BROKER, &running_jobs_request(&[]))?];
        let (enclosing_job, busy) = (ownership.enclosing_job, CoreSets::new());
        Ok(Self { broker, enclosing_job, awaited, has_listing: false, busy })
    }

    /// `None` when the search is over.
    pub fn next_awaited(&mut self) -> Option<Future> {
        self.awaited.pop()
    }

    pub fn read(&mut self, answer: &Future) -> Result<()> {
        if std::mem::replace(&mut self.has_listing, true) {
            // A job may have ended since it was listed.
            self.busy.extend(core_sets(&answer.get().unwrap_or_default()["R"])?);
            return Ok(());
        }
        let listing = answer.get()?;
        let ids =
            listing["jobs"].as_array().into_iter().flatten().filter_map(|job| job["id"].as_u64());
        for id in ids.filter(|&id| Some(id) != self.enclosing_job) {
            let request = json!({ "id": id, "attrs": ["R"] });
            self.awaited.push(self.broker.call("job-manager.getattr", ANY_BROKER, &request)?);
        }
        Ok(())
    }
}

/// For `job-list.list-id`, which answers once the job is listed as having run.
pub fn listed_request(job: JobId) -> Value {
    const STATE_RUN: u32 = 16;
    json!({ "id": job, "attrs": [], "state": STATE_RUN })
}

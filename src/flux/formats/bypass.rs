//! Jobs that start at once on cores of their own choice, through Flux's jobtap plugin `alloc-bypass`.
//!
//! The scheduler knows nothing of them. So each has just the cores that its ranks take in its R, and
//! the next one reads the R of all jobs that run.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::resource_set::CoreSets;
use crate::flux::api::Broker;
use crate::model::JobId;

/// Held from reading which cores are busy until the job that takes others is listed.
pub fn lock_name(broker: Broker) -> String {
    broker.attribute(c"local-uri").unwrap_or_default()
}

/// What mpiexec and the jobs that descend from it may use without asking.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ownership {
    pub cores: CoreSets,
    /// The plain job that mpiexec runs in. Those are its cores, so it does not keep them busy.
    pub enclosing_job: Option<JobId>,
}

impl Ownership {
    /// For each job of a `job-list.list` that may use our cores, a `job-manager.getattr` for its R.
    pub fn lookups(&self, listing: &Value) -> Vec<Value> {
        let ids =
            listing["jobs"].as_array().into_iter().flatten().filter_map(|job| job["id"].as_u64());
        ids.filter(|&id| Some(id) != self.enclosing_job)
            .map(|id| json!({ "id": id, "attrs": ["R"] }))
            .collect()
    }
}

/// For `job-list.list-id`, which answers once the job is listed as having run.
pub fn listed_request(job: JobId) -> Value {
    const STATE_RUN: u32 = 16;
    json!({ "id": job, "attrs": [], "state": STATE_RUN })
}

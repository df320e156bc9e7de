//! The methods that we add to the shell's Flux service, by which shells reach each other.

use std::ffi::CStr;

use flux_pmix_core::job::JobId;
use nix::unistd::getuid;
use serde_json::{Value, json};

use crate::api::broker::job_name;

/// Takes the protocol's messages.
pub const MESSAGE: &CStr = c"pmix";

/// Answers with the version of our wire format, which shows that the shell may serve PMIx.
pub const PING: &CStr = c"pmix-ping";

/// Takes what other shells cannot write to the job's output themselves.
pub const OUTPUT: &CStr = c"pmix-output";

/// Tells a spawned Flux job whether it may start, or has meanwhile been placed inside its parent.
pub const CLAIM: &CStr = c"pmix-claim";

/// Takes a user's command. Flux admits only the job's owner and the instance's.
pub const COMMAND: &CStr = c"pmix-command";

/// Answers at once, which shows that the shell takes commands, even if its job gets no PMIx.
pub const COMMAND_PING: &CStr = c"pmix-command-ping";

/// The topic of a method of the shells of a user's job.
pub fn topic_of(user: u32, job: JobId, method: &CStr) -> String {
    format!("{user}-shell-{}.{}", job_name(job), method.to_string_lossy())
}

/// The same for one of this user's jobs.
pub fn topic(job: JobId, method: &CStr) -> String {
    topic_of(getuid().as_raw(), job, method)
}

/// For `job-list.list`: some attributes of each of this user's running jobs.
pub fn running_jobs_request(attributes: &[&str]) -> Value {
    let constraint = json!({ "and": [{ "userid": [getuid().as_raw()] }, { "states": ["run"] }] });
    json!({ "max_entries": 0, "attrs": attributes, "constraint": constraint })
}

//! The methods that we add to the shell's Flux service, by which shells reach each other.

use std::ffi::CStr;

use nix::unistd::getuid;

use super::api::broker::job_name;
use crate::job::JobId;

/// Takes the protocol's messages.
pub const MESSAGE: &CStr = c"pmix";

/// Answers with our wire format, which shows that the plugin is running.
pub const PING: &CStr = c"pmix-ping";

/// Takes what other shells cannot write to the job's output themselves.
pub const OUTPUT: &CStr = c"pmix-output";

/// Tells a spawned Flux job whether it may start, or has meanwhile been placed inside its parent.
pub const CLAIM: &CStr = c"pmix-claim";

/// Takes a user's command. Flux admits only the job's owner and the instance's.
pub const COMMAND: &CStr = c"pmix-command";

/// Tells a shell that a broker above its own has lost its parent.
pub const CUT_OFF: &CStr = c"pmix-cut-off";

/// A method of the shells of one of this user's jobs.
pub fn topic(job: JobId, method: &CStr) -> String {
    format!("{}-shell-{}.{}", getuid(), job_name(job), method.to_string_lossy())
}

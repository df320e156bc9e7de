//! What the entries of a job's eventlogs (RFC 21) say of its output and its end.

use flux_pmix_core::job::{Ending, Failure};
use serde_json::Value;

/// The names of a job's eventlogs.
pub const MAIN: &str = "eventlog";
pub const EXEC: &str = "guest.exec.eventlog";
pub const OUTPUT: &str = "guest.output";

/// [`OUTPUT`] is sure to exist only from this entry of [`EXEC`] on. A shell that fails earlier may still
/// leave output, which can be read once [`EXEC`] has ended.
pub fn is_shell_init(event: &Value) -> bool {
    event["name"] == "shell.init"
}

pub fn fatal_exception(event: &Value) -> Option<Failure> {
    let context = &event["context"];
    if event["name"] != "exception" || context["severity"] != 0 {
        return None;
    }
    let note =
        context["note"].as_str().filter(|note| !note.is_empty()).or(context["type"].as_str());
    let status = status(&context["wait_status"]).unwrap_or(1).max(1);
    Some(Failure { status, note: note.unwrap_or_default().to_owned() })
}

fn status(wait_status: &Value) -> Option<u8> {
    Some(Ending::from_wait_status(wait_status.as_i64()? as i32).status())
}

/// The failure that an entry of a job's eventlog tells of, if any.
pub fn failure(event: &Value) -> Option<Failure> {
    if event["name"] == "finish" {
        Failure::of_status(status(&event["context"]["status"])?)
    } else {
        fatal_exception(event)
    }
}

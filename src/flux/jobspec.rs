//! The jobspec (RFC 25) of a spawned job, which takes after its parent's.

use std::ffi::CStr;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::job::Job;
use crate::job::spawn::Origin;
use crate::launch::environment;

/// The shell option through which a spawned job learns its [`Origin`].
pub const ORIGIN: &CStr = c"pmix-origin";

/// What is about the parent's own resources, files or place in the queue.
const OWN_ATTRIBUTES: [&str; 7] =
    ["alloc-bypass", "constraints", "dependencies", "files", "job", "R", "begin-time"];
const OWN_OPTIONS: [&str; 9] = [
    "batch",
    "coprocess",
    "input",
    "output",
    "per-resource",
    "pty",
    "stage-in",
    "stop-tasks-in-exec",
    "taskmap",
];

fn without(object: &Value, keys: &[&str]) -> Value {
    let entries =
        object.as_object().into_iter().flatten().filter(|(key, _)| !keys.contains(&key.as_str()));
    entries.map(|(key, value)| (key.clone(), value.clone())).collect::<Map<_, _>>().into()
}

/// `info` is what the parent's shell says of its job.
pub fn for_child(info: &Value, parent: &Job, origin: &Origin, hosts: &[String]) -> Result<Value> {
    let app = origin.apps.first().context("there is no program to start")?;
    let inherited = &info["jobspec"]["attributes"]["system"];
    let mut options = without(&inherited["shell"]["options"], &OWN_OPTIONS);
    options[ORIGIN.to_str()?] = json!(origin);
    // As under mpirun. Nobody would ever close the input that Flux gives by default.
    options["input"] = json!({ "stdin": { "type": "file", "path": "/dev/null" } });
    let mut variables = parent.variables.clone();
    variables.retain(|name, value| !environment::is_per_job(parent, name, value));

    let mut system = without(inherited, &OWN_ATTRIBUTES);
    system["shell"] = json!({ "options": options });
    system["environment"] = json!(variables);
    system["cwd"] = json!(app.cwd);
    system["duration"] = json!(time_left(info));
    if !hosts.is_empty() {
        system["constraints"] = on_hosts(parent, hosts);
    }
    let core = json!({ "type": "core", "count": 1 });
    Ok(json!({
        "version": 1,
        "resources": [{ "type": "slot", "count": origin.size(), "label": "task", "with": [core] }],
        "tasks": [{ "command": app.argv, "slot": "task", "count": { "per_slot": 1 } }],
        "attributes": { "system": system },
    }))
}

/// Seconds until the parent's time limit, or 0 for none.
fn time_left(info: &Value) -> f64 {
    let limited = info["jobspec"]["attributes"]["system"]["duration"]
        .as_f64()
        .is_some_and(|limit| limit > 0.0);
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let expiration =
        info["R"]["execution"]["expiration"].as_f64().filter(|&time| limited && time > 0.0);
    expiration.map_or(0.0, |expiration| (expiration - now).max(1.0))
}

/// An RFC 31 constraint. The parent's nodes may bear names that Flux does not know.
fn on_hosts(parent: &Job, hosts: &[String]) -> Value {
    let terms = hosts.iter().map(|host| {
        let node = parent.map.node_named(|known| known == host);
        match node.and_then(|node| parent.map.broker_of(node)) {
            Some(broker) => json!({ "ranks": [broker.0.to_string()] }),
            None => json!({ "hostlist": [host] }),
        }
    });
    json!({ "or": terms.collect::<Vec<_>>() })
}

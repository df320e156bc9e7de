//! The jobspec (RFC 25) of a spawned job, which takes after its parent's.

use std::ffi::CStr;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::job::Job;
use crate::job::spawn::SeparateJob;
use crate::launch::environment;
use crate::launch::placement::Program;
use crate::launch::plan::{self, Plan};
use crate::launch::resource_request::{Pool, ResourceRequest, per_slot};
use crate::launch::resource_set::{CoreCounts, core_counts};

/// The shell option through which a spawned job learns its `Origin`.
pub const ORIGIN: &CStr = c"pmix-origin";

/// What is about the parent's own resources, files or place in the queue.
const OWN_ATTRIBUTES: [&str; 6] =
    ["alloc-bypass", "dependencies", "files", "job", "R", "begin-time"];
const OWN_OPTIONS: [&str; 10] = [
    "batch",
    "coprocess",
    "input",
    "output",
    "per-resource",
    "pty",
    "signal",
    "stage-in",
    "stop-tasks-in-exec",
    "taskmap",
];

/// All of a child's jobspec that does not depend on the state of the instance.
pub struct Draft {
    job: SeparateJob,
    system: Value,
    held: CoreCounts,
    gpus_per_rank: u32,
    /// The parent's nodes may bear names that Flux does not know.
    aliases: Vec<(u32, String)>,
}

fn without(object: &Value, keys: &[&str]) -> Value {
    let entries =
        object.as_object().into_iter().flatten().filter(|(key, _)| !keys.contains(&key.as_str()));
    entries.map(|(key, value)| (key.clone(), value.clone())).collect::<Map<_, _>>().into()
}

impl Draft {
    /// `info` is what the parent's shell says of its job.
    pub fn new(info: &Value, parent: &Job, job: SeparateJob) -> Result<Self> {
        let app = job.origin.apps.first().context("there is no program to start")?;
        let inherited = &info["jobspec"]["attributes"]["system"];
        let mut options = without(&inherited["shell"]["options"], &OWN_OPTIONS);
        let mut held =
            Option::<Plan>::deserialize(&options[plan::OPTION.to_str()?])?.unwrap_or_default().held;
        held.extend(core_counts(&info["R"])?);
        options[plan::OPTION.to_str()?] =
            json!(Plan { mappings: job.mappings.clone(), held: held.clone(), ..Plan::default() });
        options[ORIGIN.to_str()?] = json!(job.origin);
        if options["pmix"].get("hold").is_some() {
            options["pmix"] = without(&options["pmix"], &["hold"]);
        }
        // As under mpirun. Nobody would ever close the input that Flux gives by default.
        options["input"] = json!({ "stdin": { "type": "file", "path": "/dev/null" } });
        // The most that Flux allows. The output only passes through, to wherever the parent's goes.
        options["output"] = json!({ "limit": "1G" });
        // A map is about the parent's own cores or GPUs.
        let is_bound = job.mappings.iter().any(|mapping| mapping.bind_to.is_some());
        for (name, is_replaced) in [("cpu-affinity", is_bound), ("gpu-affinity", false)] {
            if options[name].as_str().is_some_and(|policy| policy.contains("map:") || is_replaced) {
                options = without(&options, &[name]);
            }
        }
        let mut variables = parent.variables.clone();
        variables.retain(|name, value| !environment::is_per_job(parent, name, value));

        let mut system = without(inherited, &OWN_ATTRIBUTES);
        system["shell"] = json!({ "options": options });
        system["environment"] = json!(variables);
        system["cwd"] = json!(app.cwd);
        system["duration"] = json!(expiration(info).map_or(0.0, |time| (time - now()).max(1.0)));
        let mut aliases = Vec::new();
        if job
            .mappings
            .iter()
            .any(|mapping| !(mapping.hosts.is_empty() && mapping.added_hosts.is_empty()))
        {
            // Hosts that are named go before the parent's `--requires`.
            system = without(&system, &["constraints"]);
            aliases = parent.map.nodes.iter().zip(parent.map.hosts.iter().cloned()).collect();
        }
        Ok(Self { job, system, held, gpus_per_rank: per_slot(&info["jobspec"], "gpu"), aliases })
    }

    /// `status` is the answer to `resource.sched-status`. It fails if the child could never run.
    pub fn finish(self, status: &Value) -> Result<Value> {
        let SeparateJob { origin, mappings, .. } = &self.job;
        let mut pool = Pool::new(status, |nodes| {
            nodes.subtract(&self.held);
            nodes.restrict(&self.system["constraints"])
        })?;
        self.aliases.iter().for_each(|(broker, name)| pool.alias(*broker, name));
        let programs = origin.apps.iter().zip(mappings);
        let programs: Vec<_> = programs
            .map(|(app, mapping)| Program { ranks: Some(app.ranks.len()), mapping })
            .collect();
        let placement = pool.place(&programs)?;
        let cores = mappings.first().map_or(1, |mapping| mapping.cores_per_rank());
        let is_plain = mappings
            .iter()
            .all(|mapping| mapping.is_indifferent() && mapping.cores_per_rank() == cores);
        let request = if is_plain && !placement.oversubscribed {
            ResourceRequest::anywhere(origin.size(), cores, self.gpus_per_rank)
        } else {
            pool.request(&programs, &placement, self.gpus_per_rank)
        };
        Ok(request.into_jobspec(origin.apps.first().map_or(&[], |app| &app.argv), self.system))
    }
}

pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// When the job's time is up, unless it has no limit of its own.
pub fn expiration(info: &Value) -> Option<f64> {
    let limit = info["jobspec"]["attributes"]["system"]["duration"].as_f64()?;
    info["R"]["execution"]["expiration"].as_f64().filter(|&time| limit > 0.0 && time > 0.0)
}

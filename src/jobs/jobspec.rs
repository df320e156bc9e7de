//! The jobspec (RFC 25) of a spawned job, which is derived from its parent's.

use anyhow::{Context, Result};
use flux_pmix_core::job::{Child, JobId, JobSpec};
use flux_pmix_core::machine::union;
use flux_pmix_core::notation::IdSet;
use flux_pmix_core::placement::Program;
use flux_pmix_flux::formats::bypass::Ownership;
use flux_pmix_flux::formats::forwarding::Forwarding;
use flux_pmix_flux::formats::plan::{self, Plan};
use flux_pmix_flux::formats::resource_request::{Pool, PoolNode, ResourceRequest, per_slot};
use flux_pmix_flux::formats::resource_set::{CoreSets, core_sets, expiration, now};
use flux_pmix_server::rank::environment;
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The attributes and shell options that a child does not inherit, as they are about the parent's own
/// resources, files or place in the queue.
const OWN_ATTRIBUTES: [&str; 7] =
    ["alloc-bypass", "batch", "dependencies", "files", "job", "R", "begin-time"];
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

/// What a site or `flux update` sets after a job has been signed. Only these are taken from the broker's
/// copy of the parent's jobspec: we sign the child's, and other attributes can name a program to run.
const SITE_ATTRIBUTES: [&str; 5] = ["bank", "constraints", "duration", "project", "queue"];

const NOT_BESIDE_PARENT: &str = "Flux gives a job the same number of cores on every node, so this one must do without its parent's";

/// All of a child's jobspec that does not depend on the state of the instance.
pub struct Draft {
    child: Child,
    system: Value,
    held: CoreSets,
    /// For a child that bypasses the scheduler, as its parent has.
    pub ownership: Option<Ownership>,
    expiration: f64,
    gpus_per_rank: u32,
    /// The parent's nodes may bear names that Flux does not know.
    aliases: Vec<(u32, String)>,
}

fn without(object: &Value, keys: &[&str]) -> Value {
    let entries =
        object.as_object().into_iter().flatten().filter(|(key, _)| !keys.contains(&key.as_str()));
    entries.map(|(key, value)| (key.clone(), value.clone())).collect::<Map<_, _>>().into()
}

/// The `attributes.system` of the jobspec that the shell has verified, with what the site has set since.
fn inherited_attributes(signed: &Value, current: &Value) -> Value {
    let mut system = without(&signed["attributes"]["system"], &OWN_ATTRIBUTES);
    for name in SITE_ATTRIBUTES {
        if let Some(value) = current["attributes"]["system"].get(name) {
            system[name] = value.clone();
        }
    }
    system
}

impl Draft {
    /// `info` is what the parent's shell says of its job, and `current` is from [`lookup_request`].
    pub fn new(info: &Value, current: &Value, parent: &JobSpec, mut child: Child) -> Result<Self> {
        if parent.rules.children_oversubscribe {
            child.apps.iter_mut().for_each(|app| _ = app.mapping.oversubscribe.get_or_insert(true));
        }
        let app = child.apps.first().context("there is no program to start")?;
        let options = &info["jobspec"]["attributes"]["system"]["shell"]["options"];
        let (mut options, plan_key) = (without(options, &OWN_OPTIONS), plan::OPTION.to_str()?);
        let Plan { mut held, forwarding, umask, ownership, .. } =
            Option::<Plan>::deserialize(&options[plan_key])?.unwrap_or_default();
        held.extend(core_sets(&info["R"])?);
        options[plan_key] = json!(Plan {
            apps: child.apps.clone(),
            rules: parent.rules.for_child(),
            origin: Some(child.origin.clone()),
            held: held.clone(),
            forwarding: forwarding.map(|forwarding| Forwarding { stdin: None, ..forwarding }),
            umask,
            ownership: ownership.clone(),
            ..Plan::default()
        });
        if options["pmix"].get("hold").is_some() {
            options["pmix"] = without(&options["pmix"], &["hold"]);
        }
        // A child has no input, as under mpirun. Nobody would ever close the input that Flux gives by
        // default.
        options["input"] = json!({ "stdin": { "type": "file", "path": "/dev/null" } });
        // With the default timeout, Flux would keep the child's shell for half a second, to commit
        // the end of that input.
        options["input"]["batch-timeout"] = json!(0.001);
        // The most that Flux allows. The output only passes through, to wherever the parent's goes.
        options["output"] = json!({ "limit": "1G" });
        // A `map:` policy names the parent's own cores or GPUs, so the child does not inherit it.
        let is_bound = child.apps.iter().any(|app| app.mapping.bind_to.is_some());
        for (name, is_replaced) in [("cpu-affinity", is_bound), ("gpu-affinity", false)] {
            if options[name].as_str().is_some_and(|policy| policy.contains("map:") || is_replaced) {
                options = without(&options, &[name]);
            }
        }
        let mut variables = parent.variables.clone();
        variables.retain(|name, value| !environment::is_per_job(parent, name, value));

        let mut system = inherited_attributes(&info["jobspec"], &current["jobspec"]);
        system["shell"] = json!({ "options": options });
        system["environment"] = json!(variables);
        system["cwd"] = json!(app.cwd);
        // A job without a limit of its own expires with its instance, and so will the child.
        let is_limited = system["duration"].as_f64().is_some_and(|duration| duration > 0.0);
        let left = expiration(info).filter(|_| is_limited).map(|time| (time - now()).max(1.0));
        system["duration"] = json!(left.unwrap_or(0.0));
        let mut aliases = Vec::new();
        if child.apps.iter().any(|app| app.mapping.names_hosts()) {
            // Hosts that the spawn names take precedence over the parent's `--requires`.
            system = without(&system, &["constraints"]);
            aliases = parent.map.nodes.iter().zip(parent.map.hosts.iter().cloned()).collect();
        }
        let (gpus_per_rank, expiration) =
            (per_slot(&info["jobspec"], "gpu"), expiration(info).unwrap_or(0.0));
        Ok(Self { child, system, held, ownership, expiration, gpus_per_rank, aliases })
    }

    pub fn has_time_limit(&self) -> bool {
        self.system["duration"] != 0.0
    }

    /// Completes the jobspec, or fails if the child could never run. `status` is the answer to
    /// `resource.sched-status`, and `busy` has the cores of the jobs that the scheduler does not know.
    pub fn finish(self, status: &Value, busy: &CoreSets) -> Result<Value> {
        let apps = &self.child.apps;
        let mut pool = Pool::new(status, |nodes| {
            nodes.subtract(&self.held);
            match &self.ownership {
                Some(ownership) => nodes.keep(&ownership.cores),
                None => nodes.restrict(&self.system["constraints"])?,
            }
            Ok(())
        })?;
        if self.ownership.is_none() {
            pool.mark_busy(&core_sets(&status["allocated"])?);
        }
        pool.mark_busy(busy);
        self.aliases.iter().for_each(|(broker, name)| pool.alias(*broker, name));
        let programs: Vec<Program> = apps.iter().map(Program::from).collect();
        let mut placement = pool.place(&programs)?;
        let cores = apps.first().map_or(1, |app| app.mapping.cpus_per_rank());
        let is_plain = apps
            .iter()
            .all(|app| app.mapping.is_indifferent() && app.mapping.cpus_per_rank() == cores);
        let request = if self.ownership.is_some() {
            let taken = placement.nodes.iter().map(|node| {
                let node_of_pool = &pool.nodes[node.place];
                // An oversubscribed child may get a node whose cores its ancestors all hold.
                Some(node_of_pool.first_cores(node.cpus))
                    .filter(|cores| !cores.is_empty())
                    .unwrap_or_else(|| self.held_on(node_of_pool.broker))
            });
            pool.claim(&placement, taken.collect(), cores, self.expiration)
        } else if is_plain && !placement.oversubscribed {
            ResourceRequest::anywhere(placement.layout.size(), cores, self.gpus_per_rank)
        } else {
            // A node on which an ancestor holds cores would never come free as a whole.
            let is_held = |node: &PoolNode| !self.held_on(node.broker).is_empty();
            if pool.needs_whole_nodes(&placement)
                && placement.nodes.iter().any(|node| is_held(&pool.nodes[node.place]))
            {
                pool.nodes.retain(|node| !is_held(node));
                placement = pool.place(&programs).context(NOT_BESIDE_PARENT)?;
            }
            pool.request(&programs, &placement, self.gpus_per_rank)
        };
        Ok(request.into_jobspec(apps.first().map_or(&[], |app| &app.argv), self.system))
    }

    fn held_on(&self, broker: u32) -> IdSet {
        union(
            self.held
                .iter()
                .filter(|(brokers, _)| brokers.contains(broker))
                .map(|(_, cores)| cores),
        )
    }
}

/// The `job-info.lookup` request for a job's current jobspec. A shell has the jobspec as it was
/// submitted. The current one also has the site's default duration and queue, the queue's
/// constraints, and what `flux update` has changed.
pub fn lookup_request(job: JobId) -> Value {
    const DECODED_AND_CURRENT: u32 = 1 | 2;
    json!({ "id": job, "keys": ["jobspec"], "flags": DECODED_AND_CURRENT })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broker_adds_only_the_attributes_of_a_site_to_what_a_child_inherits() {
        let jobspec = |system| json!({ "attributes": { "system": system } });
        let signed = jobspec(json!({ "duration": 0, "own": 1, "batch": { "script": "mine" } }));
        let forged =
            json!({ "duration": 60, "queue": "q", "own": 2, "batch": { "script": "theirs" } });
        let expected = json!({ "duration": 60, "queue": "q", "own": 1 });
        assert_eq!(inherited_attributes(&signed, &jobspec(forged)), expected);
    }
}

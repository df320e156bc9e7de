//! What to ask of Flux's scheduler so that ranks end up where their mappings want them.

use anyhow::Result;
use serde_json::{Value, json};

use super::resource_set::{ResourceSet, core_counts};
use crate::model::{IdSet, hostlist};
use crate::placement::{self, Candidate, Placement, Program};

/// The nodes that a job could get.
pub struct Pool {
    pub brokers: Vec<u32>,
    /// With all the cores that could come free, and with those that are free now.
    pub eventually: Vec<Candidate>,
    pub now: Vec<Candidate>,
}

/// The parts of a jobspec (RFC 25) that say where its tasks run.
pub struct ResourceRequest {
    pub resources: Value,
    pub task_count: Value,
    /// The only brokers that will do, if hosts were named.
    pub brokers: Option<IdSet>,
    /// The shell option `taskmap`.
    pub taskmap: Option<Value>,
}

impl Pool {
    /// `status` is the answer to `resource.sched-status`. `narrow` takes out what is not to be had.
    pub fn new(
        status: &Value,
        narrow: impl FnOnce(&mut ResourceSet) -> Result<()>,
    ) -> Result<Self> {
        let (mut reachable, mut free) =
            (ResourceSet::read(&status["all"])?, ResourceSet::read(&status["all"])?);
        let down = core_counts(&status["down"])?;
        reachable
            .nodes
            .retain(|&broker, _| !down.iter().any(|(brokers, _)| brokers.contains(broker)));
        narrow(&mut reachable)?;
        free.subtract(&core_counts(&status["allocated"])?);
        let mut pool = Self { brokers: Vec::new(), eventually: Vec::new(), now: Vec::new() };
        for (broker, (host, cores)) in reachable.nodes {
            let free_now = free.nodes.get(&broker).map_or(0, |&(_, free)| free.min(cores));
            pool.brokers.push(broker);
            pool.now.push(Candidate { names: vec![host.clone()], free_cores: free_now });
            pool.eventually.push(Candidate { names: vec![host], free_cores: cores });
        }
        Ok(pool)
    }

    pub fn host_list(&self) -> String {
        hostlist::compress(
            self.eventually.iter().filter_map(|node| Some(node.names.first()?.as_str())),
        )
    }

    /// Gives a node one more name.
    pub fn alias(&mut self, broker: u32, name: &str) {
        if let Ok(place) = self.brokers.binary_search(&broker) {
            self.eventually[place].names.push(name.to_owned());
            self.now[place].names.push(name.to_owned());
        }
    }

    /// On free cores, unless that would change the job's size or have it share cores needlessly.
    pub fn place(&self, programs: &[Program]) -> Result<Placement> {
        let eventually = placement::place(programs, &self.eventually, 0)?;
        let is_as_good = |now: &Placement| {
            !now.oversubscribed && now.ranks_of_programs == eventually.ranks_of_programs
        };
        Ok(placement::place(programs, &self.now, 0).ok().filter(is_as_good).unwrap_or(eventually))
    }

    /// Flux gives all of a job's nodes alike, so each is asked for as much as the fullest needs.
    pub fn request(
        &self,
        programs: &[Program],
        placement: &Placement,
        gpus_per_rank: u32,
    ) -> ResourceRequest {
        let Placement { nodes, layout, .. } = placement;
        let capacity = |place: usize| self.eventually[place].free_cores;
        let most_cores =
            nodes.iter().map(|&(place, cores)| cores.min(capacity(place))).max().unwrap_or(1);
        let smallest = nodes.iter().map(|&(place, _)| capacity(place)).min().unwrap_or(1);
        let most_ranks = (0..nodes.len() as u32).map(|node| layout.ranks_on(node).len()).max();
        let slot =
            slots(1, most_cores.min(smallest).max(1), gpus_per_rank * most_ranks.unwrap_or(1));
        let mut node = json!({ "type": "node", "count": nodes.len(), "with": [slot] });
        // Nodes of different sizes can all be filled only as whole nodes.
        if most_cores > smallest {
            node["exclusive"] = true.into();
        }
        let is_pinned =
            programs.iter().any(|program| program.mapping.names_hosts()) || most_cores > smallest;
        ResourceRequest {
            resources: json!([node]),
            task_count: json!({ "total": layout.size() }),
            brokers: is_pinned
                .then(|| nodes.iter().map(|&(place, _)| self.brokers[place]).collect()),
            taskmap: Some(json!({ "scheme": "manual", "value": json!(layout).to_string() })),
        }
    }
}

impl ResourceRequest {
    /// Leaves it to the scheduler where the ranks go.
    pub fn anywhere(ranks: u32, cores_per_rank: u32, gpus_per_rank: u32) -> Self {
        let resources = json!([slots(ranks, cores_per_rank, gpus_per_rank)]);
        Self { resources, task_count: json!({ "per_slot": 1 }), brokers: None, taskmap: None }
    }

    /// `system` holds the job's other attributes.
    pub fn into_jobspec(self, command: &[String], mut system: Value) -> Value {
        if let Some(brokers) = self.brokers {
            system["constraints"] = json!({ "ranks": [brokers.to_string()] });
        }
        if let Some(taskmap) = self.taskmap {
            system["shell"]["options"]["taskmap"] = taskmap;
        }
        json!({
            "version": 1,
            "resources": self.resources,
            "tasks": [{ "command": command, "slot": "task", "count": self.task_count }],
            "attributes": { "system": system },
        })
    }
}

fn slots(count: u32, cores: u32, gpus: u32) -> Value {
    let parts = [("core", cores), ("gpu", gpus)].into_iter().filter(|&(_, count)| count > 0);
    let parts: Vec<_> =
        parts.map(|(kind, count)| json!({ "type": kind, "count": count })).collect();
    json!({ "type": "slot", "count": count, "label": "task", "with": parts })
}

/// How many of a kind of resource, `core` or `gpu`, a jobspec asks for in each slot.
pub fn per_slot(jobspec: &Value, kind: &str) -> u32 {
    let mut level = &jobspec["resources"];
    while let Some(parts) = level.as_array() {
        if let Some(part) = parts.iter().find(|part| part["type"] == kind) {
            let count = &part["count"];
            return count.as_u64().or(count["min"].as_u64()).unwrap_or(1) as u32;
        }
        level = &level[0]["with"];
    }
    0
}

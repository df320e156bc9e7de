//! What to ask of Flux's scheduler so that ranks end up where their mappings want them.

use anyhow::Result;
use flux_pmix_core::notation::{IdSet, hostlist};
use flux_pmix_core::placement::{self, Candidate, Placement, Program};
use serde_json::{Value, json};

use super::resource_set::{CoreSets, NodeResources, ResourceSet, core_sets};

/// The nodes that a job could get, in the order of their brokers.
pub struct Pool {
    pub nodes: Vec<PoolNode>,
}

#[derive(Clone, Default)]
pub struct PoolNode {
    pub broker: u32,
    /// The node's resources, including cores that are busy now but could come free.
    pub resources: NodeResources,
    pub busy_cores: IdSet,
    /// Other names for the host.
    pub aliases: Vec<String>,
}

/// The parts of a jobspec (RFC 25) that say where its tasks run.
pub struct ResourceRequest {
    pub resources: Value,
    pub task_count: Value,
    /// The only brokers that will do, if hosts were named.
    pub brokers: Option<IdSet>,
    /// The shell option `taskmap`.
    pub taskmap: Option<Value>,
    /// The job's resource set (R), if it is to bypass the scheduler.
    pub chosen: Option<Value>,
}

impl PoolNode {
    pub fn names(&self) -> Vec<String> {
        [&self.resources.host].into_iter().chain(&self.aliases).cloned().collect()
    }

    pub fn free_cores(&self) -> IdSet {
        self.resources.cores.without(&self.busy_cores)
    }

    /// Up to `count` of the node's cores, the free ones first.
    pub fn first_cores(&self, count: u32) -> IdSet {
        let (free, all) = (self.free_cores(), &self.resources.cores);
        free.iter().chain(all.without(&free).iter()).take(count as usize).collect()
    }
}

impl Pool {
    /// `status` is the answer to `resource.sched-status`. `narrow` removes the nodes and cores that
    /// the job cannot have.
    pub fn new(
        status: &Value,
        narrow: impl FnOnce(&mut ResourceSet) -> Result<()>,
    ) -> Result<Self> {
        let (mut reachable, down) =
            (ResourceSet::read(&status["all"])?, core_sets(&status["down"])?);
        reachable
            .nodes
            .retain(|&broker, _| !down.iter().any(|(brokers, _)| brokers.contains(broker)));
        narrow(&mut reachable)?;
        let nodes = reachable.nodes.into_iter();
        Ok(Self {
            nodes: nodes
                .map(|(broker, resources)| PoolNode { broker, resources, ..PoolNode::default() })
                .collect(),
        })
    }

    pub fn mark_busy(&mut self, taken: &CoreSets) {
        for (brokers, cores) in taken {
            for broker in brokers.iter() {
                self.node_at(broker).into_iter().for_each(|node| node.busy_cores.insert_all(cores));
            }
        }
    }

    fn node_at(&mut self, broker: u32) -> Option<&mut PoolNode> {
        let place = self.nodes.binary_search_by_key(&broker, |node| node.broker).ok()?;
        self.nodes.get_mut(place)
    }

    pub fn host_list(&self) -> String {
        hostlist::compress(self.nodes.iter().map(|node| node.resources.host.as_str()))
    }

    /// Gives a node one more name.
    pub fn alias(&mut self, broker: u32, name: &str) {
        self.node_at(broker).into_iter().for_each(|node| node.aliases.push(name.to_owned()));
    }

    /// Places the ranks on the free cores if they fit without oversubscribing, and else on all cores.
    pub fn place(&self, programs: &[Program]) -> Result<Placement> {
        let place_on = |cores: fn(&PoolNode) -> u32| {
            let candidates =
                self.nodes.iter().map(|node| Candidate::counted(node.names(), cores(node)));
            placement::place(programs, &candidates.collect::<Vec<_>>(), 0)
        };
        let now = place_on(|node| node.free_cores().len()).ok().filter(|now| !now.oversubscribed);
        now.map_or_else(|| place_on(|node| node.resources.cores.len()), Ok)
    }

    /// For a job that bypasses the scheduler, with these `cores` on each node of its placement.
    pub fn claim(
        &self,
        placement: &Placement,
        cores: Vec<IdSet>,
        cores_per_rank: u32,
        expiration: f64,
    ) -> ResourceRequest {
        let (Placement { nodes, layout, .. }, mut chosen) = (placement, ResourceSet::default());
        let smallest = cores.iter().map(IdSet::len).min().unwrap_or(1);
        for (used, cores) in nodes.iter().zip(cores) {
            let node = &self.nodes[used.place];
            chosen.nodes.insert(node.broker, NodeResources { cores, ..node.resources.clone() });
        }
        let slot = slots(1, cores_per_rank.min(smallest).max(1), 0);
        ResourceRequest {
            resources: json!([{ "type": "node", "count": nodes.len(), "with": [slot] }]),
            task_count: json!({ "total": layout.size() }),
            brokers: None,
            taskmap: Some(taskmap(placement)),
            chosen: Some(chosen.to_json(expiration)),
        }
    }

    /// The cores that the fullest node of a placement needs, and those that its smallest node has.
    fn fullest_and_smallest(&self, Placement { nodes, .. }: &Placement) -> (u32, u32) {
        let capacity = |place: usize| self.nodes[place].resources.cores.len();
        let fullest = nodes.iter().map(|node| node.cpus.min(capacity(node.place))).max();
        let smallest = nodes.iter().map(|node| capacity(node.place)).min();
        (fullest.unwrap_or(1), smallest.unwrap_or(1))
    }

    /// The scheduler fills nodes of different sizes only for a job that takes them whole.
    pub fn needs_whole_nodes(&self, placement: &Placement) -> bool {
        let (fullest, smallest) = self.fullest_and_smallest(placement);
        fullest > smallest
    }

    /// For a job that waits for the scheduler. That gives a job the same amount on each node, so the
    /// request is for as much as the fullest node needs.
    pub fn request(
        &self,
        programs: &[Program],
        placement: &Placement,
        gpus_per_rank: u32,
    ) -> ResourceRequest {
        let Placement { nodes, layout, .. } = placement;
        let (most_cores, smallest) = self.fullest_and_smallest(placement);
        let most_ranks = (0..nodes.len() as u32).map(|node| layout.ranks_on(node).len()).max();
        let slot =
            slots(1, most_cores.min(smallest).max(1), gpus_per_rank * most_ranks.unwrap_or(1));
        let mut node = json!({ "type": "node", "count": nodes.len(), "with": [slot] });
        let is_whole = self.needs_whole_nodes(placement);
        if is_whole {
            node["exclusive"] = true.into();
        }
        let is_pinned = programs.iter().any(|program| program.mapping.names_hosts()) || is_whole;
        ResourceRequest {
            resources: json!([node]),
            task_count: json!({ "total": layout.size() }),
            brokers: is_pinned
                .then(|| nodes.iter().map(|node| self.nodes[node.place].broker).collect()),
            taskmap: Some(taskmap(placement)),
            chosen: None,
        }
    }
}

impl ResourceRequest {
    /// Leaves it to the scheduler where the ranks go.
    pub fn anywhere(ranks: u32, cores_per_rank: u32, gpus_per_rank: u32) -> Self {
        let resources = json!([slots(ranks, cores_per_rank, gpus_per_rank)]);
        Self {
            resources,
            task_count: json!({ "per_slot": 1 }),
            brokers: None,
            taskmap: None,
            chosen: None,
        }
    }

    /// `system` holds the job's other attributes.
    pub fn into_jobspec(self, command: &[String], mut system: Value) -> Value {
        if let Some(brokers) = self.brokers {
            system["constraints"] = json!({ "ranks": [brokers.to_string()] });
        }
        if let Some(chosen) = self.chosen {
            system["alloc-bypass"] = json!({ "R": chosen });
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

fn taskmap(placement: &Placement) -> Value {
    json!({ "scheme": "manual", "value": json!(placement.layout).to_string() })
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

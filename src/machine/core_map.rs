//! Which of this node's cores and node ranks its ranks have, whichever job they belong to.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::cores::{Cores, TakenCores};
use super::topology::Machine;
use crate::model::{Affinity, IdSet, JobSpec, Namespace, NodeSpec, Object, Proc, Rank, Runner};

pub struct CoreMap {
    machine: Arc<Machine>,
    cpus: IdSet,
    cores: Cores,
    cores_per_task: u32,
    taken: BTreeMap<Proc, TakenCores>,
    /// For each job, the first `PMIX_NODE_RANK` after its own.
    node_rank_ends: BTreeMap<Namespace, u32>,
}

/// Where the local ranks of one job are on their node.
pub struct LocalPlacement {
    pub cpus: BTreeMap<Rank, IdSet>,
    pub first_node_rank: u16,
    pub oversubscribed: bool,
}

impl CoreMap {
    pub fn new(machine: Arc<Machine>, node: &NodeSpec) -> Self {
        Self {
            cores: Cores::new(&machine, &node.cpus, node.cores.as_ref()),
            machine,
            cpus: node.cpus.clone(),
            cores_per_task: node.allocation.cores_per_rank,
            taken: BTreeMap::new(),
            node_rank_ends: BTreeMap::new(),
        }
    }

    pub fn count(&self, kind: Object) -> u32 {
        self.cores.count(kind)
    }

    /// `observed` has the CPUs of the ranks that run already, which then count as they are.
    pub fn add_job(
        &mut self,
        job: &JobSpec,
        observed: BTreeMap<Rank, IdSet>,
    ) -> Result<LocalPlacement> {
        let (name, local) = (job.map.name, job.local_ranks());
        let affinity = if observed.is_empty() { &job.affinity } else { &Affinity::Inherited };
        let of_host = affinity.per_rank(&self.machine, &self.cpus, local.len() as usize)?;
        let mut cpus: BTreeMap<_, _> = local.iter().zip(of_host).chain(observed).collect();
        let is_placed_by_host = job.runner == Runner::Host && !job.is_bound_by_mapping();
        let per_task =
            self.cores_per_task.min(self.count(Object::Core) / local.len().max(1)).max(1);
        for app in &job.apps {
            let ranks = app.ranks.intersection(&local);
            for (nth, rank) in (0..).zip(ranks.iter()) {
                let taken = match cpus.get(&rank).filter(|_| is_placed_by_host) {
                    Some(cpus) => self.cores.take_within(cpus, per_task),
                    None => self.cores.take(&app.mapping, nth, ranks.len()),
                };
                cpus.extend(taken.cpus.clone().map(|bound| (rank, bound)));
                self.taken.insert(Proc { job: name, rank }, taken);
            }
        }
        let first = self.node_rank_ends.values().copied().max().unwrap_or(0);
        let first_node_rank = u16::try_from(first).unwrap_or(0);
        self.node_rank_ends.insert(name, u32::from(first_node_rank) + local.len());
        // The host knows whether its own ranks share CPUs, as they may each have a hardware thread.
        let shares_cores = job.runner == Runner::Node && self.cores.is_oversubscribed();
        Ok(LocalPlacement {
            cpus,
            first_node_rank,
            oversubscribed: job.oversubscribed || shares_cores,
        })
    }

    pub fn rank_exited(&mut self, proc: Proc) {
        if let Some(taken) = self.taken.remove(&proc) {
            self.cores.give_back(taken);
        }
    }

    pub fn remove_job(&mut self, name: Namespace) {
        self.node_rank_ends.remove(&name);
    }
}

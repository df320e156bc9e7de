//! Tracks the cores and the `PMIX_NODE_RANK`s that are in use on this node, across all of its jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::cores::{Binding, Cores, union};
use super::topology::Machine;
use crate::job::{
    Affinity, JobSpec, MapBy, Mapping, Namespace, NodeSpec, Object, Proc, Rank, Runner,
};
use crate::notation::IdSet;

pub struct CoreMap {
    machine: Arc<Machine>,
    cpus: IdSet,
    cores: Cores,
    cores_per_task: u32,
    /// The CPUs that each running rank is counted as using. It may be bound to others.
    taken: BTreeMap<Proc, IdSet>,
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

    /// Gives CPUs and node ranks to the job's local ranks. `observed` has the CPUs of the ranks that run
    /// already, which are taken as they are.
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
            let mut busy = union(self.taken.values());
            let mut bindings = Vec::new();
            if is_placed_by_host {
                for own in ranks.iter().filter_map(|rank| cpus.get(&rank)) {
                    let taken = self.take_near(own, &busy, per_task);
                    busy.insert_all(&taken);
                    bindings.push(Binding { taken, ..Binding::default() });
                }
            } else {
                bindings = self.bind(&app.mapping, busy, ranks.len());
            }
            for (rank, Binding { taken, cpus: bound, .. }) in ranks.iter().zip(bindings) {
                cpus.extend(bound.map(|bound| (rank, bound)));
                self.taken.insert(Proc { job: name, rank }, taken);
            }
        }
        let first = self.node_rank_ends.values().copied().max().unwrap_or(0);
        let first_node_rank = u16::try_from(first).unwrap_or(0);
        self.node_rank_ends.insert(name, u32::from(first_node_rank) + local.len());
        // The host knows whether its own ranks share CPUs, as they may each have a hardware thread.
        let counted: u32 = self.taken.values().map(IdSet::len).sum();
        let shares_cores = job.runner == Runner::Node
            && (counted > union(self.taken.values()).len()
                || self.taken.values().any(IdSet::is_empty));
        Ok(LocalPlacement {
            cpus,
            first_node_rank,
            oversubscribed: job.oversubscribed || shares_cores,
        })
    }

    /// Chooses `count` cores to charge to a rank that the host has put on the CPUs `own`: idle cores among
    /// its own if possible, then other idle cores, and then busy ones.
    fn take_near(&self, own: &IdSet, busy: &IdSet, count: u32) -> IdSet {
        let near = self.machine.cpus_of_cores(&self.machine.touched(Object::Core, own));
        let shared = self.cores.beside(busy.clone());
        let mut found = shared.idle().first_in(&near, Object::Core, count);
        let others = self.cores.all().without(&union(&found));
        found.extend(shared.first_in(&others, Object::Core, count - found.len() as u32));
        union(&found)
    }

    /// Binds `count` ranks. They have been placed on this node already, so all must get CPUs: as their
    /// mapping says if the idle CPUs allow it, else any idle CPUs, and else those of other ranks.
    fn bind(&self, mapping: &Mapping, busy: IdSet, count: u32) -> Vec<Binding> {
        let shared = self.cores.beside(busy);
        let anywhere = Mapping { map_by: MapBy::Slot, ..mapping.clone() };
        for (mut cores, mapping) in
            [(shared.idle(), mapping), (shared.idle(), &anywhere), (shared.clone(), mapping)]
        {
            let bindings = cores.take(mapping, count);
            if bindings.len() == count as usize {
                return bindings;
            }
        }
        // The last resort: with `overload`, a rank that is mapped to a package may get fewer CPUs than it
        // has asked for.
        let map_by = MapBy::Object(Object::Package);
        let overloading = Mapping { map_by, overload: true, ..mapping.clone() };
        shared.clone().take(&overloading, count).into_iter().cycle().take(count as usize).collect()
    }

    pub fn rank_exited(&mut self, proc: Proc) {
        self.taken.remove(&proc);
    }

    pub fn remove_job(&mut self, name: Namespace) {
        self.node_rank_ends.remove(&name);
    }
}

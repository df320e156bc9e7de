//! The leader's account of the allocation's cores, on which it places spawned jobs.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};

use crate::job::{
    Allocation, BrokerRank, Endpoint, Failure, JobMap, Mapping, Namespace, NodeIndex,
};
use crate::notation::IdSet;
use crate::placement::{self, Candidate, Directory, Placement, Program};
use crate::protocol::engine::Context;
use crate::protocol::messages::{AllocationMessage, Blocker, ChildrenMessage, LifecycleMessage};

const ADVICE: &str = "give the job more cores, or spawn with map_by=:OVERSUBSCRIBE";

#[derive(Default)]
pub struct CoreAccount {
    allocation: Allocation,
    /// The ranks of the host's job that have ended.
    ended: IdSet,
    /// The indexes of the nodes that have been lost.
    lost: IdSet,
    children: BTreeMap<Namespace, PlacedChild>,
    /// The spawns that did not fit and may yet, oldest first.
    waiting: Vec<PendingSpawn>,
}

struct PendingSpawn {
    name: Namespace,
    spawner: Endpoint,
    programs: Vec<(u32, Mapping)>,
}

struct PlacedChild {
    spawner: Endpoint,
    map: Arc<JobMap>,
    /// For each program: its ranks that still run, and the number of cores for each rank.
    running: Vec<(IdSet, u32)>,
    oversubscribed: bool,
}

impl CoreAccount {
    pub fn new(allocation: Allocation) -> Self {
        Self { allocation, ..Self::default() }
    }

    pub fn on_find(
        &mut self,
        cx: &mut Context,
        spawner: Endpoint,
        name: Namespace,
        mut programs: Vec<(u32, Mapping)>,
    ) {
        let parent = self.children.get(&Namespace { index: spawner.job.index, ..name });
        if parent.is_some_and(|parent| parent.oversubscribed)
            || self.allocation.is_oversubscribed(&cx.job.layout)
        {
            programs
                .iter_mut()
                .for_each(|(_, mapping)| _ = mapping.oversubscribe.get_or_insert(true));
        }
        let spawn = PendingSpawn { name, spawner, programs };
        let Err(error) = self.grant(cx, &spawn) else { return };
        let (blocker, cause) = (self.blocker_of(cx, &spawn), format!("{error:#}"));
        cx.send(spawner, ChildrenMessage::NoCores { name, cause, blocker });
        if blocker != Blocker::TooFewCores {
            self.waiting.push(spawn);
        }
    }

    fn grant(&mut self, cx: &mut Context, spawn: &PendingSpawn) -> Result<()> {
        let running = cx.job.all_ranks().without(&self.ended);
        let Placement { nodes, layout, oversubscribed, .. } =
            self.place(cx, spawn, &running, |_| true)?;
        let nodes = nodes.iter().map(|node| NodeIndex(node.place as u32));
        let map = Arc::new(cx.job.for_child(spawn.name, layout, nodes));
        let mut first = 0;
        let running = spawn.programs.iter().map(|(ranks, mapping)| {
            first += ranks;
            (IdSet::span(first - ranks, *ranks), mapping.cpus_per_rank())
        });
        let (spawner, running) = (spawn.spawner, running.collect());
        cx.send(spawner, ChildrenMessage::CoresReserved { map: map.clone() });
        self.children.insert(spawn.name, PlacedChild { spawner, map, running, oversubscribed });
        Ok(())
    }

    /// Places a spawn as if only the `running` ranks of the host's job held cores, and only the children
    /// for which `counts` is true.
    fn place(
        &self,
        cx: &Context,
        spawn: &PendingSpawn,
        running: &IdSet,
        counts: impl Fn(Namespace) -> bool,
    ) -> Result<Placement> {
        let mut idle: Vec<_> = self.allocation.idle_beside(&cx.job.layout, running).collect();
        let counted = self.children.values().filter(|child| counts(child.map.name));
        for PlacedChild { map, running, .. } in counted {
            for (node, broker) in map.node_indexes().zip(map.nodes.iter()) {
                let ranks = map.ranks_of(node);
                let taken = running.iter().map(|(own, each)| {
                    i64::from(own.intersection(&ranks).len()) * i64::from(*each)
                });
                let own_node = cx.job.node_at(BrokerRank(broker));
                if let Some(idle) = own_node.and_then(|node| idle.get_mut(node.0 as usize)) {
                    *idle -= taken.sum::<i64>();
                }
            }
        }
        let (mut indexes, mut candidates) = (Vec::new(), Vec::new());
        for ((node, idle), (host, _)) in (0..).zip(idle).zip(&self.allocation.nodes) {
            if !self.lost.contains(node) {
                let names = vec![cx.job.host_name(NodeIndex(node)).to_owned(), host.clone()];
                indexes.push(node);
                candidates.push(Candidate::counted(names, idle.max(0) as u32));
            }
        }
        let directory = Directory::of(&candidates);
        if let Some(host) =
            spawn.programs.iter().find_map(|(_, mapping)| directory.first_unknown(mapping))
        {
            bail!("{host} is not one of the job's hosts");
        }
        let programs = spawn.programs.iter().map(|(ranks, mapping)| Program {
            ranks: *ranks,
            mapping,
            rank_file: &[],
        });
        let near = cx.job.node_at(spawn.spawner.broker()).map_or(0, |node| node.0);
        let first = indexes.partition_point(|&node| node < near);
        let mut placement = placement::place(&programs.collect::<Vec<_>>(), &candidates, first)
            .map_err(|error| anyhow!("on the job's idle cores, {error:#} ({ADVICE})"))?;
        placement.nodes.iter_mut().for_each(|node| node.place = indexes[node.place] as usize);
        Ok(placement)
    }

    /// What would have to end for a spawn to fit. Its ancestors keep their cores in this reckoning, as
    /// they will not end while it waits.
    fn blocker_of(&self, cx: &Context, spawn: &PendingSpawn) -> Blocker {
        let (mut ancestors, mut spawner) = (Vec::new(), spawn.spawner);
        while let Some(parent) =
            self.children.get(&Namespace { index: spawner.job.index, ..spawn.name })
            && !ancestors.contains(&parent.map.name)
        {
            ancestors.push(parent.map.name);
            spawner = parent.spawner;
        }
        let fits = |running: &IdSet| {
            self.place(cx, spawn, running, |job| ancestors.contains(&job)).is_ok()
        };
        if fits(&cx.job.all_ranks().without(&self.ended)) {
            Blocker::OtherChildren
        } else if fits(&cx.job.ranks_at(spawner.broker()).first().into_iter().collect()) {
            Blocker::Ranks
        } else {
            Blocker::TooFewCores
        }
    }

    pub fn on_return(&mut self, cx: &mut Context, name: Namespace, ranks: Option<IdSet>) {
        match (ranks, self.children.get_mut(&name)) {
            (Some(ranks), Some(child)) => {
                child.running.iter_mut().for_each(|(running, _)| running.remove_all(&ranks))
            }
            (Some(ranks), None) if name == cx.job.name => self.ended.insert_all(&ranks),
            (Some(_), None) => {}
            (None, _) => {
                self.children.remove(&name);
                self.waiting.retain(|spawn| spawn.name != name);
            }
        }
        self.grant_waiting(cx);
    }

    fn grant_waiting(&mut self, cx: &mut Context) {
        for spawn in std::mem::take(&mut self.waiting) {
            if self.grant(cx, &spawn).is_err() {
                self.waiting.push(spawn);
            }
        }
    }

    /// Tells the children on a lost node. A child whose leader or spawner was there is killed; for any
    /// other, the child's own leader decides.
    pub fn on_node_lost(&mut self, cx: &mut Context, broker: BrokerRank) {
        self.lost.insert_all(&cx.job.node_at(broker).map(|node| node.0).into_iter().collect());
        self.waiting.retain(|spawn| spawn.spawner.broker() != broker);
        let note = format!("{} was lost with its shell or broker", cx.job.host_at(broker));
        let failure = Failure::new(note);
        self.children.retain(|&name, PlacedChild { spawner, map, .. }| {
            let abandoned = map.leader().broker() == broker;
            if map.nodes.contains(broker.0) && !abandoned {
                cx.send(map.leading_endpoint(), LifecycleMessage::NodeLost { broker });
            }
            let is_doomed = abandoned || spawner.broker() == broker;
            if is_doomed {
                let nodes = map.nodes.iter().map(|node| map.endpoint_at(BrokerRank(node)));
                let kill = LifecycleMessage::Kill { failure: failure.clone(), abandoned };
                cx.send_to_all(nodes.collect(), kill);
                cx.send(*spawner, ChildrenMessage::Ended { name, failure: Some(failure.clone()) });
            }
            if spawner.broker() == broker {
                let failure = Some(failure.clone());
                cx.send(cx.home(), AllocationMessage::ChildEnded { name, has_run: true, failure });
            }
            !is_doomed
        });
    }

    pub fn is_idle(&self) -> bool {
        self.children.is_empty() && self.waiting.is_empty()
    }
}

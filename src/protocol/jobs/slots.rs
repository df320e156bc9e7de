//! The leader's account of the job's cores, on which it places the jobs spawned inside.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::messages::{Hope, JobsMessage};
use crate::job::mapping::Mapping;
use crate::job::{Allocation, BrokerRank, Endpoint, Failure, IdSet, JobMap, Namespace, NodeIndex};
use crate::launch::placement::{self, Candidate, Directory, Placement, Program};
use crate::protocol::engine::context::Context;

const CURE: &str = "give the job more cores, or spawn with map_by=:OVERSUBSCRIBE";

#[derive(Default)]
pub struct Slots {
    allocation: Allocation,
    /// The job's own ranks that have ended.
    ended: IdSet,
    /// The indexes of the nodes that have been lost.
    lost: IdSet,
    children: BTreeMap<Namespace, Holder>,
    /// The spawns that did not fit and may yet, oldest first.
    waiting: Vec<Wish>,
}

struct Wish {
    name: Namespace,
    spawner: Endpoint,
    programs: Vec<(u32, Mapping)>,
}

struct Holder {
    spawner: Endpoint,
    map: Arc<JobMap>,
    /// Each program's ranks that still run, and the cores of each.
    running: Vec<(IdSet, u32)>,
    oversubscribed: bool,
}

impl Slots {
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
        let wish = Wish { name, spawner, programs };
        let Err(error) = self.grant(cx, &wish) else { return };
        let (hope, cause) = (self.hope_for(cx, &wish), format!("{error:#}"));
        cx.send(spawner, JobsMessage::NoCores { name, cause, hope });
        if hope != Hope::None {
            self.waiting.push(wish);
        }
    }

    fn grant(&mut self, cx: &mut Context, wish: &Wish) -> Result<()> {
        let running = cx.job.all_ranks().without(&self.ended);
        let Placement { nodes, layout, oversubscribed, .. } =
            self.place(cx, wish, &running, |_| true)?;
        let nodes = nodes.iter().map(|&(place, _)| NodeIndex(place as u32));
        let map = Arc::new(JobMap {
            name: wish.name,
            layout,
            nodes: nodes.clone().filter_map(|node| Some(cx.job.broker_of(node)?.0)).collect(),
            hosts: nodes.map(|node| cx.job.host_name(node).to_owned()).collect(),
            ..*cx.job
        });
        let mut first = 0;
        let running = wish.programs.iter().map(|(ranks, mapping)| {
            first += ranks;
            (IdSet::span(first - ranks, *ranks), mapping.cores_per_rank())
        });
        let (spawner, running) = (wish.spawner, running.collect());
        cx.send(spawner, JobsMessage::CoresReserved { map: map.clone() });
        self.children.insert(wish.name, Holder { spawner, map, running, oversubscribed });
        Ok(())
    }

    /// As if only `running` of the job's own ranks ran, and only the children that `count`.
    fn place(
        &self,
        cx: &Context,
        wish: &Wish,
        running: &IdSet,
        counts: impl Fn(Namespace) -> bool,
    ) -> Result<Placement> {
        let mut idle: Vec<_> = self.allocation.idle_beside(&cx.job.layout, running).collect();
        for Holder { map, running, .. } in
            self.children.values().filter(|child| counts(child.map.name))
        {
            for (node, broker) in map.node_indexes().zip(map.nodes.iter()) {
                let ranks = map.ranks_of(node);
                let taken = running.iter().map(|(own, each)| {
                    i64::from(own.intersection(&ranks).len()) * i64::from(*each)
                });
                if let Some(idle) = cx
                    .job
                    .node_at(BrokerRank(broker))
                    .and_then(|node| idle.get_mut(node.0 as usize))
                {
                    *idle -= taken.sum::<i64>();
                }
            }
        }
        let nodes = (0..)
            .zip(idle)
            .zip(&self.allocation.nodes)
            .filter(|((node, _), _)| !self.lost.contains(*node));
        let (indexes, candidates): (Vec<u32>, Vec<_>) = nodes
            .map(|((node, idle), (host, _))| {
                let names = vec![cx.job.host_name(NodeIndex(node)).to_owned(), host.clone()];
                (node, Candidate { names, free_cores: idle.max(0) as u32 })
            })
            .unzip();
        let directory = Directory::of(&candidates);
        if let Some(host) =
            wish.programs.iter().find_map(|(_, mapping)| directory.first_unknown(mapping))
        {
            bail!("{host} is not one of the job's hosts");
        }
        let programs =
            wish.programs.iter().map(|(ranks, mapping)| Program { ranks: Some(*ranks), mapping });
        let near = cx.job.node_at(wish.spawner.broker()).map_or(0, |node| node.0);
        let first = indexes.partition_point(|&node| node < near);
        match placement::place(&programs.collect::<Vec<_>>(), &candidates, first) {
            Ok(mut placement) => {
                placement.nodes.iter_mut().for_each(|(place, _)| *place = indexes[*place] as usize);
                Ok(placement)
            }
            Err(error) => bail!("on the job's idle cores, {error:#} ({CURE})"),
        }
    }

    /// The jobs that a spawn descends from will not end while it waits.
    fn hope_for(&self, cx: &Context, wish: &Wish) -> Hope {
        let (mut ancestors, mut spawner) = (Vec::new(), wish.spawner);
        while let Some(parent) =
            self.children.get(&Namespace { index: spawner.job.index, ..wish.name })
            && !ancestors.contains(&parent.map.name)
        {
            ancestors.push(parent.map.name);
            spawner = parent.spawner;
        }
        let fits =
            |running: &IdSet| self.place(cx, wish, running, |job| ancestors.contains(&job)).is_ok();
        if fits(&cx.job.all_ranks().without(&self.ended)) {
            Hope::OtherChildren
        } else if fits(&cx.job.ranks_at(spawner.broker()).first().into_iter().collect()) {
            Hope::Ranks
        } else {
            Hope::None
        }
    }

    pub fn on_return(&mut self, cx: &mut Context, name: Namespace, ranks: Option<IdSet>) {
        match (ranks, self.children.get_mut(&name)) {
            (Some(ranks), Some(child)) => {
                child.running.iter_mut().for_each(|(running, _)| running.remove_all(&ranks))
            }
            (Some(_), None) => {}
            (None, _) => {
                self.children.remove(&name);
                self.waiting.retain(|wish| wish.name != name);
            }
        }
        self.grant_waiting(cx);
    }

    pub fn on_own_ranks_ended(&mut self, cx: &mut Context, ranks: &IdSet) {
        self.ended.insert_all(ranks);
        self.grant_waiting(cx);
    }

    fn grant_waiting(&mut self, cx: &mut Context) {
        for wish in std::mem::take(&mut self.waiting) {
            if self.grant(cx, &wish).is_err() {
                self.waiting.push(wish);
            }
        }
    }

    /// A child goes on without the node, unless that has led it or spawned it.
    pub fn on_node_lost(&mut self, cx: &mut Context, broker: BrokerRank) {
        self.lost.insert_all(&cx.job.node_at(broker).map(|node| node.0).into_iter().collect());
        self.waiting.retain(|wish| wish.spawner.broker() != broker);
        let note = format!("{} was lost with its shell or broker", cx.job.host_at(broker));
        let failure = Failure { status: 1, note };
        self.children.retain(|&name, Holder { spawner, map, .. }| {
            let abandoned = map.leader().broker() == broker;
            if map.nodes.contains(broker.0) && !abandoned {
                cx.send(map.leading_endpoint(), JobsMessage::NodeLost { broker });
            }
            let is_doomed = abandoned || spawner.broker() == broker;
            if is_doomed {
                let nodes = map.nodes.iter().map(|node| map.endpoint_at(BrokerRank(node)));
                cx.send_to_all(
                    nodes.collect(),
                    JobsMessage::Kill { failure: failure.clone(), abandoned },
                );
                cx.send(
                    *spawner,
                    JobsMessage::InsideEnded { name, failure: Some(failure.clone()) },
                );
            }
            if spawner.broker() == broker {
                cx.send(cx.home(), JobsMessage::ChildEnded { name });
            }
            !is_doomed
        });
    }

    pub fn is_idle(&self) -> bool {
        self.children.is_empty() && self.waiting.is_empty()
    }
}

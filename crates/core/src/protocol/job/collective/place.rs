//! Where this node stands in the tree of a collective.

use crate::exchange::Collective;
use crate::job::Endpoint;
use crate::notation::IdSet;
use crate::protocol::engine::{Context, Neighbours, wire};
use crate::requests::Refusal;

#[derive(Clone, Default)]
pub struct Place {
    /// A digest of all nodes in the collective. Nodes that agree on it build the same tree.
    pub view: u64,
    pub parent: Option<Endpoint>,
    pub children: Vec<Endpoint>,
    /// The broker ranks of this job's nodes that take part.
    pub brokers: IdSet,
    /// Whether every other node of the collective is a child of this one.
    pub is_parent_of_all: bool,
    /// Whether members may die. Only then may a node miss a `Down`, and ask others about it.
    pub members_may_die: bool,
}

impl Place {
    /// Each job has its own tree, and the other jobs' roots hang below the first job's.
    pub fn in_collective(cx: &Context, what: &Collective) -> Result<Self, Refusal> {
        let mut place = Self::default();
        let mut jobs = Vec::new();
        for name in what.members.jobs() {
            let map = cx.map_of(name)?;
            let ranks = what.members.ranks_of(name, map.size());
            if ranks.last().is_none_or(|last| last >= map.size()) {
                return Err(Refusal::BadParameter);
            }
            place.members_may_die |= map.fault_tolerant;
            jobs.push((map.key(), cx.brokers_with_survivors(map, &ranks)));
        }
        place.view = wire::digest(&jobs) as u64;

        let here = |(job, brokers): &&(_, IdSet)| *job == cx.me.job && brokers.contains(cx.me.node);
        let (_, brokers) = jobs.iter().find(here).ok_or(Refusal::BadParameter)?;
        Neighbours { parent: place.parent, children: place.children } = cx.neighbours(brokers);
        place.brokers = brokers.clone();
        if place.parent.is_none() && jobs.len() > 1 {
            let mut roots = jobs
                .iter()
                .filter_map(|(job, brokers)| Some(Endpoint { job: *job, node: brokers.first()? }));
            match roots.next() {
                Some(first) if first != cx.me => place.parent = Some(first),
                _ => place.children.extend(roots),
            }
        }
        let nodes: usize = jobs.iter().map(|(_, brokers)| brokers.len() as usize).sum();
        place.is_parent_of_all = place.children.len() + 1 == nodes;
        Ok(place)
    }
}

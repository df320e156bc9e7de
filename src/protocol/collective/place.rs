//! Where this node stands in the tree of a collective.

use super::context::Context;
use super::wire;
use crate::job::{Address, Collective, IdSet, Refusal};

#[derive(Clone, Default)]
pub struct Place {
    pub view: u64,
    pub parent: Option<Address>,
    pub children: Vec<Address>,
    /// Whether members may die. Only then are rounds counted, which keeps a slot for good.
    pub changeable: bool,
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
            place.changeable |= map.fault_tolerant;
            jobs.push((map.id, cx.nodes_with_survivors(map, &ranks)));
        }
        place.view = wire::digest(&jobs) as u64;

        let here = |(job, nodes): &&(_, IdSet)| *job == cx.me.job && nodes.contains(cx.me.node);
        let (_, nodes) = jobs.iter().find(here).ok_or(Refusal::BadParameter)?;
        let links = cx.overlay.links(nodes, cx.me.node);
        place.parent = links.parent.map(|node| cx.job.address(node));
        place.children = links.children.iter().map(|&node| cx.job.address(node)).collect();
        if place.parent.is_none() && jobs.len() > 1 {
            let mut roots = jobs
                .iter()
                .filter_map(|(job, nodes)| Some(Address { job: *job, node: nodes.first()? }));
            match roots.next() {
                Some(first) if first != cx.me => place.parent = Some(first),
                _ => place.children.extend(roots),
            }
        }
        Ok(place)
    }
}

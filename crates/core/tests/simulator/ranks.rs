//! Stands in for libpmix: it calls the host once all local members are in a collective, and tells
//! meanwhile who waits.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use super::*;

/// Tests choose their own tickets below this.
const FIRST_TICKET: Ticket = 1 << 48;

pub struct LocalFence {
    what: Collective,
    entered: BTreeMap<Rank, Time>,
    data: Vec<u8>,
    ticket: Option<Ticket>,
}

impl Simulator {
    pub fn rank_enters(
        &mut self,
        delay: Duration,
        job: &JobMap,
        rank: Rank,
        what: &Collective,
        data: Bytes,
    ) {
        let node = job.address_of(rank).unwrap();
        self.plan(delay, node, Step::RankEnters(rank, what.clone(), data));
    }

    pub(super) fn on_rank_entering(
        &mut self,
        node: Address,
        rank: Rank,
        what: Collective,
        data: Bytes,
    ) {
        let job = self.jobs[&node.job].map.clone();
        let local =
            what.members.ranks_of(job.name, job.size()).intersection(&job.ranks_on(node.node));
        let fences = self.fences.entry(node).or_default();
        let was_idle = fences.is_empty();
        let is_open = |fence: &LocalFence| fence.what == what && fence.ticket.is_none();
        if !fences.iter().any(is_open) {
            let (what, entered) = (what.clone(), BTreeMap::new());
            fences.push(LocalFence { what, entered, data: Vec::new(), ticket: None });
        }
        let fence = fences.iter_mut().find(|fence| is_open(fence)).unwrap();
        fence.entered.insert(rank, self.now);
        fence.data.extend(data);
        if fence.entered.len() == local.len() as usize {
            let ticket = *fence.ticket.insert(FIRST_TICKET + self.steps);
            let ranks = std::mem::take(&mut fence.data);
            let data = if ranks.is_empty() { ranks } else { fence_data::of_node(&ranks, false) };
            let request = arrival(&what, data, None);
            self.after(Duration::ZERO, node, asking(ticket, request));
        }
        if was_idle {
            self.after(Duration::ZERO, node, Input::Waiting(job.name));
        }
    }

    pub(super) fn on_answer(&mut self, node: Address, ticket: Ticket) {
        if let Some(fences) = self.fences.get_mut(&node) {
            fences.retain(|fence| fence.ticket != Some(ticket));
        }
    }

    pub(super) fn read_waits(&mut self, node: Address, job: Namespace) {
        let mut waits = Vec::new();
        for LocalFence { what, entered, .. } in self.fences.get(&node).into_iter().flatten() {
            waits.extend(entered.iter().map(|(&rank, &since)| Wait {
                rank,
                age: self.now - since,
                what: Awaited::Collective(what.clone()),
            }));
        }
        self.after(Duration::ZERO, node, Input::Waits(job, waits));
    }
}

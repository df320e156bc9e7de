//! The leader's table of who waits for whom, which it gathers from the nodes only when it needs it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::local_waits::POLL_INTERVAL;
use super::messages::{NodeReports, Progress, WaitGroup};
use super::stall_warning;
use crate::input::Time;
use crate::job::{BrokerRank, Rank};
use crate::notation::IdSet;
use crate::protocol::engine::{Context, Gather, Gathered, Number, Patience};
use crate::protocol::job::collective::Key;

/// How long a round of the gather waits for a silent node.
const GATHER_LIMIT: Patience = Patience::within(Duration::from_secs(5));

#[derive(Default)]
pub struct WaitTable {
    groups: BTreeMap<Key, WaitGroup>,
    gathered_at: Time,
    /// The broker ranks of the nodes that did not answer the last gather.
    silent: IdSet,
    /// The broker ranks of the nodes that are gone, and are no longer asked.
    pub lost: IdSet,
    /// When the first change was announced since the last gather began.
    outdated_since: Option<Time>,
    gathering: bool,
    last_gather: Number,
    warned_at: Option<Time>,
}

impl WaitTable {
    pub fn mark_outdated(&mut self, cx: &Context) {
        self.outdated_since.get_or_insert(cx.now);
    }

    pub fn is_gathering(&self) -> bool {
        self.gathering
    }

    pub fn is_current(&self) -> bool {
        !self.gathering && self.outdated_since.is_none()
    }

    /// Leaves a node out of later gathers, and abandons the one under way, which would wait for it in
    /// vain.
    pub fn on_node_lost(
        &mut self,
        cx: &Context,
        gather: &mut Gather<NodeReports>,
        broker: BrokerRank,
    ) {
        self.lost.insert(broker.0);
        gather.abandon(self.last_gather);
        self.gathering = false;
        self.mark_outdated(cx);
    }

    pub fn gather(&mut self, cx: &mut Context, gather: &mut Gather<NodeReports>) {
        (self.gathering, self.outdated_since) = (true, None);
        self.last_gather += 1;
        gather.begin(
            cx,
            self.last_gather,
            cx.job.key(),
            cx.job.nodes.without(&self.lost),
            (),
            GATHER_LIMIT,
        );
    }

    pub fn on_gathered(&mut self, cx: &Context, gathered: Gathered<NodeReports>) -> Progress {
        (self.groups, self.silent) = (gathered.answer.waits, gathered.silent);
        (self.gathering, self.gathered_at) = (false, cx.now);
        if !self.silent.is_empty() {
            self.mark_outdated(cx);
        }
        gathered.answer.progress
    }

    pub fn groups(&self) -> impl Iterator<Item = (Key, &WaitGroup)> {
        self.groups.iter().map(|(&key, group)| (key, group))
    }

    /// The ranks that wait in something that needs `rank`.
    pub fn waiting_for(&self, rank: Rank) -> IdSet {
        let mut waiting = IdSet::default();
        for group in self.groups.values().filter(|group| group.members.contains(rank)) {
            waiting.insert_all(&group.waiting);
        }
        waiting
    }

    /// The longest wait and its start, unless a warning has been given since then.
    fn unwarned_wait(&self) -> Option<(&WaitGroup, Time)> {
        let group = self.groups.values().max_by_key(|group| group.age)?;
        let began = self.gathered_at.saturating_sub(group.age);
        self.warned_at.is_none_or(|warned| warned < began).then_some((group, began))
    }

    /// When a wait may next be long enough for a warning, be it in the table or only announced.
    pub fn next_warning(&self, cx: &Context) -> Option<Time> {
        let announced = self.outdated_since.map(|time| time.saturating_sub(POLL_INTERVAL));
        let began =
            self.unwarned_wait().map(|(_, began)| began).into_iter().chain(announced).min()?;
        Some(began.saturating_add(cx.spec.options.stall_warning))
    }

    pub fn warn_if_due(&mut self, cx: &mut Context) {
        if let Some((group, began)) = self.unwarned_wait()
            && cx.now - began >= cx.spec.options.stall_warning
        {
            let group = WaitGroup { age: cx.now - began, ..group.clone() };
            cx.warn_of_stall(stall_warning::text(&cx.job, &group, &cx.dead, &self.silent));
            self.warned_at = Some(cx.now);
        }
    }
}

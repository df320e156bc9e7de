//! A job that may never use PMIx, until one of its ranks connects.
//!
//! A node "holds" its host when it keeps the host from exiting after the local ranks have ended. The
//! nodes of this job do not, so any may be gone, and messages cannot rely on the tree:
//!
//! 1. A node sends the exits of its ranks straight to the leader, the last of them as `Left`.
//! 2. A node whose server has started holds its host, and sends `Woke` to the leader.
//! 3. At the first `Woke`, the leader sends `Engage` to each node that has not left, which then holds its
//!    host too. From then on the job is like any other, and the nodes that have left count as lost.

use std::time::Duration;

use super::messages::{HealthMessage, Progress};
use crate::input::Time;
use crate::job::{Activation, BrokerRank};
use crate::notation::IdSet;
use crate::protocol::engine::{Context, Effect};

/// How long the leader gets to answer `Woke`, before the node finds out whether it is still there.
const LEADER_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Standby {
    /// The host is about to end, and it is too late to hold it.
    has_left: bool,
    probe_at: Option<Time>,
}

impl Standby {
    pub fn report(&mut self, cx: &mut Context, progress: Progress) {
        if progress.ended.is_empty() || cx.is_leader() {
            return cx.tell_leader(HealthMessage::Progress { progress, last: false });
        }
        self.has_left = true;
        cx.tell_leader(HealthMessage::Left { progress });
    }

    pub fn on_serving(&mut self, cx: &mut Context) {
        if cx.is_leader() && !cx.activation.is_on() {
            cx.tell_leader(HealthMessage::Woke {});
        } else if self.engage(cx) {
            self.probe_at = Some(cx.after(LEADER_PATIENCE));
            cx.tell_leader(HealthMessage::Woke {});
        }
    }

    pub fn on_engage(&mut self, cx: &mut Context, tree_broken: bool) {
        self.probe_at = None;
        cx.tree_broken |= tree_broken;
        self.engage(cx);
    }

    /// Marks the job as using PMIx, and holds the host. Returns false if that was so already, or is too
    /// late.
    pub fn engage(&self, cx: &mut Context) -> bool {
        let is_news = !cx.activation.is_on() && !self.has_left;
        if is_news {
            cx.activation = Activation::Connected;
            cx.emit(Effect::Engage);
        }
        is_news
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        if self.probe_at.take_if(|time| *time <= cx.now).is_some() {
            cx.emit(Effect::Probe(cx.job.leader()));
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.probe_at
    }
}

/// At the leader: tells all nodes but the `gone` that the job uses PMIx.
pub fn engage_all(cx: &mut Context, gone: &IdSet) {
    let nodes = cx.job.nodes.without(gone);
    let nodes = nodes.iter().map(|broker| cx.job.endpoint_at(BrokerRank(broker))).collect();
    cx.send_to_all(nodes, HealthMessage::Engage { tree_broken: cx.tree_broken });
}

//! Sends routine news up the tree to the leader. Each node on the way merges it with its own.

use std::collections::BTreeSet;
use std::time::Duration;

use super::messages::{HealthMessage, Progress};
use super::standby::Standby;
use crate::input::Time;
use crate::job::Endpoint;
use crate::protocol::engine::{Context, Neighbours};

/// How long a node collects progress from its branch before it passes that on.
const BATCH_DELAY: Duration = Duration::from_millis(50);

pub struct Uplink {
    pub standby: Standby,
    /// Where the news goes. The leader is its own parent.
    parent: Endpoint,
    /// The children whose branches may still send progress.
    active_children: BTreeSet<Endpoint>,
    /// All that this node itself has reported.
    own: Progress,
    unsent: Progress,
    send_at: Option<Time>,
    /// Whether `WaitsChanged` has gone up since the last gather came by.
    waits_announced: bool,
}

impl Uplink {
    pub fn new(cx: &Context) -> Self {
        let Neighbours { parent, children } = cx.neighbours(&cx.job.nodes);
        Self {
            standby: Standby::default(),
            parent: parent.unwrap_or(cx.me),
            active_children: if cx.is_leader() {
                BTreeSet::new()
            } else {
                children.into_iter().collect()
            },
            own: Progress::default(),
            unsent: Progress::default(),
            send_at: None,
            waits_announced: false,
        }
    }

    pub fn report(&mut self, cx: &mut Context, progress: Progress) {
        self.own.merge(&progress);
        if cx.activation.is_on() {
            self.queue(cx, &progress)
        } else {
            self.standby.report(cx, progress)
        }
    }

    pub fn on_progress(&mut self, cx: &Context, from: Endpoint, progress: &Progress, last: bool) {
        if last {
            self.active_children.remove(&from);
        }
        self.queue(cx, progress);
    }

    fn queue(&mut self, cx: &Context, progress: &Progress) {
        self.unsent.merge(progress);
        let time = if self.active_children.is_empty() { cx.now } else { cx.after(BATCH_DELAY) };
        self.send_at = Some(self.send_at.map_or(time, |planned| planned.min(time)));
    }

    pub fn announce_waits(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.waits_announced, true) {
            cx.send(self.parent, HealthMessage::WaitsChanged {});
        }
    }

    /// Returns this node's progress for the leader's gather. The gather's tree leaves lost nodes out, so
    /// its sender becomes this node's parent.
    pub fn on_gather(&mut self, cx: &Context, from: Endpoint) -> Progress {
        // A node that was its own parent would pass its progress round for ever.
        if from != cx.me {
            self.parent = from;
        }
        self.waits_announced = false;
        self.own.clone()
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        if self.send_at.take_if(|time| *time <= cx.now).is_some() {
            let last = self.active_children.is_empty() && !self.own.ended.is_empty();
            cx.send(
                self.parent,
                HealthMessage::Progress { progress: std::mem::take(&mut self.unsent), last },
            );
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.send_at
    }
}

//! The round of a collective that has completed last, for as long as some node may have missed it.

use std::collections::BTreeSet;

use super::messages::{CollectiveMessage, Key};
use crate::job::Endpoint;
use crate::protocol::engine::Context;

pub struct LastRound {
    pub stamp: u64,
    pub context: u64,
    /// The node that this one has had `Down` from, and those that it has passed that on to.
    parent: Option<Endpoint>,
    children: Vec<Endpoint>,
    /// The nodes whose `Completed` is still to come.
    unconfirmed: BTreeSet<Endpoint>,
}

impl LastRound {
    /// If the tree `has_changed` during the round, this node's `WasItCompleted` may still be on its way.
    /// The node then never sends `Completed`, so all nodes remember the round until the next one of the
    /// same key.
    pub fn new(
        cx: &Context,
        (stamp, context): (u64, u64),
        parent: Option<Endpoint>,
        children: Vec<Endpoint>,
        has_changed: bool,
    ) -> Self {
        let unconfirmed = children.iter().copied().chain(has_changed.then_some(cx.me)).collect();
        Self { stamp, context, parent, children, unconfirmed }
    }

    /// Notes a child's `Completed`, or with `None` this node's own completion, and tells the parent once
    /// the whole branch has confirmed. Returns true at the root when all nodes have, so the round can be
    /// forgotten.
    pub fn confirm(&mut self, cx: &mut Context, key: Key, child: Option<Endpoint>) -> bool {
        if child.is_some_and(|child| !self.unconfirmed.remove(&child))
            || !self.unconfirmed.is_empty()
        {
            return false;
        }
        let Some(parent) = self.parent else { return true };
        cx.send(parent, CollectiveMessage::Completed { key, stamp: self.stamp });
        false
    }

    pub fn forget(self, cx: &mut Context, key: Key) {
        cx.send_to_all(self.children, CollectiveMessage::Forget { key, stamp: self.stamp });
    }
}

//! Finds the nodes of a job on which the plugin does not run: it is not installed yet, or failed to
//! start.
//!
//! Such a node answers nothing, so a job that uses PMIx would wait for it for ever.
//!
//! 1. Once its ranks run and the job uses PMIx, each node probes its neighbours in the tree.
//! 2. It reports a child that is absent with `NodeAbsent`. The leader then probes all nodes, as more may
//!    be absent below that one, and goes on without their ranks until another rank needs one.
//! 3. A node whose parent is absent probes the leader. If that is absent too, `LeaderAbsent` goes down
//!    the tree. Those nodes let their hosts exit, and fail the job only if a rank connects.

use super::local_ranks::LocalRanks;
use super::messages::HealthMessage;
use crate::job::{Address, Failure, Runner};
use crate::protocol::engine::{Context, Effect, Neighbours};

#[derive(Default)]
pub struct Presence {
    is_launched: bool,
    has_probed: bool,
    lacks_leader: bool,
}

impl Presence {
    /// Probing may begin: once ranks have been started, all hosts of the job have loaded their plugins.
    pub fn on_launched(&mut self) {
        self.is_launched = true;
    }

    /// A child on the allocation's cores needs no probes, as its nodes are among those of the host's job.
    pub fn probe_neighbours_once(&mut self, cx: &mut Context) {
        if self.is_launched
            && cx.activation.is_on()
            && cx.spec.runner == Runner::Host
            && !self.has_probed
        {
            self.has_probed = true;
            let Neighbours { parent, children } = cx.neighbours(&cx.job.nodes);
            parent
                .into_iter()
                .chain(children)
                .for_each(|node| cx.emit(Effect::Probe(node.address())));
        }
    }

    /// Acts on a probe that has found a node absent. Probes of other jobs' nodes come here too, and are
    /// ignored.
    pub fn on_absent(&mut self, cx: &mut Context, ranks: &LocalRanks, node: Address) {
        if node.job != cx.job.id || cx.spec.runner != Runner::Host {
            return;
        }
        if node == cx.job.leader() {
            self.on_leader_absent(cx, ranks);
        } else if cx.neighbours(&cx.job.nodes).parent.is_some_and(|it| it.address() == node) {
            cx.emit(Effect::Probe(cx.job.leader()));
        } else {
            cx.tell_leader(HealthMessage::NodeAbsent { broker: node.broker() });
        }
    }

    pub fn on_leader_absent(&mut self, cx: &mut Context, ranks: &LocalRanks) {
        if !std::mem::replace(&mut self.lacks_leader, true) {
            self.fail_without_leader(cx, ranks);
            cx.send_to_all(cx.neighbours(&cx.job.nodes).children, HealthMessage::LeaderAbsent {});
            cx.emit(Effect::Release);
        }
    }

    pub fn fail_without_leader(&self, cx: &mut Context, ranks: &LocalRanks) {
        if self.lacks_leader && ranks.any_connected() {
            let (here, first) = (cx.spec.host(), cx.job.host_at(cx.job.leader().broker()));
            cx.fail(Failure::new(format!(
                "a rank on {here} uses PMIx, but the job's first node, {first}, has ended or does not \
                 run flux-pmix"
            )));
        }
    }
}

//! Where a job's ranks are.

use serde::{Deserialize, Serialize};

use super::ids::{Address, BrokerRank, Endpoint, JobId, JobKey, Namespace, NodeIndex, Rank};
use super::layout::Layout;
use crate::notation::IdSet;

/// A job's name, nodes and layout. The map is the same on every node, and is all that another job needs to
/// know of this one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobMap {
    pub id: JobId,
    pub name: Namespace,
    pub layout: Layout,
    /// The broker ranks of the job's nodes. The nth lowest is that of the node with index n.
    pub nodes: IdSet,
    /// A distinct name for each node, in the layout's order.
    #[serde(with = "crate::notation::hostlist::in_runs")]
    pub hosts: Vec<String>,
    /// Whether the job goes on when ranks die.
    pub fault_tolerant: bool,
}

impl JobMap {
    pub fn size(&self) -> u32 {
        self.layout.size()
    }

    pub fn all_ranks(&self) -> IdSet {
        IdSet::below(self.size())
    }

    /// The map of a job that is spawned `on` some of this job's nodes.
    pub fn for_child(
        &self,
        name: Namespace,
        layout: Layout,
        on: impl Iterator<Item = NodeIndex>,
    ) -> Self {
        let (nodes, hosts): (Vec<_>, _) =
            on.map(|node| (self.nodes.nth(node.0), self.host_name(node).to_owned())).unzip();
        Self { name, layout, nodes: nodes.into_iter().flatten().collect(), hosts, ..*self }
    }

    /// The first node, which decides how the job ends.
    pub fn leader(&self) -> Address {
        self.address_at(BrokerRank(self.nodes.first().unwrap_or(0)))
    }

    pub fn address_of(&self, rank: Rank) -> Option<Address> {
        Some(self.address_at(self.broker_of(self.node_of(rank)?)?))
    }

    /// The broker ranks of the nodes that hold any of `ranks`.
    pub fn nodes_of(&self, ranks: &IdSet) -> IdSet {
        if *ranks == self.all_ranks() {
            return self.nodes.clone();
        }
        let indexes = self.layout.nodes_of(ranks);
        indexes.iter().filter_map(|index| self.nodes.nth(index)).collect()
    }

    pub fn host_of(&self, rank: Rank) -> &str {
        self.node_of(rank).map_or("?", |node| self.host_name(node))
    }

    pub fn node_indexes(&self) -> impl Iterator<Item = NodeIndex> + use<> {
        (0..self.nodes.len()).map(NodeIndex)
    }

    pub fn node_of(&self, rank: Rank) -> Option<NodeIndex> {
        self.layout.node_of(rank).map(NodeIndex)
    }

    pub fn node_at(&self, broker: BrokerRank) -> Option<NodeIndex> {
        self.nodes.position(broker.0).map(NodeIndex)
    }

    pub fn node_named(&self, matches: impl Fn(&str) -> bool) -> Option<NodeIndex> {
        self.node_indexes().find(|&node| matches(self.host_name(node)))
    }

    pub fn broker_of(&self, node: NodeIndex) -> Option<BrokerRank> {
        self.nodes.nth(node.0).map(BrokerRank)
    }

    pub fn address_at(&self, broker: BrokerRank) -> Address {
        Address { job: self.id, node: broker.0 }
    }

    pub fn key(&self) -> JobKey {
        JobKey { id: self.id, index: self.name.index }
    }

    pub fn endpoint_at(&self, broker: BrokerRank) -> Endpoint {
        Endpoint { job: self.key(), node: broker.0 }
    }

    pub fn leading_endpoint(&self) -> Endpoint {
        self.endpoint_at(self.leader().broker())
    }

    pub fn ranks_of(&self, node: NodeIndex) -> IdSet {
        self.layout.ranks_on(node.0)
    }

    pub fn ranks_at(&self, broker: BrokerRank) -> IdSet {
        self.node_at(broker).map(|node| self.ranks_of(node)).unwrap_or_default()
    }

    pub fn host_name(&self, node: NodeIndex) -> &str {
        self.hosts.get(node.0 as usize).map_or("?", String::as_str)
    }

    pub fn host_at(&self, broker: BrokerRank) -> &str {
        self.node_at(broker).map_or("?", |node| self.host_name(node))
    }
}

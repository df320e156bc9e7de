//! Where a program's ranks are to run, in mpirun's words: `--host`, `--map-by`, `--rank-by` and
//! `--bind-to`, which are also the hints of `MPI_Comm_spawn`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostSlots {
    pub name: String,
    /// `None` for as many as it has cores.
    pub slots: Option<u32>,
}

impl HostSlots {
    pub fn is_localhost(&self) -> bool {
        self.name.eq_ignore_ascii_case("localhost") || self.name == "127.0.0.1"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    /// The only hosts to use, in this order. Empty for any.
    pub hosts: Vec<HostSlots>,
    /// Hosts to use besides the job's own.
    pub added_hosts: Vec<HostSlots>,
    pub map_by: MapBy,
    /// `SPAN`: all nodes get about as many ranks.
    pub span: bool,
    /// `PE=n`.
    pub cores_per_rank: Option<u32>,
    pub oversubscribe: Option<bool>,
    pub rank_by: Option<RankBy>,
    pub bind_to: Option<BindTo>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum MapBy {
    /// Each node is filled before the next is begun.
    #[default]
    Slot,
    Node,
    /// As `Slot`, and within a node the ranks are shared out among these.
    Object(Object),
    /// `ppr`: so many ranks on each object, or on each node. A node has `objects_per_node` of them.
    PerResource {
        ranks: u32,
        object: Option<Object>,
        objects_per_node: u32,
    },
}

/// A part of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Object {
    Package,
    Numa,
    L3Cache,
    L2Cache,
    L1Cache,
    Core,
    HwThread,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RankBy {
    /// A node's ranks are consecutive, and take its objects in turn.
    Slot,
    /// An object's ranks are consecutive too.
    Fill,
    Node,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BindTo {
    None,
    Object(Object),
}

impl MapBy {
    pub fn per_node(ranks: u32) -> Self {
        Self::PerResource { ranks, object: None, objects_per_node: 1 }
    }

    pub fn is_per_resource(self) -> bool {
        matches!(self, Self::PerResource { .. })
    }

    /// What the ranks of one node are shared out among.
    pub fn object(self) -> Option<Object> {
        match self {
            Self::Object(object) => Some(object),
            Self::PerResource { object, .. } => object,
            Self::Slot | Self::Node => None,
        }
    }
}

impl Mapping {
    pub fn cores_per_rank(&self) -> u32 {
        self.cores_per_rank.unwrap_or(1)
    }

    /// Completes a `ppr`, given how many objects of a kind a node has.
    pub fn count_objects(&mut self, count: impl FnOnce(Object) -> u32) {
        if let MapBy::PerResource { object: Some(object), objects_per_node, .. } = &mut self.map_by
        {
            *objects_per_node = count(*object).max(1);
        }
    }

    pub fn names_hosts(&self) -> bool {
        !(self.hosts.is_empty() && self.added_hosts.is_empty())
    }

    /// Whether any cores will do, wherever they are.
    pub fn is_indifferent(&self) -> bool {
        !self.names_hosts()
            && matches!(self.map_by, MapBy::Slot | MapBy::Object(_))
            && !self.span
            && self.rank_by != Some(RankBy::Node)
    }
}

//! Where a program's ranks are to run, in mpirun's words: `--host`, `--map-by`, `--rank-by` and
//! `--bind-to`, which are also the hints of `MPI_Comm_spawn`.

use serde::{Deserialize, Serialize};

use crate::notation::IdSet;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostSlots {
    pub name: String,
    /// `None` for as many as it has cores.
    pub slots: Option<u32>,
    /// The most ranks that it takes, even if it may be oversubscribed.
    pub max_slots: Option<u32>,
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
    pub cpus_per_rank: Option<u32>,
    /// `HWTCPUS`: a CPU is a hardware thread, and not a core.
    pub uses_hwthreads: bool,
    pub oversubscribe: Option<bool>,
    pub rank_by: Option<RankBy>,
    pub bind_to: Option<BindTo>,
    /// `overload-allowed`: several ranks may be bound to the same CPU.
    pub overload: bool,
    /// The entries of `pe-list=`, as logical numbers. `ORDERED` gives each rank one of them.
    pub pe_list: Vec<IdSet>,
    pub ordered: bool,
    /// `NOLOCAL`: no rank runs on the launcher's node.
    pub no_local: bool,
    /// `FILE=`, the path of a rank file.
    pub file: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum MapBy {
    /// Each node is filled before the next is begun.
    #[default]
    Slot,
    Node,
    /// As `Slot`, and within a node the ranks are shared out among the objects of this kind.
    Object(Object),
    /// `ppr`: `ranks` ranks on each `object`, or with `None` on each node. A node has `objects_per_node`
    /// such objects.
    PerResource {
        ranks: u32,
        object: Option<Object>,
        objects_per_node: u32,
    },
    /// A node takes a rank for each entry of `pe_list`.
    PeList,
    RankFile,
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
    /// Ranks take the objects of all nodes in turn.
    Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BindTo {
    None,
    Object(Object),
}

/// The CPUs that a rank file gives a rank: the logical numbers of a package's, or of the node's.
#[derive(Clone, Debug, PartialEq)]
pub struct SlotList {
    pub package: Option<u32>,
    /// `None` for all of them.
    pub cpus: Option<IdSet>,
}

impl Object {
    pub const ALL: [Self; 7] = [
        Self::Package,
        Self::Numa,
        Self::L3Cache,
        Self::L2Cache,
        Self::L1Cache,
        Self::Core,
        Self::HwThread,
    ];

    /// mpirun's word for it.
    pub fn name(self) -> &'static str {
        ["package", "numa", "l3cache", "l2cache", "l1cache", "core", "hwthread"][self as usize]
    }
}

impl MapBy {
    pub fn per_node(ranks: u32) -> Self {
        Self::PerResource { ranks, object: None, objects_per_node: 1 }
    }

    pub fn is_per_resource(self) -> bool {
        matches!(self, Self::PerResource { .. })
    }

    /// The kind of object among which the ranks of one node are shared out.
    pub fn object(self) -> Option<Object> {
        match self {
            Self::Object(object) => Some(object),
            Self::PerResource { object, .. } => object,
            Self::Slot | Self::Node | Self::PeList | Self::RankFile => None,
        }
    }
}

impl Mapping {
    pub fn cpus_per_rank(&self) -> u32 {
        self.cpus_per_rank.unwrap_or(1)
    }

    /// The unit of `cpus_per_rank`: cores or hardware threads.
    pub fn cpu_kind(&self) -> Object {
        match self.uses_hwthreads || self.map_by.object() == Some(Object::HwThread) {
            true => Object::HwThread,
            false => Object::Core,
        }
    }

    pub fn bound_to(&self) -> Option<Object> {
        match self.bind_to? {
            BindTo::Object(kind) => Some(kind),
            BindTo::None => None,
        }
    }

    /// Fills in `objects_per_node` of a `ppr`. `count` gives the number of objects of a kind on a node.
    pub fn count_objects(&mut self, count: impl FnOnce(Object) -> u32) {
        if let MapBy::PerResource { object: Some(object), objects_per_node, .. } = &mut self.map_by
        {
            *objects_per_node = count(*object).max(1);
        }
    }

    pub fn names_hosts(&self) -> bool {
        !(self.hosts.is_empty() && self.added_hosts.is_empty())
    }

    /// Whether the mapping leaves open which nodes the ranks run on, so that any free cores will do.
    pub fn is_indifferent(&self) -> bool {
        !self.names_hosts()
            && matches!(self.map_by, MapBy::Slot | MapBy::Object(_))
            && !self.span
            && self.rank_by != Some(RankBy::Node)
    }
}

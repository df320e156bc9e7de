//! How many of a program's ranks each node gets.

use std::fmt;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::candidates::{Candidate, Directory};
use crate::job::{MapBy, Mapping, Object};
use crate::machine::{Binding, Cores};

/// PMIx numbers a node's ranks in 16 bits.
const MAX_RANKS_PER_NODE: u32 = 1 << 16;

/// One program's ranks on one node.
#[derive(Default)]
pub struct Share {
    /// The node's index among the candidates.
    pub place: usize,
    /// How many of the program's ranks the node has slots for.
    pub slots: u32,
    /// How many it takes at most, if it may be oversubscribed.
    max_slots: u32,
    pub ranks: u32,
    /// In the order of the ranks' numbers. Empty if the node's cores are not known.
    pub bindings: Rc<[Binding]>,
}

/// Why ranks do not fit. The two causes are kept apart so that the caller can suggest a remedy for each.
#[derive(Debug)]
pub enum Shortage {
    Slots(String),
    Cpus(String),
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Slots(text) | Self::Cpus(text)) = self;
        f.write_str(text)
    }
}

impl Share {
    pub fn of_one(place: usize, binding: Binding) -> Self {
        Self { place, ranks: 1, bindings: [binding].into(), ..Self::default() }
    }
}

/// An empty share for each node that a mapping may use. Unless the mapping names hosts, the nodes are in
/// order from the index `first` on.
pub fn for_usable_nodes(
    mapping: &Mapping,
    nodes: &[Candidate],
    directory: &Directory,
    first: usize,
) -> Vec<Share> {
    let (mut shares, mut seen) = (Vec::new(), vec![false; nodes.len()]);
    let mut add = |place: usize, slots: Option<u32>, max_slots: Option<u32>| {
        if !std::mem::replace(&mut seen[place], true) {
            let max_slots = max_slots.unwrap_or(u32::MAX);
            let slots = nodes[place].slots.min(slots.unwrap_or(u32::MAX)).min(max_slots);
            let slots = slots / slots_per_rank(mapping, &nodes[place]);
            shares.push(Share { place, slots, max_slots, ..Share::default() });
        }
    };
    for host in mapping.hosts.iter().chain(&mapping.added_hosts) {
        directory
            .places_of(&host.name)
            .iter()
            .for_each(|&place| add(place, host.slots, host.max_slots));
    }
    if mapping.hosts.is_empty() {
        (first..nodes.len())
            .chain(0..first.min(nodes.len()))
            .for_each(|place| add(place, None, None));
    }
    shares
}

pub fn slots_per_rank(mapping: &Mapping, node: &Candidate) -> u32 {
    if node.cores.is_some() { 1 } else { mapping.cpus_per_rank() }
}

/// How many ranks a `ppr` puts on a node.
pub fn per_node(mapping: &Mapping, node: &Candidate) -> Option<u32> {
    let MapBy::PerResource { ranks, object, objects_per_node } = mapping.map_by else {
        return None;
    };
    let counted = object.zip(node.cores.as_ref()).map(|(kind, cores)| cores.count(kind));
    Some(ranks.saturating_mul(counted.unwrap_or(objects_per_node)))
}

/// Binds ranks on one node after another, and keeps the last result: most nodes have the same cores and
/// number of ranks as the one before.
struct Binder<'a> {
    mapping: &'a Mapping,
    last: Option<((Cores, u32), Bound)>,
}

/// What is left of a node's cores, and the ranks that have taken the rest.
type Bound = (Cores, Rc<[Binding]>);

impl Binder<'_> {
    fn take(&mut self, cores: &Cores, count: u32) -> &Bound {
        self.last.take_if(|((before, asked), _)| (&*before, *asked) != (cores, count));
        let (_, result) = self.last.get_or_insert_with(|| {
            let mut left = cores.clone();
            let bindings = left.take(self.mapping, count).into();
            ((cores.clone(), count), (left, bindings))
        });
        result
    }
}

/// Gives the shares `wanted` ranks, and takes their CPUs from the nodes.
pub fn fill(
    shares: &mut [Share],
    wanted: u32,
    mapping: &Mapping,
    nodes: &mut [Candidate],
) -> Result<()> {
    let may_exceed_slots = mapping.oversubscribe == Some(true);
    for share in shares.iter_mut() {
        let most = if may_exceed_slots { share.max_slots } else { share.slots };
        let per_node = per_node(mapping, &nodes[share.place]);
        share.max_slots = most.min(per_node.unwrap_or(u32::MAX));
        share.slots = if per_node.is_some() { share.max_slots } else { share.slots };
    }
    ensure!(wanted <= room(shares), Shortage::Slots(lack_of_slots(wanted, room(shares), mapping)));

    let mut binder = Binder { mapping, last: None };
    for share in shares
        .iter_mut()
        .filter(|_| mapping.bound_to().is_some() || mapping.map_by == MapBy::PeList)
    {
        let Some(cores) = &nodes[share.place].cores else { continue };
        if let Some(kind) = mapping.bound_to().filter(|&kind| cores.count(kind) == 0) {
            bail!("{} has no {} to bind to", nodes[share.place].name(), kind.name());
        }
        let (_, bindings) =
            binder.take(cores, share.max_slots.min(wanted).min(MAX_RANKS_PER_NODE + 1));
        share.max_slots = bindings.len() as u32;
        share.slots = share.slots.min(share.max_slots);
    }
    ensure!(wanted <= room(shares), Shortage::Cpus(lack_of_cpus(wanted, room(shares), mapping)));

    let in_slots = shares.iter().map(|share| share.slots).fold(0, u32::saturating_add).min(wanted);
    let at_a_time = |share: &Share| match (mapping.map_by, &nodes[share.place].cores) {
        (MapBy::Object(kind), Some(cores)) if mapping.span => cores.count(kind).max(1),
        (MapBy::Node, _) => 1,
        (_, None) if mapping.span => 1,
        _ => u32::MAX,
    };
    deal(shares, in_slots, at_a_time, |share| share.slots);
    deal(shares, wanted - in_slots, |_| 1, |share| share.max_slots.min(MAX_RANKS_PER_NODE + 1));
    for share in shares.iter_mut().filter(|share| share.ranks > 0) {
        ensure!(
            share.ranks <= MAX_RANKS_PER_NODE,
            "PMIx cannot number more than {MAX_RANKS_PER_NODE} ranks on one node"
        );
        if let Some(cores) = &mut nodes[share.place].cores {
            (*cores, share.bindings) = binder.take(cores, share.ranks).clone();
        }
    }
    Ok(())
}

fn room(shares: &[Share]) -> u32 {
    shares.iter().map(|share| share.max_slots).fold(0, u32::saturating_add)
}

/// Deals out `count` ranks round-robin, `at_a_time` to each node that has fewer than its `limit`.
fn deal(
    shares: &mut [Share],
    mut count: u32,
    at_a_time: impl Fn(&Share) -> u32,
    limit: impl Fn(&Share) -> u32,
) {
    let mut open: Vec<_> = shares.iter_mut().collect();
    while count > 0 && !open.is_empty() {
        open.retain_mut(|share| {
            let added = at_a_time(share).min(count).min(limit(share).saturating_sub(share.ranks));
            (share.ranks, count) = (share.ranks + added, count - added);
            added > 0
        });
    }
}

fn described(wanted: u32, mapping: &Mapping) -> String {
    let mut text = format!("{wanted} rank{}", if wanted == 1 { "" } else { "s" });
    if let Some(cpus) = mapping.cpus_per_rank {
        text += &format!(" of {cpus} {}s", mapping.cpu_kind().name());
    }
    if let MapBy::PerResource { ranks, object, .. } = mapping.map_by {
        text += &format!(", {ranks} to a {},", object.map_or("node", Object::name));
    }
    text
}

fn lack_of_slots(wanted: u32, room: u32, mapping: &Mapping) -> String {
    let place = if mapping.hosts.is_empty() { "" } else { " on the hosts named" };
    format!("{} cannot fit, as there is room for {room}{place}", described(wanted, mapping))
}

fn lack_of_cpus(wanted: u32, room: u32, mapping: &Mapping) -> String {
    let rule = match mapping.map_by {
        MapBy::PeList => {
            " (a node takes one for each entry of the list between commas, all on CPUs that it has, and in one package unless they are ORDERED)"
        }
        _ if mapping.cpus_per_rank() > 1 => " within one package, or what they are mapped by",
        _ => "",
    };
    format!(
        "{} cannot be bound, as only {room} find CPUs of their own{rule}",
        described(wanted, mapping)
    )
}

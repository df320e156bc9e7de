//! Places a command line on an allocation, with mpirun's defaults where it is silent.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flux_pmix_core::job::{BindTo, MapBy, Mapping, Object, RankBy};
use flux_pmix_core::machine::{Cores, Machine, union};
use flux_pmix_core::notation::IdSet;
use flux_pmix_core::placement::{
    self, Candidate, Directory, Placement, Program, Shortage, UsedNode,
};
use flux_pmix_flux::formats::resource_request::{Pool, PoolNode};

use super::invocation::{Invocation, ProgramLine};

/// A node's topology, and the CPUs in it that are usable, whether busy or not.
#[derive(Clone)]
pub struct Hardware {
    pub machine: Arc<Machine>,
    pub cpus: IdSet,
}

pub struct Placed {
    /// For each program, its number of ranks and its mapping with every default filled in.
    pub programs: Vec<(u32, Mapping)>,
    pub placement: Placement,
    /// These two have an entry for each node of the pool.
    pub candidates: Vec<Candidate>,
    pub hardware: Vec<Hardware>,
}

impl Hardware {
    pub fn whole(machine: Machine) -> Self {
        let cpus = union(machine.objects.values().flatten());
        Self { machine: machine.into(), cpus }
    }
}

impl Placed {
    /// The CPUs of each rank of a node. Empty if none is bound.
    pub fn cpus_on(&self, node: &UsedNode) -> Vec<IdSet> {
        let is_any_bound = node.bindings().any(|binding| binding.cpus.is_some());
        let of_ranks = node.bindings().filter(|_| is_any_bound);
        of_ranks
            .map(|binding| binding.cpus.clone().unwrap_or_else(|| self.all_cpus_on(node)))
            .collect()
    }

    pub fn all_cpus_on(&self, node: &UsedNode) -> IdSet {
        self.candidates[node.place]
            .cores
            .as_ref()
            .map(|cores| cores.all().clone())
            .unwrap_or_default()
    }

    /// The logical numbers of the cores that the ranks of a node take.
    pub fn cores_on(&self, node: &UsedNode) -> IdSet {
        let taken = union(node.bindings().map(|binding| &binding.taken));
        self.hardware[node.place].machine.touched(Object::Core, &taken)
    }
}

/// `fetch` gives the hardware of the nodes at some indexes in the pool, which costs a message from
/// each. So a node is first assumed to be plain cores. Those that get ranks are fetched, and the
/// ranks are placed again, until every node with ranks is known.
pub fn place(
    invocation: &Invocation,
    pool: &Pool,
    mut fetch: impl FnMut(&[usize]) -> Result<Vec<Hardware>>,
) -> Result<Placed> {
    let mut hardware = map_runs(
        &pool.nodes,
        |a, b| a.resources.cores == b.resources.cores,
        |node| {
            Hardware::whole(Machine::flat(node.resources.cores.last().map_or(0, |last| last + 1)))
        },
    );
    let mut is_known = vec![false; hardware.len()];
    loop {
        let placed = place_on(invocation, pool, &hardware);
        let mut unknown: Vec<_> = match &placed {
            Ok(placed) => placed.placement.nodes.iter().map(|node| node.place).collect(),
            Err(_) => (0..hardware.len()).collect(),
        };
        unknown.retain(|&place| !std::mem::replace(&mut is_known[place], true));
        if unknown.is_empty() {
            return placed;
        }
        unknown.iter().zip(fetch(&unknown)?).for_each(|(&place, known)| hardware[place] = known);
    }
}

/// Like `map`, but neighbours that are alike share one result.
fn map_runs<T, U: Clone>(
    items: &[T],
    are_alike: impl FnMut(&T, &T) -> bool,
    map: impl Fn(&T) -> U,
) -> Vec<U> {
    items.chunk_by(are_alike).flat_map(|run| vec![map(&run[0]); run.len()]).collect()
}

fn place_on(invocation: &Invocation, pool: &Pool, hardware: &[Hardware]) -> Result<Placed> {
    let mut mappings: Vec<_> = invocation.programs.iter().map(with_policies).collect();
    let candidates = candidates(invocation, &mappings, pool, hardware)?;
    let count = |(line, mapping): (&ProgramLine, &Mapping)| match (line.ranks, mapping.map_by) {
        (Some(ranks), _) => ranks,
        (None, MapBy::RankFile) => invocation.rank_file.len() as u32,
        (None, _) => placement::default_count(mapping, &candidates),
    };
    let counts: Vec<u32> = invocation.programs.iter().zip(&mappings).map(count).collect();
    let size = counts
        .iter()
        .try_fold(0u32, |sum, &count| sum.checked_add(count))
        .context("there are too many ranks")?;
    let mut unbound = Vec::new();
    // Hydra goes round the hosts again when each has its `-ppn`.
    let wraps = invocation.ranks_per_host.is_some()
        && u64::from(size) > candidates.iter().map(|node| u64::from(node.slots)).sum();
    for mapping in &mut mappings {
        mapping.oversubscribe = mapping.oversubscribe.or(wraps.then_some(true));
        let is_given = mapping.bind_to.is_some();
        mapping.bind_to.get_or_insert(default_binding(mapping, size, &candidates));
        check(mapping, is_given)?;
        // Ranks that outnumber the CPUs run unbound, unless the user has asked that they get CPUs of
        // their own.
        let needs_cpus = is_given
            || mapping.cpus_per_rank() > 1 && mapping.oversubscribe != Some(true)
            || matches!(mapping.map_by, MapBy::PeList | MapBy::RankFile);
        let bind_to = if needs_cpus { mapping.bind_to } else { Some(BindTo::None) };
        unbound.push(Mapping { bind_to, ..mapping.clone() });
    }
    let attempt = |mappings: Vec<Mapping>| {
        let programs = counts.iter().zip(&mappings);
        let programs: Vec<_> = programs
            .map(|(&ranks, mapping)| Program { ranks, mapping, rank_file: &invocation.rank_file })
            .collect();
        let placement = on_idle_cores_first(&programs, &candidates)?;
        anyhow::Ok((counts.iter().copied().zip(mappings).collect(), placement))
    };
    let placed = attempt(mappings).or_else(|error| attempt(unbound).map_err(|_| error));
    let (programs, placement) = placed.map_err(|error| match error.downcast_ref() {
        Some(Shortage::Slots(_)) => anyhow!("{error}; ask for fewer, or add --oversubscribe"),
        Some(Shortage::Cpus(_)) => {
            anyhow!("{error}; ask for fewer, or see --bind-to in flux-pmix-mpiexec(1)")
        }
        None => error,
    })?;
    Ok(Placed { programs, placement, candidates, hardware: hardware.to_vec() })
}

/// Places ranks while other launches may be running: on the idle cores if those suffice, and else on
/// all cores, starting with the emptiest node.
fn on_idle_cores_first(programs: &[Program], candidates: &[Candidate]) -> Result<Placement> {
    let kind = programs.first().map_or(Object::Core, |program| program.mapping.cpu_kind());
    let idle_of = |node: &Candidate| {
        let cores = node.cores.as_ref().map(Cores::idle);
        let has_busy = cores != node.cores;
        let slots = cores
            .as_ref()
            .filter(|_| has_busy)
            .map_or(node.slots, |cores| cores.count_available(kind).min(node.slots));
        Candidate { slots, cores, names: node.names.clone() }
    };
    let idle: Vec<_> = candidates.iter().map(idle_of).collect();
    if idle == candidates {
        return placement::place(programs, candidates, 0);
    }
    // This comes first, so that what mpirun refuses is refused here too, whatever else is running.
    let emptiest = (0..idle.len()).rev().max_by_key(|&place| idle[place].slots).unwrap_or(0);
    let shared = placement::place(programs, candidates, emptiest)?;
    let has_cpus = |placement: &Placement| {
        placement.nodes.iter().all(|node| node.cpus <= idle[node.place].slots)
    };
    Ok(placement::place(programs, &idle, 0).ok().filter(has_cpus).unwrap_or(shared))
}

/// The pool's nodes with their slots. A host has the slots that the user gives it, even beyond its
/// cores. If every program names hosts, the other hosts have no slots.
fn candidates(
    invocation: &Invocation,
    mappings: &[Mapping],
    pool: &Pool,
    hardware: &[Hardware],
) -> Result<Vec<Candidate>> {
    let nodes: Vec<_> = pool.nodes.iter().zip(hardware).collect();
    let are_alike = |(a, of_a): &(&PoolNode, &Hardware), (b, of_b): &(&PoolNode, &Hardware)| {
        Arc::ptr_eq(&of_a.machine, &of_b.machine) && a.resources.cores == b.resources.cores
    };
    let cores = map_runs(&nodes, are_alike, |(node, Hardware { machine, cpus })| {
        Cores::new(machine, cpus, Some(&node.resources.cores))
    });
    let mut candidates = Vec::new();
    for ((node, hardware), cores) in nodes.into_iter().zip(cores) {
        let cpus = if invocation.counts_hwthreads { cores.count(Object::HwThread) } else { 0 };
        let slots = invocation.slots_per_node.unwrap_or(node.resources.cores.len().max(cpus));
        let cores = Some(cores.beside(hardware.machine.cpus_of_cores(&node.busy_cores)));
        candidates.push(Candidate { names: node.names(), slots, cores });
    }
    let (directory, mut given) = (Directory::of(&candidates), vec![None; candidates.len()]);
    for host in mappings.iter().flat_map(|mapping| &mapping.hosts) {
        let places = directory.places_of(&host.name);
        ensure!(
            !places.is_empty(),
            "{} is not one of the hosts that can be used here: {}",
            host.name,
            pool.host_list()
        );
        for &place in places {
            let slots = host.slots.unwrap_or(candidates[place].slots);
            given[place] = Some(slots.saturating_add(given[place].unwrap_or(0)));
        }
    }
    let only_named = mappings.iter().all(Mapping::names_hosts);
    for (candidate, given) in candidates.iter_mut().zip(given) {
        candidate.slots = given.unwrap_or(0).max(if only_named { 0 } else { candidate.slots });
        if candidate.slots > 0 {
            candidate.slots = invocation.ranks_per_host.unwrap_or(candidate.slots);
        }
    }
    Ok(candidates)
}

/// A program's mapping, with mpirun's defaults for `--map-by` and `--rank-by` filled in.
fn with_policies(line: &ProgramLine) -> Mapping {
    let mut mapping = line.mapping.clone();
    let has_several_cpus = mapping.cpus_per_rank() > 1;
    if !line.is_mapped {
        mapping.map_by = match mapping.bind_to {
            _ if has_several_cpus => MapBy::Slot,
            Some(BindTo::Object(object)) => MapBy::Object(object),
            Some(BindTo::None) => MapBy::Slot,
            None => MapBy::Object(mapping.cpu_kind()),
        };
    }
    mapping.uses_hwthreads |= mapping.cpu_kind() == Object::HwThread;
    mapping.rank_by.get_or_insert(match mapping.map_by {
        MapBy::Node => RankBy::Node,
        MapBy::Slot => RankBy::Slot,
        _ if mapping.span => RankBy::Span,
        MapBy::Object(_) => RankBy::Fill,
        MapBy::PerResource { .. } | MapBy::PeList | MapBy::RankFile => RankBy::Slot,
    });
    mapping
}

fn default_binding(mapping: &Mapping, size: u32, candidates: &[Candidate]) -> BindTo {
    let cpu = mapping.cpu_kind();
    let has_more_slots =
        |node: &Candidate| node.cores.as_ref().is_some_and(|cores| node.slots > cores.count(cpu));
    match mapping.map_by {
        _ if mapping.cpus_per_rank() > 1 || mapping.map_by == MapBy::RankFile => {
            BindTo::Object(cpu)
        }
        _ if mapping.oversubscribe == Some(true) => BindTo::None,
        MapBy::Slot if candidates.iter().any(has_more_slots) => BindTo::None,
        MapBy::PeList => BindTo::Object(cpu),
        _ if mapping.cpus_per_rank.is_some() => BindTo::Object(cpu),
        map_by => {
            BindTo::Object(map_by.object().unwrap_or(if size <= 2 { cpu } else { Object::Numa }))
        }
    }
}

/// Refuses the combinations that mpirun refuses. With `PE`, `--bind-to` also decides whether a CPU is
/// a core or a hardware thread, and `mapping` is changed to match.
fn check(mapping: &mut Mapping, is_binding_given: bool) -> Result<()> {
    let (mapped, cpus) = (mapping.map_by.object(), mapping.cpus_per_rank());
    if let MapBy::Object(object) = mapping.map_by {
        ensure!(
            cpus == 1 || object < mapping.cpu_kind(),
            "a {} cannot hold PE={cpus}; use --map-by slot:PE={cpus}",
            object.name()
        );
    }
    ensure!(
        mapped.is_some()
            || mapping.map_by == MapBy::RankFile
            || !matches!(mapping.rank_by, Some(RankBy::Fill | RankBy::Span)),
        "--rank-by fill or span, which SPAN implies, needs ranks that are mapped by a part of a node"
    );
    if let Some((mapped, bound)) = mapped.zip(mapping.bound_to()) {
        ensure!(
            mapped <= bound,
            "ranks that are mapped by {} cannot be bound to the larger {}",
            mapped.name(),
            bound.name()
        );
    }
    ensure!(
        mapping.map_by != MapBy::RankFile || mapping.file.is_some(),
        "--map-by rankfile needs :FILE=PATH"
    );
    ensure!(
        !is_binding_given
            || mapping.map_by != MapBy::PeList
            || mapping.bound_to() >= Some(Object::Core),
        "a pe-list binds ranks to the CPUs that it lists; leave --bind-to out"
    );
    if is_binding_given && (cpus > 1 || mapping.ordered) {
        match mapping.bound_to() {
            Some(cpu @ (Object::Core | Object::HwThread)) => {
                mapping.uses_hwthreads = cpu == Object::HwThread
            }
            _ => bail!(
                "with PE or ORDERED, ranks are bound to their own CPUs; use --bind-to core or hwthread, or leave it out"
            ),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;

//! Which of a node's CPUs each rank takes, and those that it is then bound to, as mpirun has it.
//!
//! A rank is mapped to a region: an object such as a package, or the whole node. It takes the first
//! CPUs there that no rank of its job has taken, and is bound to the objects that hold those.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::topology::Machine;
use crate::job::{MapBy, Mapping, Object, RankBy, SlotList};
use crate::notation::IdSet;

/// The part of one node that belongs to an allocation. The sets hold the kernel's numbers of hardware
/// threads.
#[derive(Clone, Debug, PartialEq)]
pub struct Cores {
    /// The objects of the machine in logical order, as far as they are the allocation's.
    objects: Arc<BTreeMap<Object, Vec<IdSet>>>,
    all: IdSet,
    /// The CPUs that the job which is being placed may still take.
    available: IdSet,
    /// The CPUs that other jobs have taken. They are chosen only after the idle ones.
    busy: IdSet,
}

/// One rank's place on its node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Binding {
    /// The number of the region that it is mapped to, and how many ranks were mapped there before it.
    pub region: u32,
    pub turn: u32,
    pub taken: IdSet,
    /// `None` if the rank is not to be bound.
    pub cpus: Option<IdSet>,
}

pub fn union<'a>(sets: impl IntoIterator<Item = &'a IdSet>) -> IdSet {
    let mut all = IdSet::default();
    sets.into_iter().for_each(|set| all.insert_all(set));
    all
}

fn is_within(part: &IdSet, whole: &IdSet) -> bool {
    part.iter().all(|cpu| whole.contains(cpu))
}

impl Cores {
    /// The allocation has the cores of the machine that are among `cpus`, and if it says which by their
    /// `logical` numbers, only those.
    pub fn new(machine: &Machine, cpus: &IdSet, logical: Option<&IdSet>) -> Self {
        let mut objects = machine.objects.clone();
        objects.entry(Object::Core).or_insert_with(|| cpus.iter().map(IdSet::one).collect());
        let own = logical.map(|cores| machine.cpus_of_cores(cores).intersection(cpus));
        // An instance may be configured with cores that its machine does not have.
        let all = own.filter(|own| !own.is_empty()).unwrap_or_else(|| cpus.clone());
        for of_one_kind in objects.values_mut() {
            of_one_kind.iter_mut().for_each(|object| *object = object.intersection(&all));
            of_one_kind.retain(|object| !object.is_empty());
        }
        // Extra memory, such as high-bandwidth memory, is a NUMA domain of its own that lists the CPUs of
        // one or more other domains. Such domains are dropped, so that no CPU counts twice.
        if let Some(domains) = objects.get_mut(&Object::Numa) {
            let listed = domains.clone();
            domains.retain(|it| !listed.iter().any(|other| other != it && is_within(other, it)));
            domains.dedup();
        }
        Self { objects: objects.into(), available: all.clone(), all, busy: IdSet::default() }
    }

    pub fn all(&self) -> &IdSet {
        &self.all
    }

    fn of_kind(&self, kind: Object) -> &[IdSet] {
        self.objects.get(&kind).map_or(&[], Vec::as_slice)
    }

    pub fn count(&self, kind: Object) -> u32 {
        self.of_kind(kind).len() as u32
    }

    /// How many objects of a kind are wholly available.
    pub fn count_available(&self, kind: Object) -> u32 {
        self.inside(kind, &self.available).count() as u32
    }

    /// The same node, with other jobs on the CPUs `busy`.
    pub fn beside(&self, busy: IdSet) -> Self {
        Self { busy, ..self.clone() }
    }

    /// The same node, where a job can take only what no other has.
    pub fn idle(&self) -> Self {
        Self { available: self.available.without(&self.busy), ..self.clone() }
    }

    fn inside<'a>(&'a self, kind: Object, cpus: &'a IdSet) -> impl Iterator<Item = &'a IdSet> {
        self.of_kind(kind).iter().filter(move |object| is_within(object, cpus))
    }

    /// The first CPUs of a kind that are available in a region, with the idle ones before the others.
    pub fn first_in(&self, region: &IdSet, kind: Object, count: u32) -> Vec<IdSet> {
        let available = region.intersection(&self.available);
        let of_state = |is_busy| {
            self.inside(kind, &available).filter(move |cpu| cpu.overlaps(&self.busy) == is_busy)
        };
        of_state(false).chain(of_state(true)).take(count as usize).cloned().collect()
    }

    /// Places up to `count` ranks of one program, and returns them in the order of their numbers.
    pub fn take(&mut self, mapping: &Mapping, count: u32) -> Vec<Binding> {
        let regions = mapping.map_by.object().map(|kind| self.of_kind(kind).to_vec());
        let regions = regions.filter(|regions| !regions.is_empty());
        let regions = regions.map_or(vec![None], |regions| regions.into_iter().map(Some).collect());
        let mut bindings = match mapping.map_by {
            MapBy::PeList => self.take_listed(mapping, count),
            MapBy::PerResource { ranks, .. } => self.fill_each(&regions, ranks, mapping, count),
            _ => self.take_in_turn(&regions, mapping, count),
        };
        match mapping.rank_by {
            None | Some(RankBy::Fill) => bindings.sort_by_key(|binding| binding.region),
            Some(RankBy::Span) => bindings.sort_by_key(|binding| (binding.turn, binding.region)),
            Some(RankBy::Slot | RankBy::Node) => {}
        }
        bindings
    }

    fn take_in_turn(
        &mut self,
        regions: &[Option<IdSet>],
        mapping: &Mapping,
        count: u32,
    ) -> Vec<Binding> {
        let (mut bindings, mut turn, mut had) = (Vec::new(), 0, None);
        let mut regions: Vec<_> = (0..).zip(regions).collect();
        regions
            .sort_by_key(|(_, cpus)| cpus.as_ref().is_some_and(|cpus| is_within(cpus, &self.busy)));
        while had.replace(bindings.len()) != Some(bindings.len()) {
            for &(region, cpus) in &regions {
                if bindings.len() < count as usize {
                    let binding = self.take_one(cpus.as_ref(), mapping);
                    bindings.extend(binding.map(|binding| Binding { region, turn, ..binding }));
                }
            }
            turn += 1;
        }
        bindings
    }

    /// A region that cannot hold all of its ranks gets none.
    fn fill_each(
        &mut self,
        regions: &[Option<IdSet>],
        each: u32,
        mapping: &Mapping,
        count: u32,
    ) -> Vec<Binding> {
        let (mut bindings, needed) = (Vec::new(), each.saturating_mul(mapping.cpus_per_rank()));
        for (region, cpus) in (0..).zip(regions) {
            let found =
                self.first_in(cpus.as_ref().unwrap_or(&self.all), mapping.cpu_kind(), needed);
            if mapping.bound_to().is_none() || found.len() == needed as usize {
                for turn in 0..each.min(count - bindings.len() as u32) {
                    let binding = self.take_one(cpus.as_ref(), mapping);
                    bindings.extend(binding.map(|binding| Binding { region, turn, ..binding }));
                }
            }
        }
        bindings
    }

    /// Places one rank. `None` if it is to be bound, and finds no CPUs. If no `region` is given, the CPUs
    /// of a bound rank are all from one package.
    fn take_one(&mut self, region: Option<&IdSet>, mapping: &Mapping) -> Option<Binding> {
        let (kind, needed) = (mapping.cpu_kind(), mapping.cpus_per_rank());
        let found = match (region, mapping.bound_to()) {
            (None, Some(_)) if needed > 1 && self.count(Object::Package) > 1 => {
                let packages = self.of_kind(Object::Package).iter();
                let fitting = packages
                    .map(|package| self.first_in(package, kind, needed))
                    .filter(|found| found.len() == needed as usize);
                fitting.min_by_key(|found| union(found).overlaps(&self.busy))?
            }
            _ => self.first_in(region.unwrap_or(&self.all), kind, needed),
        };
        let least = if mapping.overload && region.is_some() { 1 } else { needed };
        if mapping.bound_to().is_some() && found.len() < least as usize {
            return None;
        }
        let cpus = mapping.bound_to().map(|kind| {
            let holder = |cpu| self.of_kind(kind).iter().find(|it| it.overlaps(cpu)).unwrap_or(cpu);
            union(found.iter().map(holder))
        });
        let taken = union(&found);
        self.available.remove_all(&taken);
        if self.available.is_empty() && mapping.overload && needed == 1 {
            self.available = self.all.clone();
        }
        Some(Binding { taken, cpus, ..Binding::default() })
    }

    /// Each rank takes the first CPU of one entry of `pe-list`, and unless they are `ORDERED`, all are
    /// bound to the whole list, which has to be within a package.
    fn take_listed(&mut self, mapping: &Mapping, count: u32) -> Vec<Binding> {
        let kind = mapping.cpu_kind();
        let Some(listed) = self.numbered(&self.all, kind, &union(&mapping.pe_list)) else {
            return Vec::new();
        };
        let open = listed.intersection(&self.available);
        let room = self.inside(kind, &open).count() as u32 / mapping.cpus_per_rank();
        let is_in_package = self.of_kind(Object::Package).iter().any(|it| is_within(&open, it));
        if !(mapping.ordered || is_in_package) {
            return Vec::new();
        }
        let firsts = mapping
            .pe_list
            .iter()
            .filter_map(|entry| self.of_kind(kind).get(entry.first()? as usize));
        let bindings: Vec<_> = firsts
            .take(if mapping.overload { count } else { count.min(room) } as usize)
            .map(|cpu| {
                let cpus = Some(if mapping.ordered { cpu.clone() } else { open.clone() });
                Binding { taken: cpu.clone(), cpus, ..Binding::default() }
            })
            .collect();
        bindings.iter().for_each(|binding| self.available.remove_all(&binding.taken));
        bindings
    }

    /// The CPUs with these logical numbers in a region, if it has them all.
    fn numbered(&self, region: &IdSet, kind: Object, numbers: &IdSet) -> Option<IdSet> {
        let cpus: Vec<_> = self.inside(kind, region).collect();
        let named: Option<Vec<_>> =
            numbers.iter().map(|number| cpus.get(number as usize).copied()).collect();
        Some(union(named?))
    }

    /// Takes the CPUs that a line of a rank file gives a rank.
    pub fn take_slots(&mut self, lists: &[SlotList], mapping: &Mapping) -> Result<Binding> {
        let (mut taken, kind) = (IdSet::default(), mapping.cpu_kind());
        for SlotList { package, cpus } in lists {
            let region = match *package {
                Some(number) => self
                    .of_kind(Object::Package)
                    .get(number as usize)
                    .with_context(|| format!("there is no package {number}"))?,
                None => &self.all,
            };
            taken.insert_all(&match cpus {
                Some(numbers) => self.numbered(region, kind, numbers).with_context(|| {
                    format!("there is no {} {}", kind.name(), numbers.last().unwrap_or(0))
                })?,
                None => region.clone(),
            });
        }
        let is_bound = mapping.bound_to().is_some() && !taken.is_empty();
        ensure!(
            !is_bound || mapping.overload || is_within(&taken, &self.available),
            "another rank has its CPUs; to share them, add --bind-to {}:overload-allowed",
            kind.name()
        );
        self.available.remove_all(&taken);
        Ok(Binding { cpus: is_bound.then(|| taken.clone()), taken, ..Binding::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two packages of two cores of two threads. Each package has two kinds of memory.
    const TOPOLOGY: &str = r#"<topology><object type="NUMANode" cpuset="0xff"/>
        <object type="Package" cpuset="0x33"><object type="NUMANode" cpuset="0x33"/><object type="NUMANode" cpuset="0x33"/>
        <object type="Core" cpuset="0x11"/><object type="Core" cpuset="0x22"/></object>
        <object type="Package" cpuset="0xcc"><object type="NUMANode" cpuset="0xcc"/><object type="NUMANode" cpuset="0xcc"/>
        <object type="Core" cpuset="0x44"/><object type="Core" cpuset="0x88"/></object>
        </topology>"#;

    fn cores(logical: &str) -> Cores {
        Cores::new(
            &Machine::parse(TOPOLOGY).unwrap(),
            &IdSet::below(8),
            Some(&logical.parse().unwrap()),
        )
    }

    fn bound(mut cores: Cores, ranks: u32, map_by: &str, bind_to: &str) -> String {
        let mut mapping = Mapping::default();
        mapping.read_map_by(map_by).and(mapping.read_bind_to(bind_to)).unwrap();
        let bindings = cores.take(&mapping, ranks).into_iter();
        bindings.map(|binding| format!("[{}]", binding.cpus.unwrap_or_default())).collect()
    }

    #[test]
    fn on_part_of_a_node_objects_end_where_the_allocation_does() {
        assert_eq!(bound(cores("1-3"), 4, "package", "package"), "[1,5][2-3,6-7][2-3,6-7]");
        assert_eq!(bound(cores("1-3"), 2, "slot:PE=2", "core"), "[2-3,6-7]");
        assert_eq!(bound(cores("1-3"), 2, "pe-list=0,2:ordered", "core"), "[1,5][3,7]");
    }

    #[test]
    fn the_cores_of_other_jobs_are_taken_last() {
        let shared = cores("0-3").beside("0,4,2".parse().unwrap());
        assert_eq!(bound(shared.clone(), 3, "slot", "core"), "[1,5][3,7][0,4]");
        assert_eq!(bound(shared.idle(), 3, "slot", "core"), "[1,5][3,7]");
    }

    #[test]
    fn memory_without_cpus_of_its_own_gets_no_rank() {
        assert_eq!(bound(cores("0-3"), 9, "ppr:1:numa", "numa"), "[0-1,4-5][2-3,6-7]");
    }
}

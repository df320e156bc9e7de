//! Which of a node's cores each rank takes, and the CPUs that it is then bound to.

use std::collections::BTreeMap;

use super::topology::Machine;
use crate::model::{BindTo, IdSet, MapBy, Mapping, Object, RankBy};

/// The cores that an allocation has on this node.
pub struct Cores {
    /// The CPUs of each object of the machine, as far as they are the job's.
    objects: BTreeMap<Object, Vec<IdSet>>,
    /// How many ranks are on each core.
    load: Vec<u32>,
}

/// What one rank has taken.
#[derive(Debug)]
pub struct TakenCores {
    cores: Vec<usize>,
    /// `None` if the rank is not to be bound.
    pub cpus: Option<IdSet>,
}

impl Cores {
    /// The job has the cores of the machine that are among `cpus`, and if it says which by their
    /// `logical` numbers, only those.
    pub fn new(machine: &Machine, cpus: &IdSet, logical: Option<&IdSet>) -> Self {
        let mut objects = machine.objects.clone();
        let all_cores =
            objects.entry(Object::Core).or_insert_with(|| cpus.iter().map(IdSet::one).collect());
        let mut own = IdSet::default();
        for (number, core) in (0..).zip(all_cores) {
            if logical.is_none_or(|logical| logical.contains(number)) {
                own.insert_all(&core.intersection(cpus));
            }
        }
        // An instance may be configured with cores that its machine does not have.
        let own = if own.is_empty() { cpus } else { &own };
        for of_one_kind in objects.values_mut() {
            of_one_kind.iter_mut().for_each(|object| *object = object.intersection(own));
            of_one_kind.retain(|object| !object.is_empty());
        }
        let load = vec![0; objects.get(&Object::Core).map_or(0, Vec::len)];
        Self { objects, load }
    }

    fn of_kind(&self, kind: Object) -> &[IdSet] {
        self.objects.get(&kind).map_or(&[], Vec::as_slice)
    }

    pub fn count(&self, kind: Object) -> u32 {
        self.of_kind(kind).len() as u32
    }

    /// For a rank that runs already, on these CPUs.
    pub fn take_within(&mut self, cpus: &IdSet, count: u32) -> TakenCores {
        TakenCores { cores: self.take_least_loaded(count, Some(cpus)), cpus: None }
    }

    /// For the `nth` of the `total` ranks that its program has on this node.
    pub fn take(&mut self, mapping: &Mapping, nth: u32, total: u32) -> TakenCores {
        let region = mapping.map_by.object().filter(|&kind| kind < Object::Core).and_then(|kind| {
            let objects = self.of_kind(kind);
            objects
                .get(object_of(mapping, nth, total, objects.len().max(1) as u32) as usize)
                .cloned()
        });
        let cores = self.take_least_loaded(mapping.cores_per_rank(), region.as_ref());
        let mut cpus = IdSet::default();
        for &number in &cores {
            let core = &self.of_kind(Object::Core)[number];
            match mapping.bind_to {
                None | Some(BindTo::None) => {}
                Some(BindTo::Object(Object::HwThread)) => cpus.insert_all(
                    &core.nth((self.load[number] - 1) % core.len()).into_iter().collect(),
                ),
                Some(BindTo::Object(kind)) => {
                    let mut objects = self.of_kind(kind).iter();
                    cpus.insert_all(objects.find(|object| object.overlaps(core)).unwrap_or(core));
                }
            }
        }
        TakenCores { cores, cpus: (!cpus.is_empty()).then_some(cpus) }
    }

    fn take_least_loaded(&mut self, count: u32, preferred: Option<&IdSet>) -> Vec<usize> {
        let cores = self.of_kind(Object::Core);
        let mut numbers: Vec<_> = (0..cores.len()).collect();
        let is_elsewhere = |core: &IdSet| preferred.is_some_and(|cpus| !core.overlaps(cpus));
        numbers.sort_by_cached_key(|&number| (self.load[number], is_elsewhere(&cores[number])));
        numbers.truncate(count as usize);
        numbers.iter().for_each(|&number| self.load[number] += 1);
        numbers
    }

    pub fn give_back(&mut self, taken: TakenCores) {
        taken.cores.into_iter().for_each(|number| self.load[number] -= 1);
    }

    pub fn is_oversubscribed(&self) -> bool {
        self.load.iter().any(|&ranks| ranks > 1)
    }
}

/// Ranks are shared out among a node's objects, with any remainder on the first ones.
fn object_of(mapping: &Mapping, nth: u32, total: u32, objects: u32) -> u32 {
    let (each, fuller) = (total / objects, total % objects);
    match (mapping.map_by, mapping.rank_by) {
        (_, Some(RankBy::Slot)) => nth % objects,
        (MapBy::PerResource { ranks, .. }, _) => nth / ranks % objects,
        _ if nth < fuller * (each + 1) => nth / (each + 1),
        _ => (nth - fuller) / each.max(1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two packages of two cores of two threads.
    const TOPOLOGY: &str = r#"<topology>
        <object type="Package" cpuset="0x33"><object type="Core" cpuset="0x11"/><object type="Core" cpuset="0x22"/></object>
        <object type="Package" cpuset="0xcc"><object type="Core" cpuset="0x44"/><object type="Core" cpuset="0x88"/></object>
        </topology>"#;

    fn machine(logical: &str) -> Cores {
        Cores::new(
            &Machine::parse(TOPOLOGY).unwrap(),
            &IdSet::below(8),
            Some(&logical.parse().unwrap()),
        )
    }

    fn bound(cores: &mut Cores, ranks: u32, map_by: &str, rank_by: &str, bind_to: &str) -> String {
        let mut mapping = Mapping::default();
        mapping
            .read_map_by(map_by)
            .and(mapping.read_rank_by(rank_by))
            .and(mapping.read_bind_to(bind_to))
            .unwrap();
        let taken = (0..ranks).map(|nth| cores.take(&mapping, nth, ranks).cpus.unwrap_or_default());
        taken.map(|cpus| format!("[{cpus}]")).collect()
    }

    #[test]
    fn ranks_are_bound_as_mpirun_binds_them() {
        for (ranks, map_by, rank_by, bind_to, expected) in [
            (2, "core", "fill", "core", "[0,4][1,5]"),
            (2, "package", "fill", "core", "[0,4][2,6]"),
            (3, "package", "fill", "core", "[0,4][1,5][2,6]"),
            (3, "package", "slot", "hwthread", "[0][2][1]"),
            (2, "ppr:1:package", "fill", "package", "[0-1,4-5][2-3,6-7]"),
            (2, "slot:PE=2", "fill", "core", "[0-1,4-5][2-3,6-7]"),
            (1, "slot", "fill", "none", "[]"),
        ] {
            assert_eq!(bound(&mut machine("0-3"), ranks, map_by, rank_by, bind_to), expected);
        }
    }

    #[test]
    fn only_the_jobs_idle_cores_are_taken_and_they_come_back() {
        let mut cores = machine("1-3");
        let taken = cores.take_within(&"2,6".parse().unwrap(), 1);
        assert_eq!(bound(&mut cores, 2, "core", "fill", "core"), "[1,5][3,7]");
        cores.give_back(taken);
        assert_eq!(bound(&mut cores, 1, "core", "fill", "package"), "[2-3,6-7]");
        assert!(!cores.is_oversubscribed());
        bound(&mut cores, 1, "core", "fill", "core");
        assert!(cores.is_oversubscribed());
    }
}

//! The CPUs that each rank runs on.
//!
//! Under Flux the CPUs are read from each task. Without Flux, the launcher binds ranks as Flux would.

use anyhow::{Context, Result};

use super::topology::{Machine, parse_cpuset};
use crate::job::{Affinity, Object};
use crate::notation::IdSet;

impl Affinity {
    /// Reads the shell option `cpu-affinity`.
    pub fn parse(mut option: &str) -> Result<Self> {
        while let Some(rest) = option.strip_prefix("verbose") {
            option = rest.strip_prefix(',').unwrap_or(rest);
        }
        Ok(match (option, option.strip_prefix("map:")) {
            ("per-task", _) => Self::PerTask,
            (_, Some(map)) => {
                Self::Map(map.split_terminator(';').map(parse_cpuset).collect::<Result<_>>()?)
            }
            _ => Self::Inherited,
        })
    }

    /// The CPUs of each of `ranks` local ranks, on a node that has `cpus` of the machine.
    pub fn per_rank(&self, machine: &Machine, cpus: &IdSet, ranks: usize) -> Result<Vec<IdSet>> {
        let sets = match self {
            Self::Inherited => Vec::new(),
            Self::Map(sets) | Self::Planned(sets) => sets.clone(),
            Self::PerTask => {
                let cores = machine.objects.get(&Object::Core);
                let cores = cores.context("cpu-affinity=per-task needs libhwloc")?.iter();
                let own = cores.map(|core| core.intersection(cpus)).filter(|core| !core.is_empty());
                deal_out(&own.collect::<Vec<_>>(), ranks)
            }
        };
        let sets = if sets.is_empty() { vec![cpus.clone()] } else { sets };
        Ok(sets.into_iter().cycle().take(ranks).collect())
    }
}

/// Shares cores out in proportion to their CPUs, with the outcome of `hwloc_distrib`: a core too
/// small for a rank of its own goes to the rank before.
fn deal_out(cores: &[IdSet], ranks: usize) -> Vec<IdSet> {
    let total: usize = cores.iter().map(|core| core.len() as usize).sum();
    let mut sets: Vec<IdSet> = Vec::new();
    let mut dealt = 0;
    for core in cores {
        dealt += core.len() as usize;
        let due = (dealt * ranks).div_ceil(total);
        if sets.len() < due {
            sets.resize(due, core.clone());
        } else if let Some(last) = sets.last_mut() {
            last.insert_all(core);
        }
    }
    sets
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four cores of two threads, numbered as Linux does on x86.
    const TOPOLOGY: &str = r#"<!DOCTYPE topology SYSTEM "hwloc2.dtd"><topology>
        <object type="Core" cpuset="0x00000011"/><object type="Core" cpuset="0x00000022"/>
        <object type="Core" cpuset="0x00000044"/><object type="Core" cpuset="0x00000088"/>
        </topology>"#;

    fn bound(cpus: &str, option: &str, ranks: usize) -> String {
        let (machine, cpus) = (Machine::parse(TOPOLOGY).unwrap(), cpus.parse().unwrap());
        let sets = Affinity::parse(option).unwrap().per_rank(&machine, &cpus, ranks).unwrap();
        sets.iter().map(IdSet::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ranks_inherit_the_shells_cpus_by_default() {
        for option in ["", "on", "off", "dry-run,per-task"] {
            assert_eq!(bound("1,5", option, 2), "1,5 1,5");
        }
    }

    #[test]
    fn per_task_splits_the_allocated_cores() {
        assert_eq!(bound("0-7", "per-task", 2), "0-1,4-5 2-3,6-7");
        assert_eq!(bound("0-7", "verbose,per-task", 3), "0,4 1,5 2-3,6-7");
        assert_eq!(bound("2-3,6-7", "per-task", 3), "2,6 2,6 3,7");
    }

    #[test]
    fn a_map_is_reused_when_it_runs_out() {
        assert_eq!(bound("0-7", "map:0-1;0x30;0x1,,0x2", 4), "0-1 4-5 1,64 0-1");
    }
}

//! The CPUs that a process may run on.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use flux_pmix_core::notation::IdSet;
use nix::errno::Errno;
use nix::sched::CpuSet;

/// `cpus` as the kernel takes them.
pub fn cpu_set(cpus: &IdSet) -> Result<CpuSet> {
    let mut set = CpuSet::new();
    cpus.iter()
        .try_for_each(|cpu| set.set(cpu as usize))
        .context("cannot bind to a CPU of so high a number")?;
    Ok(set)
}

/// How many cores `cpus` touch, for a caller that has no hwloc topology at hand.
pub fn cores_on_this_machine(cpus: &IdSet) -> u32 {
    let file = |cpu| format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    cpus.iter().map(|cpu| fs::read_to_string(file(cpu)).ok()).collect::<BTreeSet<_>>().len() as u32
}

/// The CPUs that this process may run on, and its children will.
pub fn own_cpus() -> Result<IdSet> {
    cpus_of(0).context("sched_getaffinity")
}

pub fn cpus_of(pid: i32) -> nix::Result<IdSet> {
    // nix's set ends at 1024 CPUs, and Linux allows 8192.
    let mut words = [0 as libc::c_ulong; 16384 / libc::c_ulong::BITS as usize];
    // SAFETY: the call writes no more than the given size.
    Errno::result(unsafe {
        libc::sched_getaffinity(pid, size_of_val(&words), words.as_mut_ptr().cast())
    })?;
    let bits = libc::c_ulong::BITS;
    let in_use = (0..).zip(words).filter(|&(_, word)| word != 0);
    let cpus = |(index, word): (u32, libc::c_ulong)| {
        (0..bits).filter(move |bit| word >> bit & 1 == 1).map(move |bit| index * bits + bit)
    };
    Ok(in_use.flat_map(cpus).collect())
}

//! The CPUs that a process may run on.

use anyhow::{Context, Result};
use nix::errno::Errno;

use crate::model::IdSet;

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

//! Binds a rank to its CPUs, and to their memory.

use std::ffi::c_ulong;
use std::fs;

use anyhow::{Context, Result};
use flux_pmix_core::job::JobSpec;
use flux_pmix_core::notation::IdSet;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use super::cpus::cpu_set;

/// As many NUMA domains as Linux allows, with a bit for each.
type NumaMask = [c_ulong; 1024 / c_ulong::BITS as usize];

/// It is made before the fork, so that the child need only make system calls.
pub struct Binding {
    cpus: CpuSet,
    memory: Option<NumaMask>,
}

impl Binding {
    pub fn new(job: &JobSpec, cpus: &IdSet) -> Result<Self> {
        let memory = job.rules.binds_memory.then(|| numa_domains_of(cpus)).transpose();
        let memory = memory.with_context(|| format!("cannot find the memory of CPUs {cpus}"))?;
        Ok(Self { cpus: cpu_set(cpus)?, memory })
    }

    /// Binds this process.
    pub fn apply(&self) -> nix::Result<()> {
        sched_setaffinity(Pid::from_raw(0), &self.cpus)?;
        let Some(mask) = &self.memory else { return Ok(()) };
        let bits = 8 * size_of::<NumaMask>();
        // SAFETY: the kernel reads one bit less of the mask than it is told.
        let status = unsafe {
            libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, mask.as_ptr(), bits + 1)
        };
        Errno::result(status).map(drop)
    }
}

fn numa_domains_of(cpus: &IdSet) -> Result<NumaMask> {
    let list = |file: &str| -> Result<IdSet> {
        let text = fs::read_to_string(format!("/sys/devices/system/node/{file}"))?;
        text.trim().parse()
    };
    let mut mask = NumaMask::default();
    for domain in list("has_cpu")?.iter() {
        if !list(&format!("node{domain}/cpulist"))?.intersection(cpus).is_empty() {
            let word = mask.get_mut((domain / c_ulong::BITS) as usize);
            *word.context("a NUMA domain has too high a number")? |= 1 << (domain % c_ulong::BITS);
        }
    }
    Ok(mask)
}

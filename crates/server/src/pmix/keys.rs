//! The keys that ranks can read about their job.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;

use flux_pmix_core::job::{JobMap, JobSpec, NodeIndex, Object, Proc, Rank};
use flux_pmix_core::machine::{LocalPlacement, Machine};
use flux_pmix_core::notation::IdSet;
use flux_pmix_libpmix::sys::*;
use nix::unistd::{SysconfVar, sysconf};

use super::library::Library;
use super::quirks::Quirk;
use super::topology::Topology;
use super::values::infos::{Infos, to_pmix_proc};
use crate::rank::environment;

/// The most nodes that are described to a libpmix that answers `PMIx_Resolve_peers` without its host. The
/// time that it needs for the descriptions is quadratic in their number.
const MAX_DESCRIBED_NODES: u32 = 1024;

/// The keys of a job that has ranks here. `first_job` is the one that the host has started, after which the
/// server is named.
pub fn of_job(
    library: &Library,
    job: &JobSpec,
    first_job: &JobSpec,
    topology: Option<&Topology>,
    placement: &LocalPlacement,
    omits_remote_keys: bool,
) -> Infos {
    let mut infos = Infos::default();
    add_job(&mut infos, job);
    let machine = topology.map(|it| &*it.machine);
    let any_bound = placement.cpus.values().any(|cpus| is_bound(job, machine, cpus));
    infos.string(PMIX_BINDTO, if any_bound { "CORE" } else { "NONE" });
    infos
        .string(PMIX_SERVER_NSPACE, server_namespace(first_job))
        .rank(PMIX_SERVER_RANK, first_job.node.0);
    if let Some(topology) = topology {
        infos.string(PMIX_HWLOC_XML_V2, &topology.xml);
    }
    for (key, value) in &job.host_keys {
        infos.string(key, value);
    }
    add_apps(&mut infos, job);
    add_this_node(&mut infos, job, placement);
    add_local_ranks(&mut infos, job, machine, placement);
    if !omits_remote_keys {
        add_other_nodes(&mut infos, job);
        add_remote_ranks(&mut infos, job);
    } else {
        add_outline(&mut infos, job);
        if Quirk::ResolvesWithoutHost.affects(library.version)
            && job.map.nodes.len() <= MAX_DESCRIBED_NODES
        {
            add_other_nodes(&mut infos, job);
        }
    }
    infos
}

/// The keys of a job whose ranks another server serves. libpmix sends all of these along with each get.
pub fn of_remote_job(library: &Library, map: &JobMap, own: &JobSpec) -> Infos {
    let mut infos = Infos::default();
    infos.u32(PMIX_JOB_SIZE, map.size()).u32(PMIX_NUM_NODES, map.nodes.len());
    if map.nodes.len() <= MAX_DESCRIBED_NODES {
        infos.string(PMIX_NODE_LIST, map.hosts.join(","));
    }
    let neighbours = map.ranks_at(own.address().broker());
    if let Some(first) = neighbours.first()
        && !Quirk::KeepsOtherServersPeersFromRanks.affects(library.version)
    {
        infos.nested(PMIX_NODE_INFO_ARRAY, |infos| {
            infos
                .string(PMIX_HOSTNAME, own.host())
                .u32(PMIX_NODEID, own.node.0)
                .string(PMIX_LOCAL_PEERS, listed(&neighbours))
                .u32(PMIX_LOCAL_SIZE, neighbours.len())
                .rank(PMIX_LOCALLDR, first);
        });
    }
    infos
}

/// The ranks one by one, with commas, as PMIx's lists have no ranges.
fn listed(ranks: &IdSet) -> String {
    ranks.iter().map(|rank| rank.to_string()).collect::<Vec<_>>().join(",")
}

fn add_job(infos: &mut Infos, job: &JobSpec) {
    let (app_sizes, first_ranks) = environment::app_lists(job);
    // Open MPI's file I/O places its aggregators according to the mapping that is reported here.
    let round_robin = job.map.node_of(1).is_some_and(|node| node != NodeIndex(0))
        && job.map.ranks_of(NodeIndex(0)).len() > 1;
    infos
        .string(PMIX_JOBID, &job.label)
        .u32(PMIX_JOB_SIZE, job.map.size())
        .u32(PMIX_UNIV_SIZE, job.universe_size)
        .u32(PMIX_MAX_PROCS, job.universe_size)
        .u32(PMIX_NUM_NODES, job.map.nodes.len())
        .u32(PMIX_JOB_NUM_APPS, job.apps.len() as u32)
        .rank(PMIX_NPROC_OFFSET, 0)
        .string(PMIX_MAPBY, if round_robin { "BYNODE" } else { "BYSLOT" })
        .string(PMIX_RANKBY, if round_robin { "NODE" } else { "SLOT" })
        .flag(PMIX_HOSTNAME_KEEP_FQDN, false)
        .string(PMIX_TMPDIR, job.tmpdir.as_os_str().as_bytes())
        .string(PMIX_NSDIR, job.namespace_dir().as_os_str().as_bytes())
        .flag(PMIX_TDIR_RMCLEAN, true)
        .string(PMIX_CREDENTIAL, environment::transport_key(job))
        .string(c"OMPI_APP_SIZES", app_sizes)
        .string(c"OMPI_FIRST_RANKS", first_ranks);
    if let Some(mapping) = job.map.layout.process_mapping() {
        infos.string(PMIX_ANL_MAP, mapping);
    }
    add_parent(infos, job);
}

/// Open MPI asks for these as keys of the job, and MPICH as keys of its own rank.
fn add_parent(infos: &mut Infos, job: &JobSpec) {
    if let Some(origin) = &job.origin {
        infos.flag(PMIX_SPAWNED, true).proc(PMIX_PARENT_ID, origin.parent);
    }
}

/// The server's namespace must differ from the job's.
pub fn server_namespace(job: &JobSpec) -> String {
    format!("{}.servers", job.map.name)
}

fn add_apps(infos: &mut Infos, job: &JobSpec) {
    for (number, app) in (0..).zip(&job.apps) {
        infos.nested(PMIX_APP_INFO_ARRAY, |infos| {
            infos
                .u32(PMIX_APPNUM, number)
                .u32(PMIX_APP_SIZE, app.ranks.len())
                .rank(PMIX_APPLDR, app.ranks.first().unwrap_or(0))
                .string(PMIX_APP_ARGV, app.argv.join(" "))
                .string(PMIX_WDIR, &app.cwd);
            if let Some(name) = &app.pset {
                infos.string(PMIX_PSET_NAME, name);
            }
        });
    }
    // Users of the C plugin read this as a key of the job.
    if job.apps.len() == 1 {
        infos.u32(PMIX_APPNUM, 0);
    }
}

fn add_this_node(infos: &mut Infos, job: &JobSpec, placement: &LocalPlacement) {
    let ranks = job.local_ranks();
    let procs = ranks.iter().map(|rank| to_pmix_proc(Proc { job: job.map.name, rank }));
    infos.nested(PMIX_NODE_INFO_ARRAY, |infos| {
        add_node(infos, job, job.node);
        infos.procs(PMIX_LOCAL_PROCS, procs.collect());
        if let Some(bytes) = physical_memory() {
            infos.u64(PMIX_AVAIL_PHYS_MEMORY, bytes);
        }
        // Open MPI tests only for the key's presence.
        if placement.oversubscribed {
            infos.flag(PMIX_NODE_OVERSUBSCRIBED, true);
        }
    });
}

fn physical_memory() -> Option<u64> {
    let number = |name| u64::try_from(sysconf(name).ok()??).ok();
    number(SysconfVar::_PHYS_PAGES)?.checked_mul(number(SysconfVar::PAGE_SIZE)?)
}

fn add_other_nodes(infos: &mut Infos, job: &JobSpec) {
    for node in job.map.node_indexes().filter(|&node| node != job.node) {
        infos.nested(PMIX_NODE_INFO_ARRAY, |infos| add_node(infos, job, node));
    }
}

fn add_node(infos: &mut Infos, job: &JobSpec, node: NodeIndex) {
    let ranks = job.map.ranks_of(node);
    infos
        .string(PMIX_HOSTNAME, job.map.host_name(node))
        .string(PMIX_HOSTNAME_ALIASES, job.map.host_name(node))
        .u32(PMIX_NODEID, node.0)
        .string(PMIX_LOCAL_PEERS, listed(&ranks))
        .u32(PMIX_LOCAL_SIZE, ranks.len())
        .u32(PMIX_NODE_SIZE, ranks.len())
        .rank(PMIX_LOCALLDR, ranks.first().unwrap_or(0));
}

/// Open MPI takes a rank with a `PMIX_CPUSET` for one that is bound within a package.
fn is_bound(job: &JobSpec, machine: Option<&Machine>, cpus: &IdSet) -> bool {
    let is_confined = |machine: &Machine| {
        let threads = machine.objects.get(&Object::HwThread).map_or(0, Vec::len);
        machine.touched(Object::Package, cpus).len() <= 1 && (cpus.len() as usize) < threads
    };
    job.is_bound() || machine.is_some_and(is_confined)
}

fn add_local_ranks(
    infos: &mut Infos,
    job: &JobSpec,
    machine: Option<&Machine>,
    placement: &LocalPlacement,
) {
    let mut places = BTreeMap::new();
    let mut ranks_in_package = BTreeMap::new();
    for (local_rank, (&rank, cpus)) in (0..=u16::MAX).zip(&placement.cpus) {
        let place = places.entry(cpus).or_insert_with(|| {
            machine.map(|node| (node.touched(Object::Package, cpus), node.locality(cpus)))
        });
        infos.nested(PMIX_PROC_DATA, |infos| {
            let node_rank = local_rank.saturating_add(placement.first_node_rank);
            add_rank(infos, job, rank, job.node, [local_rank, node_rank]);
            infos.string(PMIX_PROCDIR, job.rank_dir(rank).as_os_str().as_bytes());
            if is_bound(job, machine, cpus) {
                infos.string(PMIX_CPUSET, cpus.to_string());
            }
            if let Some((packages, locality)) = place {
                let count = ranks_in_package.entry(packages.clone()).or_insert(0u16);
                infos.u16(PMIX_PACKAGE_RANK, *count);
                *count = count.saturating_add(1);
                if let Some(locality) = locality {
                    infos.string(PMIX_LOCALITY_STRING, &*locality);
                }
            }
        });
    }
}

fn add_remote_ranks(infos: &mut Infos, job: &JobSpec) {
    let mut lists = Vec::new();
    for node in job.map.node_indexes() {
        let ranks = job.map.ranks_of(node);
        lists.push(listed(&ranks));
        if node == job.node {
            continue;
        }
        for (local_rank, rank) in (0..=u16::MAX).zip(ranks.iter()) {
            infos.nested(PMIX_PROC_DATA, |infos| add_rank(infos, job, rank, node, [local_rank; 2]));
        }
    }
    infos.string(PMIX_NODE_MAP, job.map.hosts.join(",")).string(PMIX_PROC_MAP, lists.join(";"));
}

/// The few keys that a large job gets in place of those about each other node and its ranks.
fn add_outline(infos: &mut Infos, job: &JobSpec) {
    infos.string(PMIX_NODE_LIST, job.map.hosts.join(","));
    // See `Quirk::CrashesOnRankWithoutHost` and `Quirk::NeedsKeysOfLastRank`.
    for rank in [0, job.map.size() - 1] {
        if let Some(node) = job.map.node_of(rank)
            && node != job.node
        {
            let local_rank = job.map.ranks_of(node).position(rank).unwrap_or(0) as u16;
            infos.nested(PMIX_PROC_DATA, |infos| add_rank(infos, job, rank, node, [local_rank; 2]));
        }
    }
}

/// The keys that say where one rank runs. libpmix needs `PMIX_RANK` to be the first of them.
fn add_rank(
    infos: &mut Infos,
    job: &JobSpec,
    rank: Rank,
    node: NodeIndex,
    [local_rank, node_rank]: [u16; 2],
) {
    infos
        .rank(PMIX_RANK, rank)
        .rank(PMIX_GLOBAL_RANK, rank)
        .u32(PMIX_NODEID, node.0)
        .string(PMIX_HOSTNAME, job.map.host_name(node))
        .u16(PMIX_LOCAL_RANK, local_rank)
        .u16(PMIX_NODE_RANK, node_rank)
        .u32(PMIX_REINCARNATION, 0);
    add_parent(infos, job);
    if let Some((number, app)) = job.app_of(rank) {
        infos.u32(PMIX_APPNUM, number).rank(PMIX_APP_RANK, app.ranks.position(rank).unwrap_or(0));
        if let Some(name) = &app.pset {
            infos.string(PMIX_PSET_NAME, name);
        }
    }
}

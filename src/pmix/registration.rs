//! The keys that ranks can read about their job.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;

use super::Library;
use super::infos::Infos;
use super::sys::*;
use super::topology::Topology;
use crate::job::{IdSet, Job, Rank, environment};

pub fn keys(
    library: &Library,
    job: &Job,
    topology: Option<&Topology>,
    cpus: &BTreeMap<Rank, IdSet>,
) -> Infos {
    let mut infos = Infos::default();
    add_job(&mut infos, job);
    if let Some(topology) = topology {
        infos.string(PMIX_HWLOC_XML_V2, &topology.xml);
    }
    job.host_keys.iter().for_each(|(key, value)| _ = infos.string(key, value));
    add_apps(&mut infos, job);
    add_this_node(&mut infos, job);
    add_local_ranks(&mut infos, library, job, topology, cpus);
    if job.map.size() <= job.options.remote_keys_limit {
        add_other_nodes(&mut infos, job);
    } else {
        add_outline(&mut infos, job);
    }
    infos
}

/// PMIx's lists have no ranges.
fn listed(ranks: &IdSet) -> String {
    ranks.iter().map(|rank| rank.to_string()).collect::<Vec<_>>().join(",")
}

fn add_job(infos: &mut Infos, job: &Job) {
    let (app_sizes, first_ranks) = environment::app_lists(job);
    // Open MPI's file I/O places its aggregators by this.
    let round_robin = job.map.layout.node_of(1).is_some_and(|node| node != 0)
        && job.map.layout.ranks_on(0).len() > 1;
    infos
        .string(PMIX_JOBID, &job.label)
        .u32(PMIX_JOB_SIZE, job.map.size())
        .u32(PMIX_UNIV_SIZE, job.universe_size)
        .u32(PMIX_MAX_PROCS, job.universe_size)
        .u32(PMIX_NUM_NODES, job.map.nodes.len())
        .u32(PMIX_JOB_NUM_APPS, job.apps.len() as u32)
        .rank(PMIX_NPROC_OFFSET, 0)
        .string(PMIX_SERVER_NSPACE, server_namespace(job))
        .rank(PMIX_SERVER_RANK, job.index)
        .string(PMIX_MAPBY, if round_robin { "BYNODE" } else { "BYSLOT" })
        .string(PMIX_TMPDIR, job.tmpdir.as_os_str().as_bytes())
        .string(PMIX_NSDIR, job.namespace_dir().as_os_str().as_bytes())
        .flag(PMIX_TDIR_RMCLEAN, true)
        .string(PMIX_CREDENTIAL, environment::transport_key(job))
        .string(c"OMPI_APP_SIZES", app_sizes)
        .string(c"OMPI_FIRST_RANKS", first_ranks);
    if let Some((parent, _)) = job.parent {
        infos.flag(PMIX_SPAWNED, true).proc(PMIX_PARENT_ID, parent);
    }
}

/// It must differ from the job's own.
pub fn server_namespace(job: &Job) -> String {
    format!("{}.servers", job.map.name)
}

fn add_apps(infos: &mut Infos, job: &Job) {
    for (number, app) in (0..).zip(&job.apps) {
        infos.nested(PMIX_APP_INFO_ARRAY, |infos| {
            infos
                .u32(PMIX_APPNUM, number)
                .u32(PMIX_APP_SIZE, app.ranks.len())
                .rank(PMIX_APPLDR, app.ranks.first().unwrap_or(0))
                .string(PMIX_APP_ARGV, app.argv.join(" "))
                .string(PMIX_WDIR, &app.cwd);
        });
    }
    // Users of the C plugin read this as a key of the job.
    if job.apps.len() == 1 {
        infos.u32(PMIX_APPNUM, 0);
    }
}

fn add_this_node(infos: &mut Infos, job: &Job) {
    let ranks = job.local_ranks();
    infos.nested(PMIX_NODE_INFO_ARRAY, |infos| {
        infos
            .string(PMIX_HOSTNAME, job.host())
            .u32(PMIX_NODEID, job.index)
            .string(PMIX_LOCAL_PEERS, listed(&ranks))
            .u32(PMIX_LOCAL_SIZE, ranks.len())
            .u32(PMIX_NODE_SIZE, ranks.len())
            .rank(PMIX_LOCALLDR, ranks.first().unwrap_or(0));
        // Open MPI tests only for the key's presence.
        if job.oversubscribed {
            infos.flag(PMIX_NODE_OVERSUBSCRIBED, true);
        }
    });
}

fn add_local_ranks(
    infos: &mut Infos,
    library: &Library,
    job: &Job,
    topology: Option<&Topology>,
    cpus: &BTreeMap<Rank, IdSet>,
) {
    let mut localities = BTreeMap::new();
    let mut ranks_in_package = BTreeMap::new();
    for (local_rank, (&rank, cpus)) in (0..=u16::MAX).zip(cpus) {
        let locality = localities.entry(cpus).or_insert_with(|| topology?.locality(library, cpus));
        infos.nested(PMIX_PROC_DATA, |infos| {
            add_place(infos, job, rank, job.index, local_rank);
            infos
                .string(PMIX_PROCDIR, job.rank_dir(rank).as_os_str().as_bytes())
                .u32(PMIX_REINCARNATION, 0)
                .string(PMIX_CPUSET, cpus.to_string());
            if let Some(locality) = locality {
                let package = locality.split(':').find(|level| level.starts_with("SK"));
                let count = ranks_in_package.entry(package.map(str::to_owned)).or_insert(0u16);
                infos.u16(PMIX_PACKAGE_RANK, *count).string(PMIX_LOCALITY_STRING, locality);
                *count = count.saturating_add(1);
            }
        });
    }
}

fn add_other_nodes(infos: &mut Infos, job: &Job) {
    let mut lists = Vec::new();
    for node in 0..job.map.nodes.len() {
        let ranks = job.map.layout.ranks_on(node);
        lists.push(listed(&ranks));
        for (local_rank, rank) in (0..=u16::MAX).zip(ranks.iter()).filter(|_| node != job.index) {
            infos.nested(PMIX_PROC_DATA, |infos| add_place(infos, job, rank, node, local_rank));
        }
    }
    infos.string(PMIX_NODE_MAP, job.map.hosts.join(",")).string(PMIX_PROC_MAP, lists.join(";"));
}

/// What stands in for the other nodes in a large job.
fn add_outline(infos: &mut Infos, job: &Job) {
    infos.string(PMIX_NODE_LIST, job.map.hosts.join(","));
    // A rank's PMIx_Init fails if the job's last rank has no keys.
    let last = job.map.size() - 1;
    if let Some(node) = job.map.layout.node_of(last).filter(|&node| node != job.index) {
        infos
            .nested(PMIX_PROC_DATA, |infos| _ = infos.rank(PMIX_RANK, last).u32(PMIX_NODEID, node));
    }
}

/// libpmix wants the rank first.
fn add_place(infos: &mut Infos, job: &Job, rank: Rank, node: u32, local_rank: u16) {
    infos
        .rank(PMIX_RANK, rank)
        .rank(PMIX_GLOBAL_RANK, rank)
        .u32(PMIX_NODEID, node)
        .string(PMIX_HOSTNAME, job.map.host(node))
        .u16(PMIX_LOCAL_RANK, local_rank)
        .u16(PMIX_NODE_RANK, local_rank);
    if let Some((number, app)) = job.app_of(rank) {
        infos.u32(PMIX_APPNUM, number).rank(PMIX_APP_RANK, app.ranks.position(rank).unwrap_or(0));
    }
}

//! `PMIx_Query_info`, from ranks and tools, and the admission of tools. `PMIx_Resolve_nodes` and
//! `PMIx_Resolve_peers` arrive as queries too.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicU32, Ordering};

use flux_pmix_core::inspection::Command;
use flux_pmix_core::job::{Ending, Namespace, Proc};
use flux_pmix_core::notation::IdSet;
use flux_pmix_core::requests::{Client, ProcInfo, Query, QueryResults, Refusal, Reply, Request};
use flux_pmix_libpmix::fixed;
use flux_pmix_libpmix::sys::*;

use super::request::{check_required, submit};
use crate::pmix::completion::Completion;
use crate::pmix::guard::catch_panic;
use crate::pmix::sockets;
use crate::pmix::values::infos::{Infos, to_pmix_proc};
use crate::pmix::values::view::{self, View};

/// The headers of 4.2 lack these two.
const RESOLVE_NODES: &CStr = c"pmix.qry.node";
const RESOLVE_PEERS: &CStr = c"pmix.qry.peers";

const QUALIFIERS: [&CStr; 4] =
    [PMIX_PSET_NAME, PMIX_NSPACE, PMIX_HOSTNAME, PMIX_QUERY_REFRESH_CACHE];

/// A key that we answer.
enum Key {
    Namespaces,
    NamespaceInfo,
    JobSize,
    ServerUri(Option<String>),
    ProcTable,
    LocalProcTable,
    NumPsets,
    PsetNames,
    PsetMembers(String),
    Nodes,
    PeersOn(String),
}

impl Key {
    fn read(key: &CStr, qualifiers: View) -> Option<Self> {
        let text = |key| qualifiers.string(key).unwrap_or_default();
        let keys = [
            (PMIX_QUERY_NAMESPACES, Self::Namespaces),
            (PMIX_QUERY_NAMESPACE_INFO, Self::NamespaceInfo),
            (PMIX_JOB_SIZE, Self::JobSize),
            (PMIX_SERVER_URI, Self::ServerUri(qualifiers.string(PMIX_HOSTNAME))),
            (PMIX_QUERY_PROC_TABLE, Self::ProcTable),
            (PMIX_QUERY_LOCAL_PROC_TABLE, Self::LocalProcTable),
            (PMIX_QUERY_NUM_PSETS, Self::NumPsets),
            (PMIX_QUERY_PSET_NAMES, Self::PsetNames),
            (PMIX_QUERY_PSET_MEMBERSHIP, Self::PsetMembers(text(PMIX_PSET_NAME))),
            (RESOLVE_NODES, Self::Nodes),
            (RESOLVE_PEERS, Self::PeersOn(text(PMIX_HOSTNAME))),
        ];
        keys.into_iter().find(|(known, _)| *known == key).map(|(_, key)| key)
    }

    fn request(&self, qualifiers: View) -> Result<Request, Refusal> {
        let name = qualifiers.string(PMIX_NSPACE).filter(|name| !name.is_empty());
        let job = name.map(|name| name.parse()).transpose().map_err(|_| Refusal::NotFound);
        Ok(Request::Query(match self {
            Self::Namespaces
            | Self::NamespaceInfo
            | Self::NumPsets
            | Self::PsetNames
            | Self::PsetMembers(_) => Query::Namespaces,
            Self::ProcTable => Query::ProcTable { job: job?, this_node_only: false },
            Self::LocalProcTable => Query::ProcTable { job: job?, this_node_only: true },
            Self::JobSize => Query::JobSize(job?),
            Self::Nodes => Query::Nodes(job?),
            Self::PeersOn(host) => Query::Peers { job: job?, host: host.clone() },
            Self::ServerUri(host) => {
                let command = Command::ServerUri { host: host.clone() };
                return Ok(Request::Command { command, silent: IdSet::default() });
            }
        }))
    }

    fn describe(&self, results: &QueryResults, infos: &mut Infos) {
        let QueryResults { namespaces, psets, command_line, proc_table, job_size, nodes, peers } =
            results;
        match self {
            Self::NamespaceInfo => infos.nested(PMIX_QUERY_NAMESPACE_INFO, |jobs| {
                for (place, name) in namespaces.iter().enumerate() {
                    jobs.nested(PMIX_JOB_INFO_ARRAY, |job| {
                        job.string(PMIX_NSPACE, name.to_string());
                        if place == 0 {
                            job.string(PMIX_CMD_LINE, command_line);
                        }
                    });
                }
            }),
            Self::JobSize => infos.u32(PMIX_JOB_SIZE, *job_size),
            Self::ServerUri(_) => return,
            Self::Namespaces => {
                let names: Vec<_> = namespaces.iter().map(Namespace::to_string).collect();
                infos.string(PMIX_QUERY_NAMESPACES, names.join(","))
            }
            Self::ProcTable => add_proc_table(infos, PMIX_QUERY_PROC_TABLE, proc_table),
            Self::LocalProcTable => add_proc_table(infos, PMIX_QUERY_LOCAL_PROC_TABLE, proc_table),
            Self::NumPsets => infos.size(PMIX_QUERY_NUM_PSETS, psets.len()),
            Self::PsetNames => infos
                .string(PMIX_QUERY_PSET_NAMES, psets.keys().cloned().collect::<Vec<_>>().join(",")),
            Self::PsetMembers(name) => {
                let (Some(ranks), Some(&job)) = (psets.get(name), namespaces.first()) else {
                    return;
                };
                let members = ranks.iter().map(|rank| to_pmix_proc(Proc { job, rank }));
                infos.procs(PMIX_QUERY_PSET_MEMBERSHIP, members.collect())
            }
            Self::Nodes => infos.string(RESOLVE_NODES, nodes.join(",")),
            Self::PeersOn(_) => {
                infos.procs(RESOLVE_PEERS, peers.iter().map(|&peer| to_pmix_proc(peer)).collect())
            }
        };
    }
}

/// Answers the keys that it knows, with one process table at most.
pub unsafe extern "C" fn query(
    _: *mut pmix_proc_t,
    queries: *mut pmix_query_t,
    count: usize,
    callback: pmix_info_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call.
        let (request, keys) = match unsafe { read(view::slice(queries, count)) } {
            Ok((request, keys)) => (Ok(request), keys),
            Err(refusal) => (Err(refusal), Vec::new()),
        };
        let describe = move |reply, infos: &mut Infos| match reply {
            Reply::Query(results) => keys.iter().for_each(|key| key.describe(&results, infos)),
            Reply::ServerUri(uri) => _ = infos.string(PMIX_SERVER_URI, uri),
            _ => {}
        };
        // libpmix names its own server as the one that asks, so the hook on its sockets tells the real
        // client.
        let client = sockets::querying_rank().map_or(Client::Tool, Client::Rank);
        // SAFETY: the callback is this upcall's, and we return success.
        submit(client, unsafe { Completion::infos(callback, data, describe) }, || request)
    })
}

/// Turns the queries into one request to the protocol, and lists the keys that its results can answer.
///
/// # Safety
/// libpmix made `queries`.
unsafe fn read(queries: &[pmix_query_t]) -> Result<(Request, Vec<Key>), Refusal> {
    let simplest = Request::Query(Query::Namespaces);
    let (mut chosen, mut keys) = (simplest.clone(), Vec::new());
    for query in queries {
        // SAFETY: the caller's promise.
        let (names, qualifiers) =
            unsafe { (view::c_strings(query.keys), View::new(query.qualifiers, query.nqual)) };
        check_required("PMIx_Query_info", qualifiers, &QUALIFIERS)?;
        for key in names.into_iter().filter_map(|name| Key::read(name, qualifiers)) {
            let needed = key.request(qualifiers)?;
            if chosen == simplest {
                chosen = needed.clone();
            }
            if needed == chosen || needed == simplest {
                keys.push(key);
            }
        }
    }
    if keys.is_empty() { Err(Refusal::NotSupported) } else { Ok((chosen, keys)) }
}

fn add_proc_table<'a>(infos: &'a mut Infos, key: &CStr, table: &[ProcInfo]) -> &'a mut Infos {
    let rows = table.iter().map(|row| pmix_proc_info_t {
        proc_: to_pmix_proc(row.proc),
        hostname: infos.keep_string(row.host.as_bytes()),
        executable_name: infos.keep_string(row.program.as_bytes()),
        pid: row.pid,
        exit_code: row.ending.map_or(0, |ending| ending.status().into()),
        state: match row.ending {
            None if row.connected => PMIX_PROC_STATE_CONNECTED,
            None => PMIX_PROC_STATE_RUNNING,
            Some(Ending::Code(0)) => PMIX_PROC_STATE_TERMINATED,
            Some(Ending::Code(_)) => PMIX_PROC_STATE_TERM_NON_ZERO,
            Some(Ending::Signal(_) | Ending::OutOfMemory) => PMIX_PROC_STATE_ABORTED_BY_SIG,
        } as u8,
    });
    let rows = rows.collect();
    infos.array(key, PMIX_PROC_INFO, rows)
}

/// Admits a tool. The hook on the sockets has checked that it belongs to the job's owner.
pub unsafe extern "C" fn tool_connected(
    infos: *mut pmix_info_t,
    count: usize,
    callback: pmix_tool_connection_cbfunc_t,
    data: *mut c_void,
) {
    catch_panic((), || {
        static TOOLS: AtomicU32 = AtomicU32::new(0);
        // SAFETY: these are libpmix's arguments, valid for this call.
        let infos = unsafe { View::new(infos, count) };
        let made_up = || {
            format!("flux-tool-{}-{}", std::process::id(), TOOLS.fetch_add(1, Ordering::Relaxed))
        };
        let name = infos.string(PMIX_NSPACE).unwrap_or_else(made_up);
        let mut tool = pmix_proc_t {
            nspace: fixed(name.as_bytes()),
            rank: infos.number(PMIX_RANK).unwrap_or(0) as u32,
        };
        if let Some(callback) = callback {
            // SAFETY: the callback is this upcall's. It copies the name, and changes thread itself.
            unsafe { callback(SUCCESS, &mut tool, data) };
        }
    })
}

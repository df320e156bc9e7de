//! `PMIx_Resolve_nodes` and `PMIx_Resolve_peers`, which reach the host as queries from 5.0.7 on.

use std::collections::HashSet;
use std::ffi::CStr;

use crate::job::{JobMap, Proc, Refusal, Reply, Request};
use crate::pmix::infos::Infos;
use crate::pmix::sys::*;
use crate::pmix::view::View;

/// The headers of 4.2 lack these two.
const RESOLVE_NODES: &CStr = c"pmix.qry.node";
const RESOLVE_PEERS: &CStr = c"pmix.qry.peers";

pub enum Resolve {
    Nodes,
    PeersOn(String),
}

impl Resolve {
    pub fn asked_by(keys: &[String], qualifiers: View) -> Option<Self> {
        let [key] = keys else { return None };
        if key.as_bytes() == RESOLVE_PEERS.to_bytes() {
            Some(Self::PeersOn(qualifiers.string(PMIX_HOSTNAME)?))
        } else {
            (key.as_bytes() == RESOLVE_NODES.to_bytes()).then_some(Self::Nodes)
        }
    }

    pub fn request(qualifiers: View) -> Result<Request, Refusal> {
        let name = qualifiers.string(PMIX_NSPACE).filter(|name| !name.is_empty());
        let job = name.map(|name| name.parse()).transpose().map_err(|_| Refusal::NotFound)?;
        Ok(Request::Resolve(job))
    }

    pub fn describe(self, reply: Reply, results: &mut Infos) {
        let Reply::Resolved(jobs) = reply else { return };
        match self {
            Self::Nodes => {
                let mut seen = HashSet::new();
                let hosts = jobs.iter().flat_map(|job| &job.hosts).map(String::as_str);
                let hosts: Vec<_> = hosts.filter(|&host| seen.insert(host)).collect();
                results.string(RESOLVE_NODES, hosts.join(","));
            }
            Self::PeersOn(host) => {
                let peers = jobs.iter().flat_map(|job| peers_on(job, &host));
                results.procs(RESOLVE_PEERS, peers.collect());
            }
        }
    }
}

/// libpmix drops a host's domain, so its ranks may ask with it or without.
fn peers_on(job: &JobMap, host: &str) -> Vec<pmix_proc_t> {
    let is_short_for =
        |long: &str, short: &str| long.split_once('.').is_some_and(|(label, _)| label == short);
    let matches =
        |known: &String| known == host || is_short_for(known, host) || is_short_for(host, known);
    let Some(node) = job.hosts.iter().position(matches) else { return Vec::new() };
    let ranks = job.layout.ranks_on(node as u32);
    ranks.iter().map(|rank| Proc { job: job.name, rank }.into()).collect()
}

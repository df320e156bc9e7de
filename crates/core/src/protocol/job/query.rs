//! `PMIx_Query_info`, from tools and from `MPI_Session_get_num_psets`, and `PMIx_Resolve_peers` and
//! `PMIx_Resolve_nodes`, from MPICH's `MPI_Init`.
//!
//! A node answers most queries by itself. It gathers the process table from the job's nodes with
//! `AskProcTable`, which each branch answers with `ProcTable`. For the nodes or ranks of all jobs, it
//! sends `AskFamily` to its home.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use super::children::Children;
use super::health::LocalRanks;
use super::remote_jobs::RemoteJobs;
use crate::input::{Ticket, Time};
use crate::job::{Endpoint, JobMap, Namespace, Proc};
use crate::notation::IdSet;
use crate::protocol::engine::wire::{Message, messages};
use crate::protocol::engine::{Ask, Context, Gather, Gatherable, Gathered, Partial, Patience};
use crate::protocol::messages::AllocationMessage;
use crate::requests::{ProcInfo, Query, QueryResults, Refusal, Reply};

/// How long a query may take. Tools tend to ask just when a node has been lost or stopped.
pub const TIME_LIMIT: Duration = Duration::from_secs(10);
const PATIENCE: Patience = Patience::within(TIME_LIMIT);

messages! {
    QueryMessage of Query {
        1 => AskProcTable { ask: Ask },
        2 => ProcTable { partial: Partial<Vec<ProcInfo>> },
    }
}

impl Gatherable for Vec<ProcInfo> {
    type Question = ();

    fn merge(&mut self, other: Self) {
        self.extend(other);
    }

    fn ask(ask: Ask, (): ()) -> impl Message {
        QueryMessage::AskProcTable { ask }
    }

    fn partial(partial: Partial<Self>) -> impl Message {
        QueryMessage::ProcTable { partial }
    }
}

#[derive(Default)]
pub struct Queries {
    proc_tables: Gather<Vec<ProcInfo>>,
    /// The queries that wait for other nodes, with the rest of their results.
    pending: BTreeMap<Ticket, (Query, QueryResults)>,
}

impl Queries {
    pub fn begin(
        &mut self,
        cx: &mut Context,
        children: &Children,
        remote: &RemoteJobs,
        ticket: Ticket,
        query: Query,
    ) -> Result<(), Refusal> {
        let map = cx.map_of(query.job().unwrap_or(cx.job.name))?.clone();
        let mut results = QueryResults {
            namespaces: namespaces(cx, children, remote),
            command_line: cx.spec.apps.first().map(|app| app.argv.join(" ")).unwrap_or_default(),
            job_size: map.size(),
            ..QueryResults::default()
        };
        for (name, app) in cx.spec.apps.iter().filter_map(|app| Some((app.pset.clone()?, app))) {
            results.psets.entry(name).or_default().insert_all(&app.ranks);
        }
        self.pending.insert(ticket, (query.clone(), results));
        match query {
            Query::Nodes(None) | Query::Peers { job: None, .. } => {
                cx.send(cx.home(), AllocationMessage::AskFamily { ticket })
            }
            Query::ProcTable { this_node_only, .. } => {
                let brokers = if this_node_only {
                    map.nodes.intersection(&IdSet::one(cx.me.node))
                } else {
                    cx.brokers_with_survivors(&map, &map.all_ranks())
                };
                self.proc_tables.begin(cx, ticket, map.key(), brokers, (), PATIENCE);
                self.answer_gathered(cx);
            }
            _ => self.answer_from(cx, ticket, &[map]),
        }
        Ok(())
    }

    /// Answers a query from the home's list of jobs. The asker's own job is added, as the home may not
    /// have heard yet that it has started.
    pub fn on_family(&mut self, cx: &mut Context, ticket: Ticket, mut maps: Vec<Arc<JobMap>>) {
        maps.push(cx.job.clone());
        maps.sort_by_key(|map| map.name);
        maps.dedup_by_key(|map| map.name);
        self.answer_from(cx, ticket, &maps);
    }

    fn answer_from(&mut self, cx: &mut Context, ticket: Ticket, jobs: &[Arc<JobMap>]) {
        let Some((query, mut results)) = self.pending.remove(&ticket) else { return };
        match query {
            Query::Nodes(_) => results.nodes = nodes_of(jobs),
            Query::Peers { host, .. } => results.peers = peers_on(&host, jobs, &cx.job),
            Query::Namespaces | Query::ProcTable { .. } | Query::JobSize(_) => {}
        }
        cx.answer(ticket, Ok(Reply::Query(results)));
    }

    pub fn on_message(
        &mut self,
        cx: &mut Context,
        ranks: &LocalRanks,
        from: Endpoint,
        message: QueryMessage,
    ) {
        match message {
            QueryMessage::AskProcTable { ask } => {
                self.proc_tables.on_ask(cx, from, ask, (), ranks.proc_table(cx));
            }
            QueryMessage::ProcTable { partial } => self.proc_tables.on_partial(cx, from, partial),
        }
        self.answer_gathered(cx);
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        self.proc_tables.on_timers(cx);
        self.answer_gathered(cx);
    }

    /// Answers the queries whose process tables are in. If a node was silent, the query times out, as an
    /// incomplete table would mislead.
    fn answer_gathered(&mut self, cx: &mut Context) {
        while let Some(Gathered { number: ticket, answer: mut proc_table, silent }) =
            self.proc_tables.next_result()
        {
            let Some((_, results)) = self.pending.remove(&ticket) else { continue };
            proc_table.sort_by_key(|row| row.proc);
            let reply = Reply::Query(QueryResults { proc_table, ..results });
            cx.answer(ticket, if silent.is_empty() { Ok(reply) } else { Err(Refusal::Timeout) });
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        if self.pending.remove(&ticket).is_some() {
            self.proc_tables.abandon(ticket);
            cx.answer(ticket, Err(Refusal::Timeout));
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.proc_tables.deadline()
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty() && self.proc_tables.is_idle()
    }
}

/// This job first, then the running ones that local ranks have spawned or connected to.
fn namespaces(cx: &Context, children: &Children, remote: &RemoteJobs) -> Vec<Namespace> {
    let connected = remote.connected(cx).map(|job| job.name);
    let mut others: Vec<_> = children.maps().map(|(name, _)| name).chain(connected).collect();
    others.sort();
    others.dedup();
    [cx.job.name].into_iter().chain(others).collect()
}

/// The host names of the jobs' nodes, each node once. If brokers share a machine, jobs may have different
/// names for one node, and the first job's name is used.
fn nodes_of(jobs: &[Arc<JobMap>]) -> Vec<String> {
    let (nodes, mut seen) =
        (jobs.iter().flat_map(|job| job.nodes.iter().zip(&job.hosts)), HashSet::new());
    nodes.filter(|&(broker, _)| seen.insert(broker)).map(|(_, host)| host.clone()).collect()
}

/// The ranks of `jobs` on a host. If the caller names no host, libpmix fills in its own host name, which
/// is the `asker`'s name for this node, so that job's names are tried first. libpmix drops a host's
/// domain, so a name matches with or without one.
fn peers_on(host: &str, jobs: &[Arc<JobMap>], asker: &Arc<JobMap>) -> Vec<Proc> {
    let is_short_for =
        |long: &str, short: &str| long.split_once('.').is_some_and(|(label, _)| label == short);
    let matches =
        |known: &str| known == host || is_short_for(known, host) || is_short_for(host, known);
    let own_first = jobs.iter().filter(|&job| job.name == asker.name).chain(jobs).chain([asker]);
    let broker = { own_first }.find_map(|job| job.broker_of(job.node_named(matches)?));
    let ranks_of = |job: &Arc<JobMap>| {
        let ranks = broker.map(|broker| job.ranks_at(broker)).unwrap_or_default();
        ranks.iter().map(|rank| Proc { job: job.name, rank }).collect::<Vec<_>>()
    };
    jobs.iter().flat_map(ranks_of).collect()
}

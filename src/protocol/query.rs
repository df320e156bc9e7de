//! `PMIx_Query_info`, from tools and from `MPI_Session_get_num_psets`, and `PMIx_Resolve_peers` and
//! `PMIx_Resolve_nodes`, from MPICH's `MPI_Init`.
//!
//! A node knows all but the process table by itself. It gathers that from the job's nodes with
//! `AskProcTable`, which each branch answers with `ProcTable`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::engine::context::Context;
use super::engine::gather::{Ask, Gather, Gatherable, Gathered, Partial};
use super::engine::io::{Ticket, Time};
use super::engine::wire::{Message, messages};
use super::health::LocalRanks;
use super::jobs::Jobs;
use crate::job::query::{ProcInfo, ProcTableQuery, Query, QueryResults};
use crate::job::{App, Endpoint, IdSet, Namespace, Refusal, Reply};

/// A node may have been lost or stopped, which is when tools ask.
pub const TIME_LIMIT: Duration = Duration::from_secs(10);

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

pub struct Queries {
    apps: Vec<App>,
    proc_tables: Gather<Vec<ProcInfo>>,
    /// The rest of the results of the queries whose table is being gathered.
    pending: BTreeMap<Ticket, QueryResults>,
}

impl Queries {
    pub fn new(apps: Vec<App>) -> Self {
        Self { apps, proc_tables: Gather::default(), pending: BTreeMap::new() }
    }

    pub fn begin(
        &mut self,
        cx: &mut Context,
        jobs: &Jobs,
        ticket: Ticket,
        query: Query,
    ) -> Result<(), Refusal> {
        let mut results = QueryResults { namespaces: namespaces(cx, jobs), ..Default::default() };
        for (name, app) in self.apps.iter().filter_map(|app| Some((app.pset()?, app))) {
            results.psets.entry(name.clone()).or_default().insert_all(&app.ranks);
        }
        results.command_line = self.apps.first().map(|app| app.argv.join(" ")).unwrap_or_default();
        match query {
            Query::Namespaces => {}
            Query::JobMaps(Some(job)) => results.job_maps.push(cx.map_of(job)?.clone()),
            Query::JobMaps(None) => {
                results.job_maps.extend([&cx.job].into_iter().chain(jobs.connected(cx)).cloned())
            }
            Query::ProcTable(ProcTableQuery { job, this_node_only }) => {
                let map = cx.map_of(job.unwrap_or(cx.job.name))?;
                let brokers = if this_node_only {
                    map.nodes.intersection(&IdSet::one(cx.me.node))
                } else {
                    cx.brokers_with_survivors(map, &map.all_ranks())
                };
                self.pending.insert(ticket, results);
                self.proc_tables.begin(cx, ticket, map.key(), brokers, TIME_LIMIT);
                self.answer_gathered(cx);
                return Ok(());
            }
        }
        cx.answer(ticket, Ok(Reply::Query(results)));
        Ok(())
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
                let rows = ranks.proc_table(cx, &self.apps);
                self.proc_tables.on_ask(cx, from, ask, rows);
            }
            QueryMessage::ProcTable { partial } => self.proc_tables.on_partial(cx, from, partial),
        }
        self.answer_gathered(cx);
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        self.proc_tables.on_timers(cx);
        self.answer_gathered(cx);
    }

    /// A table that lacks a node's rows would be a wrong one.
    fn answer_gathered(&mut self, cx: &mut Context) {
        while let Some(Gathered { number: ticket, answer: mut proc_table, silent }) =
            self.proc_tables.next_result()
        {
            let Some(results) = self.pending.remove(&ticket) else { continue };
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
fn namespaces(cx: &Context, jobs: &Jobs) -> Vec<Namespace> {
    let mut others: Vec<_> =
        jobs.children().chain(jobs.connected(cx).map(|job| job.name)).collect();
    others.sort();
    others.dedup();
    [cx.job.name].into_iter().chain(others).collect()
}

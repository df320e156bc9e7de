//! The process table, gathered from the nodes when someone asks for it.

use std::collections::HashMap;
use std::time::Duration;

use super::Ticket;
use super::context::Context;
use super::message::Message;
use super::timers::Timer;
use crate::job::directory::Process;
use crate::job::{IdSet, Namespace, Refusal, Reply, Table};

/// A node may have been lost or stopped, which is when tools ask.
const LIMIT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Censuses(HashMap<Ticket, Census>);

struct Census {
    jobs: Vec<Namespace>,
    processes: Vec<Process>,
    unanswered: IdSet,
}

impl Censuses {
    /// `jobs` are the namespaces that this node knows to be running.
    pub fn begin(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        jobs: Vec<Namespace>,
        table: Option<Table>,
    ) -> Result<(), Refusal> {
        let mut census = Census { jobs, processes: Vec::new(), unanswered: IdSet::default() };
        if let Some(Table { job, this_node_only }) = table {
            let map = cx.map_of(job.unwrap_or(cx.job.name))?.clone();
            census.unanswered = cx.nodes_with_survivors(&map, &map.all_ranks());
            if this_node_only {
                census.unanswered = map.nodes.intersection(&IdSet::one(cx.me.node));
            }
            let nodes = census.unanswered.iter().map(|node| map.address(node)).collect();
            cx.send_to_all(nodes, Message::Count(ticket));
            cx.after(LIMIT, Timer::Census(ticket));
        }
        self.0.insert(ticket, census);
        self.answer_if_complete(cx, ticket);
        Ok(())
    }

    pub fn counted(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        node: u32,
        processes: Vec<Process>,
    ) {
        if let Some(census) = self.0.get_mut(&ticket) {
            census.unanswered.remove(node);
            census.processes.extend(processes);
            self.answer_if_complete(cx, ticket);
        }
    }

    pub fn awaits(&self, ticket: Ticket) -> bool {
        self.0.contains_key(&ticket)
    }

    pub fn is_idle(&self) -> bool {
        self.0.is_empty()
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        if self.0.remove(&ticket).is_some() {
            cx.answer(ticket, Err(Refusal::Timeout));
        }
    }

    fn answer_if_complete(&mut self, cx: &mut Context, ticket: Ticket) {
        if self.0.get(&ticket).is_some_and(|census| census.unanswered.is_empty())
            && let Some(Census { jobs, mut processes, .. }) = self.0.remove(&ticket)
        {
            processes.sort_by_key(|process| process.proc);
            cx.answer(ticket, Ok(Reply::Survey { jobs, processes }));
        }
    }
}

//! The released forms of three requests, which users of the crate may still make.

use std::collections::BTreeSet;

use super::engine::io::{Effect, Ticket};
use crate::job::query::Query;
use crate::job::spawn::Directives;
use crate::job::{Reply, Request};

#[derive(Default)]
pub struct ReleasedForms {
    surveys: BTreeSet<Ticket>,
    has_seen_spawn: bool,
}

impl ReleasedForms {
    /// The request as the features know it.
    pub fn request(&mut self, ticket: Ticket, request: Request) -> Request {
        match request {
            Request::Introduce(job) => Request::JobInfo { job, timeout: None },
            Request::Survey(table) => {
                self.surveys.insert(ticket);
                Request::Query(table.map_or(Query::Namespaces, Query::ProcTable))
            }
            Request::Spawn(spawn) => {
                self.has_seen_spawn = true;
                let directives = Directives::of_hosts(&spawn);
                Request::DirectedSpawn(spawn, directives)
            }
            request => request,
        }
    }

    /// The effect as the caller expects it.
    pub fn effect(&mut self, effect: Effect) -> Effect {
        match effect {
            Effect::Answer(ticket, answer) if self.surveys.remove(&ticket) => {
                Effect::Answer(ticket, answer.map(as_survey))
            }
            Effect::Submit(job) if self.has_seen_spawn => {
                let hosts = job.host_names();
                Effect::Spawn(job.origin, hosts)
            }
            Effect::Withdraw(job) if self.has_seen_spawn => Effect::Cancel(job),
            effect => effect,
        }
    }
}

fn as_survey(reply: Reply) -> Reply {
    match reply {
        Reply::Query(results) => {
            Reply::Survey { jobs: results.namespaces, processes: results.proc_table }
        }
        reply => reply,
    }
}

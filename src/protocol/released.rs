//! The released forms of two requests, which users of the crate may still make.

use std::collections::BTreeSet;

use super::engine::io::Ticket;
use crate::job::query::Query;
use crate::job::{Answer, Reply, Request};

#[derive(Default)]
pub struct ReleasedForms {
    surveys: BTreeSet<Ticket>,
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
            request => request,
        }
    }

    /// The answer as its asker expects it.
    pub fn answer(&mut self, ticket: Ticket, answer: Answer) -> Answer {
        match (self.surveys.remove(&ticket), answer) {
            (true, Ok(Reply::Query(results))) => {
                Ok(Reply::Survey { jobs: results.namespaces, processes: results.proc_table })
            }
            (_, answer) => answer,
        }
    }
}

//! Which of this node's cores its ranks are on, whichever job they belong to.

use std::collections::BTreeMap;

use anyhow::Result;

use super::host::Host;
use crate::job::mapping::{Mapping, Object};
use crate::job::{Binding, IdSet, Job, Level, Proc};
use crate::launch::cores::{Cores, Seat};
use crate::pmix::Server;

pub struct Seating {
    pub cores: Cores,
    seats: BTreeMap<Proc, Seat>,
}

impl Seating {
    /// `logical` numbers the job's cores, if the host knows them so.
    pub fn new(server: &Server, job: &Job, logical: Option<&IdSet>) -> Result<Self> {
        let cores = Cores::new(server.topology(), &job.binding.cpus, logical)?;
        Ok(Self { cores, seats: BTreeMap::new() })
    }

    /// For ranks that the host has started where it saw fit.
    pub fn add_running(&mut self, server: &Server, job: &Job, ranks: &IdSet, cores_per_rank: u32) {
        let each = cores_per_rank
            .min(self.cores.count(Object::Core) / job.local_ranks().len().max(1))
            .max(1);
        for rank in ranks.iter() {
            let seat = self.cores.take_within(server.cpus(rank).unwrap_or(&job.binding.cpus), each);
            self.seats.insert(Proc { job: job.map.name, rank }, seat);
        }
    }

    /// Seats the local ranks by their programs' mappings, and returns the binding that results.
    pub fn add(&mut self, job: &Job, mappings: &[Mapping]) -> Binding {
        let local = job.local_ranks();
        let proc = |rank| Proc { job: job.map.name, rank };
        for (app, mapping) in job.apps.iter().zip(mappings) {
            let ranks = app.ranks.intersection(&local);
            for (nth, rank) in (0..).zip(ranks.iter()) {
                self.seats.insert(proc(rank), self.cores.take(mapping, nth, ranks.len()));
            }
        }
        let cpus: Vec<_> = local.iter().map(|rank| self.cpus(proc(rank))).collect();
        job.binding.to_each(&cpus)
    }

    /// `None` unless a mapping has bound the rank.
    pub fn cpus(&self, proc: Proc) -> Option<&IdSet> {
        self.seats.get(&proc)?.cpus.as_ref()
    }

    pub fn report(&self, job: &Job, host: &mut impl Host) {
        for rank in job.local_ranks().iter() {
            let cpus = self.cpus(Proc { job: job.map.name, rank });
            let binding =
                cpus.map_or("is not bound".to_owned(), |cpus| format!("is bound to CPUs {cpus}"));
            host.log(Level::Notice, &format!("rank {rank} on {} {binding}", job.host()));
        }
    }

    pub fn remove(&mut self, proc: Proc) {
        if let Some(seat) = self.seats.remove(&proc) {
            self.cores.give_back(seat);
        }
    }
}

//! `MPI_UNIVERSE_SIZE`, where it depends on what Flux has to give.

use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, anyhow};
use serde_json::json;

use crate::flux::api::{ANY_BROKER, Broker};
use crate::flux::formats::resource_request::Pool;
use crate::flux::formats::resource_set::core_sets;
use crate::flux::jobs::jobspec;
use crate::model::options::Universe;
use crate::model::{Allocation, JobMap, SpawnMode};

/// An eventlog (RFC 18) in the job's KVS namespace, whose one entry is the leader's answer.
const EVENTLOG: &str = "pmix-universe-size";

pub struct Question<'a> {
    pub universe: Universe,
    pub mode: SpawnMode,
    pub map: &'a JobMap,
    pub allocation: &'a Allocation,
}

impl Question<'_> {
    /// The leader asks Flux, and passes the answer on, so that all nodes agree. It passes a failure on
    /// too, as the others wait where no signal ends them.
    pub fn answer(&self, broker: Broker, is_leader: bool) -> Result<u32> {
        if self.universe == Universe::Allocation {
            return Ok(self
                .map
                .size()
                .saturating_add(self.allocation.idle_cores(&self.map.layout)));
        }
        if !is_leader {
            let event = broker.await_first_event(self.map.id, &format!("guest.{EVENTLOG}"))?;
            let mut event = event.context("the job has ended")?;
            let answer: Result<u32, String> = serde_json::from_value(event["context"].take())?;
            return answer.map_err(|cause| anyhow!(cause));
        }
        let size = self.largest_spawn(broker).map(|more| self.map.size().saturating_add(more));
        if self.map.nodes.len() > 1 {
            let answer = size.as_ref().map_err(|error| format!("{error:#}"));
            let timestamp = UNIX_EPOCH.elapsed()?.as_secs_f64();
            let event = json!({ "timestamp": timestamp, "name": "answer", "context": answer });
            broker.put(EVENTLOG, &format!("{event}\n"))?;
        }
        size
    }

    /// A spawn runs inside or as a job, and never partly as each.
    fn largest_spawn(&self, broker: Broker) -> Result<u32> {
        let inside = self.allocation.idle_cores(&self.map.layout);
        let status = broker.ask("resource.sched-status", 0, &json!({}))?;
        let current =
            broker.ask("job-info.lookup", ANY_BROKER, &jobspec::lookup_request(self.map.id))?;
        let mut pool = Pool::new(&status, |nodes| {
            nodes.restrict(&current["jobspec"]["attributes"]["system"]["constraints"])
        })?;
        pool.mark_busy(&core_sets(&status["allocated"])?);
        let outside =
            pool.nodes.iter().map(|node| node.free_cores().len()).fold(0, u32::saturating_add);
        Ok(match self.mode {
            SpawnMode::Auto => inside.max(outside),
            SpawnMode::Inside => inside,
            SpawnMode::Job => outside,
        })
    }
}

//! `MPI_UNIVERSE_SIZE`, where it depends on what Flux has to give.

use anyhow::{Context, Result, bail};
use flux_pmix_core::job::options::Universe;
use flux_pmix_core::job::{Allocation, JobMap, SpawnMode};
use flux_pmix_flux::api::{ANY_BROKER, Broker};
use flux_pmix_flux::formats::events::{self, fatal_exception};
use flux_pmix_flux::formats::resource_request::Pool;
use flux_pmix_flux::formats::resource_set::core_sets;
use serde_json::{Value, json};

use crate::jobs::jobspec;

/// The key of the job's memo that holds the leader's answer: a number, or why there is none.
const MEMO: &str = "pmix-universe-size";

pub struct Question<'a> {
    pub universe: Universe,
    pub mode: SpawnMode,
    pub map: &'a JobMap,
    pub allocation: &'a Allocation,
}

impl Question<'_> {
    /// The leader asks Flux, and passes the answer on, so that all nodes agree.
    pub fn answer(&self, broker: Broker, is_leader: bool) -> Result<u32> {
        if self.universe == Universe::Allocation {
            return Ok(self
                .map
                .size()
                .saturating_add(self.allocation.idle_cores(&self.map.layout)));
        }
        if !is_leader {
            return self.await_leader(broker);
        }
        let size = self.largest_spawn(broker).map(|more| self.map.size().saturating_add(more));
        if self.map.nodes.len() > 1 {
            let answer =
                size.as_ref().map_or_else(|error| json!(format!("{error:#}")), |size| json!(size));
            broker.ask(
                "job-manager.memo",
                0,
                &json!({ "id": self.map.id, "memo": { MEMO: answer } }),
            )?;
        }
        size
    }

    /// No signal interrupts this wait. So the answer comes through the main eventlog, which also
    /// shows a fatal exception, after which no answer will come.
    fn await_leader(&self, broker: Broker) -> Result<u32> {
        let mut watch = broker.watch_eventlog(self.map.id, events::MAIN)?;
        let answer = loop {
            let event = watch.next_event()?.filter(|event| fatal_exception(event).is_none());
            let event = event
                .context("the job has ended before its first node computed MPI_UNIVERSE_SIZE")?;
            if let (true, Some(answer)) = (event["name"] == "memo", event["context"].get(MEMO)) {
                break answer.clone();
            }
        };
        broker.cancel_watch(watch)?;
        match answer {
            Value::String(cause) => bail!(cause),
            size => Ok(serde_json::from_value(size)?),
        }
    }

    /// The most ranks that one spawn could start now. A spawn runs either inside the allocation or as
    /// a Flux job, and never partly as each.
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

//! What mpiexec may use of the Flux instance that it runs in, and how it has to ask.

use std::collections::HashMap;
use std::ffi::CStr;

use anyhow::{Context, Result, ensure};
use flux_pmix_core::job::{JobId, Variables};
use flux_pmix_core::machine::Machine;
use flux_pmix_flux::api::broker::{ANY_BROKER, Broker, errno_of, parse_job_id};
use flux_pmix_flux::formats::bypass::{BusyCoreSearch, Ownership};
use flux_pmix_flux::formats::resource_request::Pool;
use flux_pmix_flux::formats::resource_set::{ResourceSet, core_sets, expiration};
use flux_pmix_libpmix::parse_version;
use nix::unistd::getuid;
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_128;

use super::invocation::Invocation;
use super::place::Hardware;

/// How many brokers are asked for their topology at a time.
const TOPOLOGIES_AT_ONCE: usize = 64;

pub struct Instance {
    pub broker: Broker,
    pub is_owner: bool,
    /// The job that mpiexec is a task of, with its resource set (R). A batch script has none, as it
    /// runs in an instance of its own.
    pub enclosing_job: Option<(JobId, Value)>,
}

/// The nodes that a launch can have.
pub struct Resources {
    pub pool: Pool,
    /// `None` if the launch has to wait for the scheduler.
    pub ownership: Option<Ownership>,
    /// When the nodes' time limit ends, in seconds since the epoch, or 0 for never.
    pub expiration: f64,
    pub queue: Option<String>,
}

impl Instance {
    pub fn open(environment: &Variables) -> Result<Self> {
        let broker = Broker::open()?;
        let is_owner = broker.attribute(c"security.owner") == Some(getuid().to_string());
        // After `flux proxy`, the variable names a job of another instance.
        let enclosing_job = environment.get("FLUX_JOB_ID").and_then(|id| {
            const DECODED_AND_CURRENT: u32 = 1 | 2;
            let id = parse_job_id(id).ok()?;
            let request = json!({ "id": id, "keys": ["R"], "flags": DECODED_AND_CURRENT });
            Some((id, broker.ask("job-info.lookup", ANY_BROKER, &request).ok()?["R"].take()))
        });
        Ok(Self { broker, is_owner, enclosing_job })
    }

    /// Flux lets only the instance's owner bypass its scheduler.
    pub fn starts_at_once(&self, invocation: &Invocation) -> bool {
        self.is_owner && !invocation.waits_for_scheduler
    }

    pub fn resources(&self, invocation: &Invocation) -> Result<Resources> {
        let mut status = self.broker.ask("resource.sched-status", 0, &json!({}))?;
        let (queue, constraint) = self.queue(invocation)?;
        if !self.starts_at_once(invocation) {
            let mut pool =
                Pool::new(&status, |nodes: &mut ResourceSet| nodes.restrict(&constraint))?;
            pool.mark_busy(&core_sets(&status["allocated"])?);
            return Ok(Resources { pool, ownership: None, expiration: 0.0, queue });
        }
        self.allow_bypass()?;
        if let Some((_, resources)) = &self.enclosing_job {
            status["all"] = resources.clone();
        }
        // A queue that the user names limits the nodes. One that we chose only decides where the job
        // is listed.
        let constraint = if invocation.queue.is_some() { constraint } else { Value::Null };
        let (mut cores, enclosing_job) =
            (Vec::new(), self.enclosing_job.as_ref().map(|&(id, _)| id));
        let mut pool = Pool::new(&status, |nodes| {
            nodes.restrict(&constraint)?;
            core_sets(&nodes.to_json(0.0)).map(|sets| cores = sets)
        })?;
        let ownership = Ownership { cores, enclosing_job };
        let mut search = BusyCoreSearch::start(self.broker, &ownership)?;
        while let Some(answer) = search.next_awaited() {
            search.read(&answer)?;
        }
        pool.mark_busy(&search.busy);
        if self.enclosing_job.is_none() && self.caches_time_limit() {
            status["all"] = self.broker.ask("resource.get", 0, &json!({}))?["R"].take();
        }
        let expiration = expiration(&json!({ "R": status["all"] })).unwrap_or(0.0);
        Ok(Resources { pool, ownership: Some(ownership), expiration, queue })
    }

    /// Before Flux 0.83, `resource.sched-status` keeps giving the first time limit of an allocation that
    /// has been extended. `resource.get` does not, but it also sends the scheduler's graph, which can be huge.
    fn caches_time_limit(&self) -> bool {
        let version = self.broker.attribute(c"version").and_then(|text| parse_version(&text));
        version.is_some_and(|version| version < (0, 83, 0))
    }

    fn allow_bypass(&self) -> Result<()> {
        match self.broker.ask("job-manager.jobtap", 0, &json!({ "load": "alloc-bypass.so" })) {
            Err(error) if errno_of(&error) != Some(libc::EEXIST) => {
                Err(error.context("cannot start a job at once; add --wait-for-scheduler"))
            }
            _ => Ok(()),
        }
    }

    /// Chooses the job's queue, as an instance with queues requires one: the user's, the default, or
    /// the first that is open. Also returns the constraint that the queue's nodes meet.
    fn queue(&self, invocation: &Invocation) -> Result<(Option<String>, Value)> {
        let config = self.broker.ask("config.get", ANY_BROKER, &json!({}))?;
        let names: Vec<_> = config["queues"]
            .as_object()
            .into_iter()
            .flat_map(|it| it.keys().map(String::as_str))
            .collect();
        let is_open = |name: &&str| {
            let status = self.broker.ask("job-manager.queue-status", 0, &json!({ "name": name }));
            status.is_ok_and(|status| status["enable"] == true)
        };
        let default = config["policy"]["jobspec"]["defaults"]["system"]["queue"].as_str();
        let usual = || default.iter().chain(&names).copied().find(is_open);
        let Some(name) = invocation.queue.as_deref().or_else(usual) else {
            return Ok((None, Value::Null));
        };
        ensure!(names.contains(&name), "there is no queue {name}; see flux queue list");
        let required = &config["queues"][name]["requires"];
        Ok((
            Some(name.to_owned()),
            if required.is_array() { json!({ "properties": required }) } else { Value::Null },
        ))
    }

    /// Fetches the topology of the nodes at these indexes in the pool. Nodes that are alike share one copy.
    pub fn hardware(&self, pool: &Pool, places: &[usize]) -> Result<Vec<Hardware>> {
        let (mut known, mut hardware) = (HashMap::<u128, Hardware>::new(), Vec::new());
        for some in places.chunks(TOPOLOGIES_AT_ONCE) {
            let ask = |&place: &usize| {
                self.broker.call_raw("resource.topo-get", pool.nodes[place].broker, b"")
            };
            for (answer, &place) in
                some.iter().map(ask).collect::<Result<Vec<_>>>()?.iter().zip(some)
            {
                let read =
                    || Machine::parse(CStr::from_bytes_until_nul(answer.bytes()?)?.to_str()?);
                let machine = read().with_context(|| {
                    format!("the topology of {}", pool.nodes[place].resources.host)
                })?;
                // Hash the parsed objects, and not the XML, which holds the node's name and addresses.
                let digest = xxh3_128(&postcard::to_stdvec(&machine.objects)?);
                hardware
                    .push(known.entry(digest).or_insert_with(|| Hardware::whole(machine)).clone());
            }
        }
        Ok(hardware)
    }
}

//! Which of the user's jobs run this plugin.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use flux_pmix_core::input::Input;
use flux_pmix_core::job::{Address, JobId, Level};
use flux_pmix_core::notation::IdSet;
use flux_pmix_core::protocol::wire;
use flux_pmix_flux::api::broker::{ANY_BROKER, Broker, errno_of, job_name};
use flux_pmix_flux::formats::resource_set::now;
use flux_pmix_flux::formats::service::{PING, running_jobs_request, topic};
use serde_json::{Value, json};

use crate::mailbox::{self, Mail, deliver};
use crate::output::log;

/// How long a listing waits for a job's answer to a ping. A job that stays silent is included.
const PING_LIMIT: Duration = Duration::from_secs(1);

/// A job that lacks our service after running for so many seconds is not asked again.
const START_UP_SECONDS: f64 = 120.0;

enum Presence {
    /// The plugin runs there, with this `wire::VERSION`.
    There(u8),
    Absent,
    Unknown,
}

fn ping(
    broker: Broker,
    node: Address,
    limit: Duration,
    on_answer: impl FnOnce(Presence) + 'static,
) -> Result<()> {
    broker.call(&topic(node.job, PING), node.node, &json!({}))?.then(Some(limit), move |answer| {
        on_answer(match answer.get() {
            Ok(answer) => Presence::There(answer["format"].as_u64().unwrap_or(0) as u8),
            Err(error) => match errno_of(&error) {
                Some(libc::ENOSYS | libc::EHOSTUNREACH) => Presence::Absent,
                _ => Presence::Unknown,
            },
        })
    })
}

pub fn probe(broker: Broker, node: Address) -> Result<()> {
    probe_within(broker, node, PING_LIMIT)
}

/// A shell that exits leaves its last requests unanswered, so a silent one is pinged again, with
/// twice the time limit.
fn probe_within(broker: Broker, node: Address, limit: Duration) -> Result<()> {
    ping(broker, node, limit, move |presence| match presence {
        Presence::There(format) => deliver(Input::Probed(node, Some(format))),
        Presence::Absent => deliver(Input::Probed(node, None)),
        Presence::Unknown => {
            let again = move || probe_within(broker, node, limit.saturating_mul(2));
            mailbox::post(Mail::After(limit, Box::new(again)))
        }
    })
}

#[derive(Clone)]
pub struct Discovery {
    broker: Broker,
    own: JobId,
    /// The running jobs that are known to run this version of the plugin, or known not to.
    uses_pmix: Rc<RefCell<HashMap<JobId, bool>>>,
}

type Found = Rc<RefCell<Vec<Address>>>;

impl Discovery {
    pub fn new(broker: Broker, own: JobId) -> Self {
        Self { broker, own, uses_pmix: Rc::default() }
    }

    /// Finds the leaders of the user's running jobs that have this plugin switched on, or may have.
    pub fn list(&self) -> Result<()> {
        let request = running_jobs_request(&["ranks", "t_run"]);
        let discovery = self.clone();
        self.broker.call("job-list.list", ANY_BROKER, &request)?.then(None, move |answer| {
            match answer.get() {
                Ok(answer) => mailbox::or_fail(
                    discovery.list_pmix_jobs(answer["jobs"].as_array().map_or(&[], Vec::as_slice)),
                ),
                Err(error) => deliver(Input::JobsListed(Err(format!("job-list.list: {error:#}")))),
            }
        })
    }

    fn list_pmix_jobs(&self, jobs: &[Value]) -> Result<()> {
        let running: HashSet<_> = jobs.iter().filter_map(|job| job["id"].as_u64()).collect();
        self.uses_pmix.borrow_mut().retain(|job, _| running.contains(job));
        let found = Found::default();
        for job in jobs.iter().filter(|job| job["id"] != self.own) {
            self.consider(job, &found)?;
        }
        finish_listing(found);
        Ok(())
    }

    fn consider(&self, job: &Value, found: &Found) -> Result<()> {
        let node = job["ranks"].as_str().and_then(|ranks| ranks.parse::<IdSet>().ok()?.first());
        let (Some(id), Some(node)) = (job["id"].as_u64(), node) else { return Ok(()) };
        let leader = Address { job: id, node };
        if let Some(&uses_pmix) = self.uses_pmix.borrow().get(&id) {
            found.borrow_mut().extend(uses_pmix.then_some(leader));
            return Ok(());
        }
        let is_past_start_up =
            job["t_run"].as_f64().is_some_and(|began| now() - began > START_UP_SECONDS);
        let (found, uses_pmix) = (found.clone(), self.uses_pmix.clone());
        ping(self.broker, leader, PING_LIMIT, move |presence| {
            let (listed, is_final) = match presence {
                Presence::There(wire::VERSION) => (true, true),
                Presence::There(_) => {
                    let job = job_name(id);
                    let text = format!(
                        "lookups leave out job {job}, which runs another version of flux-pmix"
                    );
                    log(Level::Warning, &text);
                    (false, true)
                }
                Presence::Absent => (false, is_past_start_up),
                Presence::Unknown => (true, false),
            };
            uses_pmix.borrow_mut().extend(is_final.then_some((id, listed)));
            found.borrow_mut().extend(listed.then_some(leader));
            finish_listing(found);
        })
    }
}

/// Each pending ping holds a reference to the list. Whoever drops the last one delivers it to the node.
fn finish_listing(found: Found) {
    if let Some(found) = Rc::into_inner(found) {
        deliver(Input::JobsListed(Ok(found.into_inner())));
    }
}

//! Which of the user's jobs run this plugin.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use nix::unistd::getuid;
use serde_json::{Value, json};

use super::broker::{ANY_BROKER, Broker, errno_of, job_name};
use super::host::{FluxHost, PING, topic};
use super::output::log;
use super::plugin::{deliver, with_plugin};
use crate::job::{Address, IdSet, JobId, Level};
use crate::protocol::{Input, wire};

/// How long a listing waits for a job before it includes the job unasked.
const PING_LIMIT: Duration = Duration::from_secs(1);

/// A job that lacks our service after running for so many seconds is not asked again.
const START_UP_SECONDS: f64 = 120.0;

enum Presence {
    /// With its message format.
    There(u8),
    Absent,
    Unknown,
}

fn ping(
    broker: Broker,
    node: Address,
    limit: Option<Duration>,
    on_answer: impl FnOnce(Presence) + 'static,
) -> Result<()> {
    let mut on_answer = Some(on_answer);
    broker.call(&topic(node.job, PING), node.node, &json!({}))?.then(limit, move |answer| {
        let presence = match answer {
            // The first version answered with nothing.
            Ok(answer) => Presence::There(answer["format"].as_u64().unwrap_or(1) as u8),
            Err(error) => match errno_of(&error) {
                Some(libc::ENOSYS | libc::EHOSTUNREACH) => Presence::Absent,
                _ => Presence::Unknown,
            },
        };
        if let Some(on_answer) = on_answer.take() {
            on_answer(presence);
        }
        false
    })
}

pub fn probe(broker: Broker, node: Address) -> Result<()> {
    ping(broker, node, None, move |presence| match presence {
        Presence::There(format) => deliver(Input::Probed(node, Some(format))),
        Presence::Absent => deliver(Input::Probed(node, None)),
        Presence::Unknown => {}
    })
}

/// Finds the leaders of the user's running jobs that have this plugin switched on, or may have.
pub fn list(broker: Broker, own: JobId) -> Result<()> {
    let constraint = json!({ "and": [{ "userid": [getuid().as_raw()] }, { "states": ["run"] }] });
    let request =
        json!({ "max_entries": 0, "attrs": ["ranks", "t_run"], "constraint": constraint });
    broker.call(c"job-list.list", ANY_BROKER, &request)?.then(None, move |answer| {
        match answer {
            Ok(answer) => sift(answer["jobs"].as_array().map_or(&[], Vec::as_slice), own),
            Err(error) => deliver(Input::JobsNotListed(format!("job-list.list: {error:#}"))),
        }
        false
    })
}

type Found = Rc<RefCell<Vec<Address>>>;

fn sift(jobs: &[Value], own: JobId) {
    let found = Found::default();
    with_plugin(|plugin| {
        let running: HashSet<_> = jobs.iter().filter_map(|job| job["id"].as_u64()).collect();
        plugin.host.uses_pmix.retain(|job, _| running.contains(job));
        let mut others = jobs.iter().filter(|job| job["id"] != own);
        others.try_for_each(|job| consider(&plugin.host, job, &found))
    });
    finish_listing(found);
}

fn consider(host: &FluxHost, job: &Value, found: &Found) -> Result<()> {
    let node = job["ranks"].as_str().and_then(|ranks| ranks.parse::<IdSet>().ok()?.first());
    let (Some(id), Some(node)) = (job["id"].as_u64(), node) else { return Ok(()) };
    let leader = Address { job: id, node };
    if let Some(&uses_pmix) = host.uses_pmix.get(&id) {
        found.borrow_mut().extend(uses_pmix.then_some(leader));
        return Ok(());
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let settled = job["t_run"].as_f64().is_some_and(|began| now - began > START_UP_SECONDS);
    let found = found.clone();
    ping(host.broker, leader, Some(PING_LIMIT), move |presence| {
        let (listed, for_good) = match presence {
            Presence::There(wire::VERSION) => (true, true),
            Presence::There(_) => {
                let job = job_name(id);
                log(
                    Level::Warning,
                    &format!(
                        "lookups leave out job {job}, which runs another version of flux-pmix"
                    ),
                );
                (false, true)
            }
            Presence::Absent => (false, settled),
            Presence::Unknown => (true, false),
        };
        with_plugin(|plugin| {
            plugin.host.uses_pmix.extend(for_good.then_some((id, listed)));
            Ok(())
        });
        found.borrow_mut().extend(listed.then_some(leader));
        finish_listing(found);
    })
}

/// The last to let go of the list hands it over.
fn finish_listing(found: Found) {
    if let Some(found) = Rc::into_inner(found) {
        deliver(Input::JobsListed(found.into_inner()));
    }
}

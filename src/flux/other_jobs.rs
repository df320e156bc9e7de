//! What Flux can tell of the user's other jobs: which there are, how they end, what children print.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use nix::unistd::getuid;
use serde_json::{Value, json};

use super::broker::{ANY_BROKER, Broker, job_name};
use super::host::{PING, topic};
use super::output::log;
use super::plugin::{deliver, with_plugin};
use super::sys::{ABI_SHELL_ERROR, ABI_SHELL_NOTICE};
use crate::job::spawn::Origin;
use crate::job::{Address, Ending, Failure, IdSet, JobId, Level, Namespace, Rank, Stream};
use crate::node::Host;
use crate::protocol::{ChildEvent, Input};

const PING_LIMIT: Duration = Duration::from_secs(2);

/// A job that lacks our service after running for so many seconds is not asked again.
const START_UP_SECONDS: f64 = 120.0;

pub fn fatal_exception(event: &Value) -> Option<Failure> {
    let context = Some(&event["context"])
        .filter(|context| event["name"] == "exception" && context["severity"] == 0)?;
    let note =
        context["note"].as_str().filter(|note| !note.is_empty()).or(context["type"].as_str());
    let status = status(&context["wait_status"]).unwrap_or(1).max(1);
    Some(Failure { status, note: note.unwrap_or_default().to_owned() })
}

fn status(wait_status: &Value) -> Option<u8> {
    Some(Ending::from_wait_status(wait_status.as_i64()? as i32).status())
}

fn failure(event: &Value) -> Option<Failure> {
    let finish = || status(&event["context"]["status"]).filter(|_| event["name"] == "finish");
    fatal_exception(event).or_else(|| Failure::of_status(finish()?))
}

/// Reports the job's first failure, or else its end. A job that Flux does not know has ended.
pub fn watch(broker: Broker, job: JobId) -> Result<()> {
    let mut reported = false;
    broker.follow(job, c"eventlog", move |event| {
        let failure = event.as_ref().and_then(failure);
        if (failure.is_some() || event.is_none()) && !std::mem::replace(&mut reported, true) {
            with_plugin(|plugin| {
                plugin.host.watched.remove(&job);
                plugin.handle(Input::JobEnded(job, failure));
                Ok(())
            });
        }
    })
}

/// Shared by the watches on a child's two eventlogs. When both are over, so is the child.
struct Child {
    name: Namespace,
    failure: RefCell<Option<Failure>>,
}

impl Child {
    fn leave(this: &mut Option<Rc<Self>>) {
        if let Some(Self { name, failure }) = this.take().and_then(Rc::into_inner) {
            with_plugin(|plugin| {
                plugin.host.children.remove(&name);
                plugin.handle(Input::Child(name, ChildEvent::Ended(failure.into_inner())));
                Ok(())
            });
        }
    }
}

pub fn follow_child(broker: Broker, job: JobId, origin: &Origin) -> Result<()> {
    let (name, rank) = (origin.name, origin.parent.rank);
    let mut child = Some(Rc::new(Child { name, failure: RefCell::new(None) }));
    broker.follow(job, c"eventlog", move |event| {
        let (Some(event), Some(shared)) = (event, &child) else { return Child::leave(&mut child) };
        if let Some(Failure { status, note }) = failure(&event) {
            let note = format!("{note} (Flux job {})", job_name(job));
            shared.failure.borrow_mut().get_or_insert(Failure { status, note });
        } else if event["name"] == "alloc" {
            deliver(Input::Child(name, ChildEvent::Placed));
        } else if event["name"] == "start" {
            let mut child = child.clone();
            let following = broker.follow(job, c"guest.output", move |entry| match entry {
                Some(entry) => pass_on(&entry, job, rank),
                None => Child::leave(&mut child),
            });
            following.unwrap_or_else(|error| {
                log(Level::Error, &format!("the output of {name} is lost: {error:#}"))
            });
        }
    })
}

/// Adds an entry of a child's output (RFC 24) to that of the rank that spawned it.
fn pass_on(entry: &Value, job: JobId, rank: Rank) {
    let context = &entry["context"];
    // Fatal messages come again as the child's failure.
    let levels = u64::from(ABI_SHELL_ERROR)..=u64::from(ABI_SHELL_NOTICE);
    if let Some(data) = context["data"].as_str() {
        let decoded = (context["encoding"] == "base64")
            .then(|| BASE64_STANDARD.decode(data).unwrap_or_default());
        let text = decoded.as_deref().map_or(data.into(), String::from_utf8_lossy);
        let stream = if context["stream"] == "stdout" { Stream::Stdout } else { Stream::Stderr };
        with_plugin(|plugin| {
            plugin.host.output(rank, stream, &text);
            Ok(())
        });
    } else if context["level"].as_u64().is_some_and(|level| levels.contains(&level)) {
        log(
            Level::Notice,
            &format!(
                "spawned job {}: {}",
                job_name(job),
                context["message"].as_str().unwrap_or_default()
            ),
        );
    }
}

/// Finds the leaders of the user's running jobs that have this plugin switched on.
pub fn list(broker: Broker, own: JobId) -> Result<()> {
    let constraint = json!({ "and": [{ "userid": [getuid().as_raw()] }, { "states": ["run"] }] });
    let request =
        json!({ "max_entries": 0, "attrs": ["ranks", "t_run"], "constraint": constraint });
    broker.call(c"job-list.list", ANY_BROKER, &request)?.then(None, move |answer| {
        let answer =
            answer.inspect_err(|error| log(Level::Debug, &format!("job-list.list: {error:#}")));
        let answer = answer.unwrap_or_default();
        let found = Rc::new(RefCell::new(Vec::new()));
        for job in answer["jobs"].as_array().into_iter().flatten().filter(|job| job["id"] != own) {
            with_plugin(|plugin| {
                consider(
                    broker,
                    job,
                    plugin.host.uses_pmix.get(&job["id"].as_u64().unwrap_or(own)),
                    &found,
                )
            });
        }
        finish_listing(found);
        false
    })
}

type Found = Rc<RefCell<Vec<Address>>>;

fn consider(broker: Broker, job: &Value, uses_pmix: Option<&bool>, found: &Found) -> Result<()> {
    let node = job["ranks"].as_str().and_then(|ranks| ranks.parse::<IdSet>().ok()?.first());
    let (Some(id), Some(node)) = (job["id"].as_u64(), node) else { return Ok(()) };
    let leader = Address { job: id, node };
    if let Some(&uses_pmix) = uses_pmix {
        found.borrow_mut().extend(uses_pmix.then_some(leader));
        return Ok(());
    }
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let settled = job["t_run"].as_f64().is_some_and(|began| now - began > START_UP_SECONDS);
    let mut found = Some(found.clone());
    broker.call(&topic(id, PING), node, &json!({}))?.then(Some(PING_LIMIT), move |answer| {
        let absent = answer.as_ref().is_err_and(|error| is_unknown_service(error) && settled);
        with_plugin(|plugin| {
            plugin
                .host
                .uses_pmix
                .extend((answer.is_ok() || absent).then_some((id, answer.is_ok())));
            Ok(())
        });
        if let Some(found) = found.take() {
            found.borrow_mut().extend(answer.is_ok().then_some(leader));
            finish_listing(found);
        }
        false
    })
}

fn is_unknown_service(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().and_then(std::io::Error::raw_os_error)
        == Some(libc::ENOSYS)
}

/// The last to let go of the list hands it over.
fn finish_listing(found: Found) {
    if let Some(found) = Rc::into_inner(found) {
        deliver(Input::JobsListed(found.into_inner()));
    }
}

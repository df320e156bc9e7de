//! The spawned jobs that are Flux jobs: submitting them, passing their output on, and having them
//! share their parent's signals, time limit and end.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use flux_pmix_core::input::Input;
use flux_pmix_core::job::{
    Child, ChildEvent, Failure, JobId, JobSpec, Level, Namespace, OutputOwner, Stream,
};
use flux_pmix_flux::api::broker::{ANY_BROKER, Broker, DEFAULT_URGENCY, Future, job_name};
use flux_pmix_flux::api::log::LogLevel;
use flux_pmix_flux::formats::bypass::{self, BusyCoreSearch, Ownership};
use flux_pmix_flux::formats::events;
use flux_pmix_flux::formats::events::failure;
use flux_pmix_flux::formats::resource_set::CoreSets;
use flux_pmix_flux::node_lock::{self, NodeLock};
use nix::unistd::getuid;
use serde_json::{Value, json};

use super::eventlog;
use super::jobspec::{self, Draft};
use crate::mailbox::{self, Mail};
use crate::output::log;

#[derive(Clone)]
pub struct Children {
    broker: Broker,
    parent: JobId,
    /// The children that are still wanted. One that has ended or been withdrawn is removed.
    states: Rc<RefCell<HashMap<Namespace, State>>>,
}

#[derive(Clone, Copy, Default)]
struct State {
    /// Once it has been submitted.
    id: Option<JobId>,
    /// When it got its resources, from which its time limit counts.
    allocated_at: Option<f64>,
    has_time_limit: bool,
}

/// A child's jobspec so far, its urgency, and whose output it shares.
type Submission = (Draft, u32, OutputOwner);

/// Shared by the watches on a child's main and output eventlogs. The child counts as ended when both
/// watches have.
struct FollowedChild {
    children: Children,
    name: Namespace,
    failure: RefCell<Option<Failure>>,
}

impl Children {
    pub fn new(broker: Broker, parent: JobId) -> Self {
        Self { broker, parent, states: Rc::default() }
    }

    /// `info` is what the shell says of its job.
    pub fn submit(&self, info: Value, parent: JobSpec, child: Child) -> Result<()> {
        let (name, owner) = (child.origin.name, child.origin.output);
        let most_urgent =
            if info["instance_owner"] == getuid().as_raw() { u32::MAX } else { DEFAULT_URGENCY };
        let listing = json!({ "id": self.parent, "attrs": ["urgency"] });
        let listed = self.broker.call("job-list.list-id", ANY_BROKER, &listing)?;
        self.states.borrow_mut().insert(name, State::default());
        self.then(name, listed, move |children, listed| {
            let urgency = listed.get()?["job"]["urgency"].as_u64().filter(|&urgency| urgency > 0);
            let urgency =
                urgency.map_or(DEFAULT_URGENCY, |urgency| urgency as u32).min(most_urgent);
            let lookup = jobspec::lookup_request(children.parent);
            let current = children.broker.call("job-info.lookup", ANY_BROKER, &lookup)?;
            children.then(name, current, move |children, current| {
                let draft = Draft::new(&info, &current.get()?, &parent, child)?;
                if let Some(state) = children.states.borrow_mut().get_mut(&name) {
                    state.has_time_limit = draft.has_time_limit();
                }
                match draft.ownership.clone() {
                    Some(ownership) => {
                        children.bypass_scheduler(name, ownership, (draft, urgency, owner), 0)
                    }
                    None => children.place(name, (draft, urgency, owner), CoreSets::new(), None),
                }
            })
        })
    }

    /// Takes the node's lock and finds the busy cores, as mpiexec does for its own job, but without blocking.
    fn bypass_scheduler(
        &self,
        name: Namespace,
        ownership: Ownership,
        submission: Submission,
        attempt: u32,
    ) -> Result<()> {
        let lock = NodeLock::try_take(&bypass::lock_name(self.broker))?;
        if lock.is_none() && attempt < node_lock::ATTEMPTS {
            let children = self.clone();
            let again = move || children.bypass_scheduler(name, ownership, submission, attempt + 1);
            mailbox::post(Mail::After(node_lock::PAUSE, Box::new(again)));
            return Ok(());
        }
        self.find_busy_cores(
            name,
            submission,
            BusyCoreSearch::start(self.broker, &ownership)?,
            lock,
        )
    }

    fn find_busy_cores(
        &self,
        name: Namespace,
        submission: Submission,
        mut search: BusyCoreSearch,
        lock: Option<NodeLock>,
    ) -> Result<()> {
        let Some(awaited) = search.next_awaited() else {
            return self.place(name, submission, search.busy, lock);
        };
        self.then(name, awaited, move |children, answer| {
            search.read(answer)?;
            children.find_busy_cores(name, submission, search, lock)
        })
    }

    fn place(
        &self,
        name: Namespace,
        (draft, urgency, owner): Submission,
        busy: CoreSets,
        lock: Option<NodeLock>,
    ) -> Result<()> {
        let status = self.broker.call("resource.sched-status", 0, &json!({}))?;
        self.then(name, status, move |children, status| {
            let submitted =
                children.broker.submit(&draft.finish(&status.get()?, &busy)?, urgency)?;
            children.then(name, submitted, move |children, answer| {
                let id = answer.job_id()?;
                if lock.is_some() {
                    let listed = children.broker.call(
                        "job-list.list-id",
                        ANY_BROKER,
                        &bypass::listed_request(id),
                    )?;
                    listed
                        .then(Some(node_lock::PAUSE * node_lock::ATTEMPTS), move |_| drop(lock))?;
                }
                children.clone().on_submitted(name, id, owner)
            })
        })
    }

    /// Runs the next step of a submission when `future` is answered. If the step fails, the child is
    /// reported as ended with that error.
    fn then(
        &self,
        name: Namespace,
        future: Future,
        step: impl FnOnce(&Self, &Future) -> Result<()> + 'static,
    ) -> Result<()> {
        let children = self.clone();
        future.then(None, move |answer| {
            if let Err(error) = step(&children, answer) {
                children.on_ended(name, Some(Failure::new(format!("{error:#}"))));
            }
        })
    }

    /// The answer is ignored: it is an error only if the child has just ended by itself.
    pub fn cancel(&self, name: Namespace) -> Result<()> {
        let id = self.states.borrow().get(&name).and_then(|state| state.id);
        id.map_or(Ok(()), |id| self.cancel_job(id)?.then(None, |_| ()))
    }

    pub fn withdraw(&self, name: Namespace) -> Result<()> {
        let cancelled = self.cancel(name);
        self.states.borrow_mut().remove(&name);
        cancelled
    }

    /// Cancels all children, and blocks for each answer, as the shell's reactor has stopped for good.
    pub fn cancel_all(&self) -> Result<()> {
        let states = self.states.borrow();
        let mut ids = states.values().filter_map(|state| state.id);
        ids.try_for_each(|id| self.cancel_job(id).map(|answer| _ = answer.get()))
    }

    fn cancel_job(&self, id: JobId) -> Result<Future> {
        let note = format!("no longer wanted by its parent, {}", job_name(self.parent));
        self.broker.raise(id, "cancel", &note, None)
    }

    pub fn is_wanted(&self, name: Namespace) -> bool {
        self.states.borrow().contains_key(&name)
    }

    /// Signals all children. Errors are ignored: Flux refuses for a child that is not running, which
    /// needs no signal.
    pub fn signal(&self, signal: i32) -> Result<()> {
        self.states.borrow().values().filter_map(|state| state.id).try_for_each(|id| {
            let request = json!({ "id": id, "signum": signal });
            self.broker.call("job-manager.kill", ANY_BROKER, &request)?.then(None, |_| ())
        })
    }

    /// Gives the parent's new expiration to the children that have a time limit. That may fail, as
    /// Flux lets only the instance's owner extend a running job.
    pub fn set_expiration(&self, expiration: f64) -> Result<()> {
        for State { id, allocated_at, has_time_limit } in self.states.borrow().values().copied() {
            let (Some(id), true) = (id, has_time_limit) else { continue };
            let duration = (expiration
                - allocated_at.unwrap_or_else(flux_pmix_flux::formats::resource_set::now))
            .max(1.0);
            let request =
                json!({ "id": id, "updates": { "attributes.system.duration": duration } });
            self.broker.call("job-manager.update", ANY_BROKER, &request)?.then(None, move |answer| {
                if let Err(error) = answer.get() {
                    let job = job_name(id);
                    let text = format!("the spawned job {job} keeps its time limit ({error:#}); have that changed too");
                    log(Level::Warning, &text);
                }
            })?;
        }
        Ok(())
    }

    fn on_submitted(self, name: Namespace, id: JobId, owner: OutputOwner) -> Result<()> {
        log(Level::Debug, &format!("spawned {name} as {}", job_name(id)));
        match self.states.borrow_mut().get_mut(&name) {
            Some(state) => state.id = Some(id),
            None => return self.cancel_job(id)?.then(None, |_| ()),
        }
        follow(FollowedChild { children: self, name, failure: RefCell::new(None) }, id, owner)
    }

    fn on_allocated(&self, name: Namespace, time: Option<f64>) {
        self.states.borrow_mut().entry(name).and_modify(|state| state.allocated_at = time);
        if self.is_wanted(name) {
            mailbox::deliver(Input::Child(name, ChildEvent::Placed));
        }
    }

    fn on_ended(&self, name: Namespace, failure: Option<Failure>) {
        let was_wanted = self.states.borrow_mut().remove(&name).is_some();
        if was_wanted {
            mailbox::deliver(Input::Child(name, ChildEvent::Ended(failure)));
        }
    }
}

fn follow(child: FollowedChild, job: JobId, owner: OutputOwner) -> Result<()> {
    let (broker, mut child) = (child.children.broker, Some(Rc::new(child)));
    eventlog::follow(broker, job, events::MAIN, move |event| {
        let (Some(event), Some(shared)) = (event, &child) else {
            return stop_following(&mut child);
        };
        if let Some(Failure { status, note }) = failure(&event) {
            let note = format!("{note} (Flux job {})", job_name(job));
            shared.failure.borrow_mut().get_or_insert(Failure { status, note });
        } else if event["name"] == "alloc" {
            shared.children.on_allocated(shared.name, event["timestamp"].as_f64());
        } else if event["name"] == "start" && shared.children.is_wanted(shared.name) {
            let (name, mut child) = (shared.name, child.clone());
            let following = eventlog::follow_output(broker, job, move |entry| match entry {
                Some(entry) => pass_on(&entry, job, owner),
                None => stop_following(&mut child),
            });
            if let Err(error) = following {
                log(Level::Error, &format!("the output of {name} is lost: {error:#}"));
            }
        }
    })
}

fn stop_following(child: &mut Option<Rc<FollowedChild>>) {
    if let Some(FollowedChild { children, name, failure }) = child.take().and_then(Rc::into_inner) {
        children.on_ended(name, failure.into_inner());
    }
}

/// Adds an entry of a child's output (RFC 24) to its owner's.
fn pass_on(entry: &Value, job: JobId, owner: OutputOwner) {
    let context = &entry["context"];
    // Fatal messages come again as the child's failure.
    let levels = LogLevel::Error as u64..=LogLevel::Notice as u64;
    if let Some(data) = context["data"].as_str() {
        let decoded = (context["encoding"] == "base64")
            .then(|| BASE64_STANDARD.decode(data).unwrap_or_default());
        let stream = if context["stream"] == "stdout" { Stream::Stdout } else { Stream::Stderr };
        mailbox::post(Mail::Output(owner, stream, decoded.unwrap_or_else(|| data.into())));
    } else if context["level"].as_u64().is_some_and(|level| levels.contains(&level)) {
        let message = context["message"].as_str().unwrap_or_default();
        log(Level::Notice, &format!("spawned job {}: {message}", job_name(job)));
    }
}

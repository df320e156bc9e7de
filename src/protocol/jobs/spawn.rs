//! The jobs that this node's ranks have spawned, and the choice of where each runs.
//!
//! A child that does not fit on the job's idle cores waits for them and in the host's queue at once,
//! and takes whichever comes first.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::child_registry::MAX_CHILDREN;
use super::messages::{Hope, JobsMessage};
use crate::job::spawn::{Directives, InsideJob, Origin, OutputOwner, SeparateJob, Spawn};
use crate::job::{Endpoint, Failure, JobMap, Level, Namespace, Proc, Refusal, Reply, SpawnMode};
use crate::protocol::engine::context::Context;
use crate::protocol::engine::deadlines::Deadlines;
use crate::protocol::engine::io::{Effect, Ticket, Time};

/// Ranks that have just ended, or are about to, have given their cores back by then.
const CORES_PATIENCE: Duration = Duration::from_millis(300);

pub struct Children {
    pub mode: SpawnMode,
    /// The leader of the host's job, which keeps the cores.
    pub keeper: Endpoint,
    /// For a job that was itself spawned inside.
    pub output: Option<OutputOwner>,
    unnamed: BTreeMap<Ticket, (Spawn, Directives)>,
    named: BTreeMap<Namespace, Child>,
    timers: Deadlines<Namespace>,
}

struct Child {
    /// Until `PMIx_Spawn` has been answered.
    ticket: Option<Ticket>,
    /// Its program and its parent, for messages.
    label: String,
    to_notify: Option<Proc>,
    stage: Stage,
    map: Option<Arc<JobMap>>,
    cancelled: bool,
}

enum Stage {
    Unplaced(Box<Unplaced>),
    /// With its leader.
    Inside(Endpoint),
    Separate,
}

/// A child that has no cores yet. Only until then does `pmix.spawn-timeout` apply.
struct Unplaced {
    job: SeparateJob,
    /// Why it does not fit inside.
    no_cores: Option<(String, Hope)>,
    queue: Queue,
}

#[derive(PartialEq)]
enum Queue {
    NotSubmitted,
    Submitted,
    Refused(String),
}

fn label(spawn: &Spawn) -> String {
    let program = spawn.apps.first().and_then(|app| app.argv.first()).map_or("", String::as_str);
    format!("{program}, spawned by rank {}", spawn.parent.rank)
}

fn refuse(cx: &mut Context, ticket: Ticket, label: &str, cause: &str, refusal: Refusal) {
    cx.log(Level::Error, format!("cannot start {label}: {cause}"));
    cx.answer(ticket, Err(refusal));
}

impl Unplaced {
    fn submit(&mut self, cx: &mut Context) {
        self.queue = Queue::Submitted;
        cx.emit(Effect::Submit(Box::new(self.job.clone())));
    }

    fn causes(&self) -> String {
        match (&self.no_cores, &self.queue) {
            (Some((inside, _)), Queue::Refused(cause)) => {
                format!("{inside}; as a job of its own, {cause}")
            }
            (Some((cause, _)), _) | (None, Queue::Refused(cause)) => cause.clone(),
            (None, _) => "it was not placed".to_owned(),
        }
    }
}

impl Children {
    pub fn new(keeper: Endpoint) -> Self {
        let (unnamed, named, timers) = Default::default();
        Self { mode: SpawnMode::Job, keeper, output: None, unnamed, named, timers }
    }

    pub fn spawn(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        spawn: Spawn,
        directives: Directives,
    ) {
        cx.send(cx.home(), JobsMessage::ReserveName { ticket, port: spawn.port() });
        self.unnamed.insert(ticket, (spawn, directives));
    }

    pub fn on_name_reserved(&mut self, cx: &mut Context, ticket: Ticket, name: Option<Namespace>) {
        match (self.unnamed.remove(&ticket), name) {
            (Some((spawn, directives)), Some(name)) => {
                self.seek_cores(cx, ticket, name, spawn, directives)
            }
            (Some((spawn, _)), None) => {
                let cause = format!("a job may spawn {MAX_CHILDREN} in all");
                refuse(cx, ticket, &label(&spawn), &cause, Refusal::CannotStart);
            }
            // The spawn has timed out meanwhile.
            (None, Some(name)) => cx.send(cx.home(), JobsMessage::ChildEnded { name }),
            (None, None) => {}
        }
    }

    fn seek_cores(
        &mut self,
        cx: &mut Context,
        ticket: Ticket,
        name: Namespace,
        spawn: Spawn,
        directives: Directives,
    ) {
        let (label, Spawn { parent, apps, .. }) = (label(&spawn), spawn);
        let sizes = apps.iter().map(|app| app.ranks.len());
        let programs = sizes.zip(directives.mappings.iter().cloned()).collect();
        let node = cx.me.address();
        let job = SeparateJob {
            origin: Origin { name, parent, spawner: node, apps },
            mappings: directives.mappings,
            output: self.output.unwrap_or(OutputOwner { node, rank: parent.rank }),
        };
        let mut unplaced = Box::new(Unplaced { job, no_cores: None, queue: Queue::NotSubmitted });
        match self.mode {
            SpawnMode::Job => unplaced.submit(cx),
            _ => cx.send(self.keeper, JobsMessage::FindCores { name, programs }),
        }
        let (ticket, to_notify) = (Some(ticket), directives.notify_completion.then_some(parent));
        let stage = Stage::Unplaced(unplaced);
        self.named
            .insert(name, Child { ticket, label, to_notify, stage, map: None, cancelled: false });
    }

    fn unplaced(&mut self, name: Namespace) -> Option<&mut Unplaced> {
        match &mut self.named.get_mut(&name)?.stage {
            Stage::Unplaced(unplaced) => Some(unplaced),
            Stage::Inside(_) | Stage::Separate => None,
        }
    }

    pub fn on_no_cores(&mut self, cx: &mut Context, name: Namespace, cause: String, hope: Hope) {
        let may_submit = self.mode == SpawnMode::Auto;
        let Some(unplaced) = self.unplaced(name) else { return };
        unplaced.no_cores = Some((cause, hope));
        match hope {
            _ if !may_submit => self.do_without_queue(cx, name, hope),
            Hope::OtherChildren => self.timers.set(name, cx.after(CORES_PATIENCE)),
            Hope::Ranks | Hope::None => unplaced.submit(cx),
        }
    }

    fn do_without_queue(&mut self, cx: &Context, name: Namespace, hope: Hope) {
        match hope {
            Hope::OtherChildren => {}
            Hope::Ranks => self.timers.set(name, cx.after(CORES_PATIENCE)),
            Hope::None => self.timers.set(name, cx.now),
        }
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        while let Some(name) = self.timers.pop_due(cx.now) {
            let may_submit = self.mode == SpawnMode::Auto;
            match self.unplaced(name) {
                Some(unplaced) if may_submit && unplaced.queue == Queue::NotSubmitted => {
                    unplaced.submit(cx)
                }
                Some(unplaced) => {
                    let cause = unplaced.causes();
                    self.give_up(cx, name, &cause, Refusal::CannotStart);
                }
                None => {}
            }
        }
    }

    /// Cores that nobody wants any more have been given back already.
    pub fn on_cores_reserved(&mut self, cx: &mut Context, map: Arc<JobMap>) {
        let Some(child) = self.named.get_mut(&map.name) else { return };
        let Stage::Unplaced(unplaced) = &child.stage else { return };
        if unplaced.queue == Queue::Submitted {
            cx.emit(Effect::Withdraw(map.name));
        }
        let (SeparateJob { origin, mappings, output }, leader) =
            (unplaced.job.clone(), map.leading_endpoint());
        let job = Box::new(InsideJob { map, origin, mappings, output });
        cx.send(Endpoint { node: leader.node, ..self.keeper }, JobsMessage::StartInside { job });
        child.stage = Stage::Inside(leader);
    }

    pub fn on_placed(&mut self, cx: &mut Context, name: Namespace) {
        if let Some(child) = self.named.get_mut(&name)
            && matches!(child.stage, Stage::Unplaced(_))
        {
            child.stage = Stage::Separate;
            self.return_cores(cx, name);
        }
    }

    fn return_cores(&self, cx: &mut Context, name: Namespace) {
        if self.mode != SpawnMode::Job {
            cx.send(self.keeper, JobsMessage::ReturnCores { name, ranks: None });
        }
    }

    pub fn on_started(&mut self, cx: &mut Context, map: Arc<JobMap>) {
        let name = map.name;
        self.on_placed(cx, name);
        if let Some(child) = self.named.get_mut(&name)
            && let Some(ticket) = child.ticket.take()
        {
            cx.emit(Effect::Register(name, map.size()));
            cx.answer(ticket, Ok(Reply::Spawned(name)));
            child.map = Some(map);
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        let within =
            format!("within {} s (pmix.spawn-timeout)", cx.options.spawn_timeout.as_secs_f64());
        if let Some((spawn, _)) = self.unnamed.remove(&ticket) {
            let cause = format!("the job's first node did not answer {within}");
            refuse(cx, ticket, &label(&spawn), &cause, Refusal::Timeout);
        } else if let Some((&name, _)) =
            self.named.iter().find(|(_, child)| child.ticket == Some(ticket))
            && let Some(unplaced) = self.unplaced(name)
        {
            let mut cause = format!("no cores came free {within}");
            if unplaced.no_cores.is_some() {
                cause += &format!(": {}", unplaced.causes());
            }
            self.give_up(cx, name, &cause, Refusal::Timeout);
        }
    }

    /// For a child that has not been placed.
    fn give_up(&mut self, cx: &mut Context, name: Namespace, cause: &str, refusal: Refusal) {
        if self.unplaced(name).is_some_and(|unplaced| unplaced.queue == Queue::Submitted) {
            cx.emit(Effect::Withdraw(name));
        }
        if let Some(Child { ticket: Some(ticket), label, .. }) = self.remove(cx, name) {
            refuse(cx, ticket, &label, cause, refusal);
        }
    }

    fn remove(&mut self, cx: &mut Context, name: Namespace) -> Option<Child> {
        let child = self.named.remove(&name)?;
        self.timers.cancel(name);
        cx.send(cx.home(), JobsMessage::ChildEnded { name });
        if !matches!(child.stage, Stage::Separate) {
            self.return_cores(cx, name);
        }
        Some(child)
    }

    /// The job that has spawned them is being killed.
    pub fn cancel_all(&mut self, cx: &mut Context) {
        let note = "no longer wanted by its parent";
        for name in self.names().collect::<Vec<_>>() {
            let Some(child) = self.named.get_mut(&name) else { continue };
            child.cancelled = true;
            match child.stage {
                Stage::Unplaced(_) => self.give_up(cx, name, note, Refusal::CannotStart),
                Stage::Separate => cx.emit(Effect::Cancel(name)),
                Stage::Inside(leader) => {
                    let failure = Failure { status: 1, note: note.to_owned() };
                    cx.tell_jobs(vec![leader], JobsMessage::Kill { failure, abandoned: false });
                }
            }
        }
    }

    /// Returns the status of a child that has failed after it had started.
    pub fn on_ended(
        &mut self,
        cx: &mut Context,
        name: Namespace,
        failure: Option<Failure>,
    ) -> Option<u8> {
        if let (Some(unplaced), Some(failure)) = (self.unplaced(name), &failure) {
            unplaced.queue = Queue::Refused(failure.note.clone());
            let hope = unplaced.no_cores.as_ref().map_or(Hope::None, |&(_, hope)| hope);
            self.do_without_queue(cx, name, hope);
            return None;
        }
        let child = self.remove(cx, name)?;
        match (child.ticket, &failure) {
            (Some(ticket), Some(failure)) => {
                refuse(cx, ticket, &child.label, &failure.note, Refusal::CannotStart);
                return None;
            }
            // A child can end before the message that it has started arrives.
            (Some(ticket), None) => cx.answer(ticket, Ok(Reply::Spawned(name))),
            (None, _) => {}
        }
        if let Some(parent) = child.to_notify {
            cx.emit(Effect::NotifyEnd { parent, child: name, failure: failure.clone() });
        }
        let (Some(Failure { status, note }), false) = (failure, child.cancelled) else {
            return None;
        };
        cx.log(Level::Error, format!("{} as job {name}, failed: {note}", child.label));
        Some(status)
    }

    pub fn map_of(&self, name: Namespace) -> Option<&Arc<JobMap>> {
        self.named.get(&name)?.map.as_ref()
    }

    pub fn contains(&self, name: Namespace) -> bool {
        self.named.contains_key(&name)
    }

    pub fn names(&self) -> impl Iterator<Item = Namespace> + '_ {
        self.named.keys().copied()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn is_empty(&self) -> bool {
        self.unnamed.is_empty() && self.named.is_empty()
    }
}

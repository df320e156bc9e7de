//! `PMIx_Spawn` (`MPI_Comm_spawn`): the jobs that local ranks have spawned, and where each runs.
//!
//! 1. The spawning node sends `ReserveName` to its home, and gets `NameReserved`.
//! 2. It sends `FindCores` to the allocation's leader. On `CoresReserved`, it has its host sign the
//!    child, and sends `StartChild` to the child's nodes. On `NoCores`, it has its host run the child as
//!    a job of its own. That child waits for cores and in the host's queue at once, and takes whichever
//!    comes first.
//! 3. The child's leader sends `ChildLaunched` to the home, which sends `Started` to the spawning node.
//!    That answers the rank.
//! 4. When the host or an `Ended` says that the child has ended, the spawning node sends `ChildEnded`
//!    to the home, and `ReturnCores`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use crate::input::{Ticket, Time};
use crate::job::{
    Child, ChildEvent, Endpoint, Failure, JobMap, Level, Namespace, Origin, Spawn, SpawnMode,
};
use crate::protocol::allocation::MAX_CHILDREN;
use crate::protocol::engine::{Change, Context, Deadlines, Effect};
use crate::protocol::messages::{AllocationMessage, Blocker, ChildrenMessage, LifecycleMessage};
use crate::requests::{Refusal, Reply};

/// How long a spawn that does not fit waits for cores before it is submitted or refused. Ranks that have
/// just ended, or are about to, have given their cores back by then.
const CORES_PATIENCE: Duration = Duration::from_millis(300);

/// The most spawn hints that get a warning, so that a flood of made-up ones cannot fill the job's output.
const MAX_IGNORED_HINTS: usize = 100;

#[derive(Default)]
pub struct Children {
    /// The spawns that wait for the home to name their child.
    unnamed: BTreeMap<Ticket, Spawn>,
    named: BTreeMap<Namespace, NamedChild>,
    /// The unimplemented hints that the user has been warned of.
    ignored_hints: BTreeSet<String>,
    timers: Deadlines<Namespace>,
}

/// A child that has its namespace, and has not ended.
struct NamedChild {
    /// The ticket of the `PMIx_Spawn`, until that has been answered.
    ticket: Option<Ticket>,
    /// The child's program and parent rank, for messages to the user.
    label: String,
    stage: Stage,
    map: Option<Arc<JobMap>>,
    cancelled: bool,
}

enum Stage {
    Unplaced(Box<Unplaced>),
    /// It runs on the allocation's cores, with this leader.
    Inside(Endpoint),
    /// The host runs it as a job of its own.
    Separate,
}

/// A child that has no cores yet. `pmix.spawn-timeout` applies only to this stage.
struct Unplaced {
    child: Child,
    /// Why the child does not fit on the allocation's cores.
    no_cores: Option<(String, Blocker)>,
    queue: Queue,
}

/// Whether an unplaced child waits in the host's queue, as a job of its own.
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
        cx.emit(Effect::Submit(Box::new(self.child.clone())));
    }

    fn causes(&self) -> String {
        match (&self.no_cores, &self.queue) {
            (Some((inside, _)), Queue::Refused(cause)) => {
                format!("{inside}; as a job of its own, {cause}")
            }
            (Some((cause, _)), _) | (None, Queue::Refused(cause)) => cause.clone(),
            (None, _) => "no cores were found for it".to_owned(),
        }
    }
}

impl Children {
    pub fn spawn(&mut self, cx: &mut Context, ticket: Ticket, spawn: Spawn) {
        for hint in &spawn.ignored {
            if self.ignored_hints.len() < MAX_IGNORED_HINTS
                && self.ignored_hints.insert(hint.clone())
            {
                let text = format!("the spawn hint {hint} is not implemented, and has no effect");
                cx.log(Level::Warning, text);
            }
        }
        cx.send(cx.home(), AllocationMessage::ReserveName { ticket, port: spawn.port() });
        self.unnamed.insert(ticket, spawn);
    }

    pub fn on_message(&mut self, cx: &mut Context, message: ChildrenMessage) {
        match message {
            ChildrenMessage::NameReserved { ticket, name } => {
                self.on_name_reserved(cx, ticket, name)
            }
            ChildrenMessage::CoresReserved { map } => self.on_cores_reserved(cx, map),
            ChildrenMessage::NoCores { name, cause, blocker } => {
                self.on_no_cores(cx, name, cause, blocker)
            }
            ChildrenMessage::Started { map } => self.on_started(cx, map),
            ChildrenMessage::Ended { name, failure } => self.on_ended(cx, name, failure),
        }
    }

    pub fn on_event(&mut self, cx: &mut Context, name: Namespace, event: ChildEvent) {
        // A child on the allocation's cores may have been submitted too, and withdrawn. Events of that
        // withdrawn job say nothing about the child.
        if self.named.get(&name).is_some_and(|child| matches!(child.stage, Stage::Inside(_))) {
            return;
        }
        match event {
            ChildEvent::Placed => self.on_placed(cx, name),
            ChildEvent::Ended(failure) => self.on_ended(cx, name, failure),
        }
    }

    fn on_name_reserved(&mut self, cx: &mut Context, ticket: Ticket, name: Option<Namespace>) {
        match (self.unnamed.remove(&ticket), name) {
            (Some(spawn), Some(name)) => self.seek_cores(cx, ticket, name, spawn),
            (Some(spawn), None) => {
                let cause =
                    format!("a job and its descendants may spawn at most {MAX_CHILDREN} jobs");
                refuse(cx, ticket, &label(&spawn), &cause, Refusal::CannotStart);
            }
            // The spawn has timed out meanwhile.
            (None, Some(name)) => cx.send(
                cx.home(),
                AllocationMessage::ChildEnded { name, has_run: false, failure: None },
            ),
            (None, None) => {}
        }
    }

    fn seek_cores(&mut self, cx: &mut Context, ticket: Ticket, name: Namespace, spawn: Spawn) {
        let (label, Spawn { parent, apps, .. }) = (label(&spawn), spawn);
        let programs = apps.iter().map(|app| (app.ranks.len(), app.mapping.clone())).collect();
        let (spawner, output) = (cx.me.address(), cx.spec.output_owner(parent.rank));
        let library = cx.library.clone();
        let child = Child { origin: Origin { name, parent, spawner, output, library }, apps };
        let mut unplaced = Box::new(Unplaced { child, no_cores: None, queue: Queue::NotSubmitted });
        match cx.spec.options.spawn {
            SpawnMode::Job => unplaced.submit(cx),
            _ => cx.send(cx.allocation_leader, AllocationMessage::FindCores { name, programs }),
        }
        let (ticket, stage) = (Some(ticket), Stage::Unplaced(unplaced));
        self.named.insert(name, NamedChild { ticket, label, stage, map: None, cancelled: false });
    }

    fn unplaced(&mut self, name: Namespace) -> Option<&mut Unplaced> {
        match &mut self.named.get_mut(&name)?.stage {
            Stage::Unplaced(unplaced) => Some(unplaced),
            Stage::Inside(_) | Stage::Separate => None,
        }
    }

    fn on_no_cores(&mut self, cx: &mut Context, name: Namespace, cause: String, blocker: Blocker) {
        let may_submit = cx.spec.options.spawn == SpawnMode::Auto;
        let Some(unplaced) = self.unplaced(name) else { return };
        unplaced.no_cores = Some((cause, blocker));
        match blocker {
            _ if !may_submit => self.limit_wait_for_cores(cx, name, blocker),
            Blocker::OtherChildren => self.timers.set(name, cx.after(CORES_PATIENCE)),
            Blocker::Ranks | Blocker::TooFewCores => unplaced.submit(cx),
        }
    }

    /// For a child that cannot run as a job of its own: sets when to stop waiting for the allocation's
    /// cores. If other children hold them, only `pmix.spawn-timeout` ends the wait.
    fn limit_wait_for_cores(&mut self, cx: &Context, name: Namespace, blocker: Blocker) {
        match blocker {
            Blocker::OtherChildren => {}
            Blocker::Ranks => self.timers.set(name, cx.after(CORES_PATIENCE)),
            Blocker::TooFewCores => self.timers.set(name, cx.now),
        }
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        while let Some(name) = self.timers.pop_due(cx.now) {
            let may_submit = cx.spec.options.spawn == SpawnMode::Auto;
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

    /// Starts a child on the cores reserved for it. If the child has been given up or placed by the host
    /// meanwhile, `ReturnCores` has been sent already.
    fn on_cores_reserved(&mut self, cx: &mut Context, map: Arc<JobMap>) {
        let Some(child) = self.named.get_mut(&map.name) else { return };
        let Stage::Unplaced(unplaced) = &child.stage else { return };
        if unplaced.queue == Queue::Submitted {
            cx.emit(Effect::Withdraw(map.name));
        }
        let leader = map.leading_endpoint();
        cx.emit(Effect::Sign(Box::new(unplaced.child.clone()), map));
        child.stage = Stage::Inside(leader);
    }

    fn on_placed(&mut self, cx: &mut Context, name: Namespace) {
        if let Some(child) = self.named.get_mut(&name)
            && matches!(child.stage, Stage::Unplaced(_))
        {
            child.stage = Stage::Separate;
            self.return_cores(cx, name);
        }
    }

    fn return_cores(&self, cx: &mut Context, name: Namespace) {
        if cx.spec.options.spawn != SpawnMode::Job {
            cx.send(cx.allocation_leader, AllocationMessage::ReturnCores { name, ranks: None });
        }
    }

    fn on_started(&mut self, cx: &mut Context, map: Arc<JobMap>) {
        let name = map.name;
        self.on_placed(cx, name);
        if let Some(child) = self.named.get_mut(&name)
            && let Some(ticket) = child.ticket.take()
        {
            cx.emit(Effect::Register(name, Some(map.clone())));
            cx.answer(ticket, Ok(Reply::Spawned(name)));
            child.map = Some(map);
        }
    }

    pub fn time_out(&mut self, cx: &mut Context, ticket: Ticket) {
        let seconds = cx.spec.options.spawn_timeout.as_secs_f64();
        let within = format!("within {seconds} s (pmix.spawn-timeout)");
        if let Some(spawn) = self.unnamed.remove(&ticket) {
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

    /// Refuses the spawn of a child that has no cores yet.
    fn give_up(&mut self, cx: &mut Context, name: Namespace, cause: &str, refusal: Refusal) {
        if self.unplaced(name).is_some_and(|unplaced| unplaced.queue == Queue::Submitted) {
            cx.emit(Effect::Withdraw(name));
        }
        if let Some(NamedChild { ticket: Some(ticket), label, .. }) =
            self.remove(cx, name, false, None)
        {
            refuse(cx, ticket, &label, cause, refusal);
        }
    }

    fn remove(
        &mut self,
        cx: &mut Context,
        name: Namespace,
        has_run: bool,
        failure: Option<Failure>,
    ) -> Option<NamedChild> {
        let child = self.named.remove(&name)?;
        self.timers.cancel(name);
        cx.send(cx.home(), AllocationMessage::ChildEnded { name, has_run, failure });
        if !matches!(child.stage, Stage::Separate) {
            self.return_cores(cx, name);
        }
        Some(child)
    }

    /// Ends all children, as the job that has spawned them is being killed.
    pub fn cancel_all(&mut self, cx: &mut Context) {
        let note = "no longer wanted by its parent";
        for name in self.named.keys().copied().collect::<Vec<_>>() {
            let Some(child) = self.named.get_mut(&name) else { continue };
            child.cancelled = true;
            match child.stage {
                Stage::Unplaced(_) => self.give_up(cx, name, note, Refusal::CannotStart),
                Stage::Separate => cx.emit(Effect::Cancel(name)),
                Stage::Inside(leader) => {
                    let kill =
                        LifecycleMessage::Kill { failure: Failure::new(note), abandoned: false };
                    cx.tell_jobs(vec![leader], kill);
                }
            }
        }
    }

    fn on_ended(&mut self, cx: &mut Context, name: Namespace, failure: Option<Failure>) {
        if let (Some(unplaced), Some(failure)) = (self.unplaced(name), &failure) {
            unplaced.queue = Queue::Refused(failure.note.clone());
            let blocker =
                unplaced.no_cores.as_ref().map_or(Blocker::TooFewCores, |&(_, blocker)| blocker);
            return self.limit_wait_for_cores(cx, name, blocker);
        }
        let has_run =
            failure.is_none() || self.named.get(&name).is_some_and(|child| child.map.is_some());
        let Some(child) = self.remove(cx, name, has_run, failure.clone()) else { return };
        let mut status = None;
        match (child.ticket, failure) {
            (Some(ticket), Some(failure)) => {
                refuse(cx, ticket, &child.label, &failure.note, Refusal::CannotStart)
            }
            // A child can end before the message that it has started arrives.
            (Some(ticket), None) => cx.answer(ticket, Ok(Reply::Spawned(name))),
            (None, Some(failure)) if !child.cancelled && cx.termination().is_none() => {
                let text = format!("{} as job {name}, failed: {}", child.label, failure.note);
                cx.log(Level::Error, text);
                status = Some(failure.status);
            }
            (None, _) => {}
        }
        cx.note(Change::ChildEnded(name, status));
    }

    /// The children that have not ended, with the maps of those that have started.
    pub fn maps(&self) -> impl Iterator<Item = (Namespace, Option<&Arc<JobMap>>)> {
        self.named.iter().map(|(&name, child)| (name, child.map.as_ref()))
    }

    pub fn contains(&self, name: Namespace) -> bool {
        self.named.contains_key(&name)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn is_empty(&self) -> bool {
        self.unnamed.is_empty() && self.named.is_empty()
    }
}

//! One node of one job: joins libpmix's upcalls, the protocol and a [`Host`].
#![forbid(unsafe_code)]

mod children;
mod commands;
mod event_log;
mod host;
mod library;
mod seating;

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flux_pmix_libpmix::version_text;

use crate::job::command::Command;
use crate::job::spawn::{InsideJob, SeparateJob};
use crate::job::{
    Allocation, Ending, Failure, IdSet, Job, Level, Namespace, Policies, Proc, Rank, Refusal,
    Reply, Request, SpawnMode, Stream,
};
pub use crate::launch::binding::own_cpus;
use crate::launch::environment::{self, Changes};
use crate::launch::plan::Plan;
use crate::launch::scratch;
pub use crate::launch::scratch::ScratchDir;
use crate::pmix::{Completion, Library, Server, Upcall, Waker, notify};
use crate::protocol::{ABORT_HOLD, ChildEvent, Config, Effect, Input, Overlay, Protocol, Ticket};
use children::Children;
use commands::{Audience, Commands, Here};
use event_log::EventLog;
pub use host::Host;
#[doc(hidden)]
pub use host::InsideRank;
use seating::Seating;

/// What a host knows beyond the [`Job`].
pub(crate) struct Setup {
    pub policies: Policies,
    pub allocation: Allocation,
    /// The logical numbers of this node's cores in that, if they are not all that it may use.
    pub cores: Option<IdSet>,
    pub plan: Plan,
}

/// The host calls [`Node::handle`] with each input, and with [`Input::Tick`] when woken or when
/// [`Node::deadline`] comes. It ends with [`Node::stop`].
pub struct Node {
    job: Job,
    library: &'static Library,
    server: Server,
    protocol: Protocol,
    started: Instant,
    /// With the job that it reads from, for a get.
    pending: BTreeMap<Ticket, (Completion, Option<Namespace>)>,
    last_ticket: Ticket,
    event_log: EventLog,
    /// Ranks that wait in `PMIx_Abort`, with the time at which each may go on.
    aborting: VecDeque<(Instant, Completion)>,
    children: Children,
    commands: Commands,
    /// Made when first needed, as that reads the topology.
    seating: Option<Seating>,
    cores: Option<IdSet>,
    cores_per_rank: u32,
    /// The local ranks of the host's own job that have not ended.
    running: IdSet,
}

impl Node {
    pub fn start(job: Job, overlay: Overlay, wake: Waker, host: &mut impl Host) -> Result<Self> {
        let policies = Policies { spawn: SpawnMode::Job, ..Policies::default() };
        let setup = Setup {
            policies,
            allocation: Allocation::default(),
            cores: None,
            plan: Plan::default(),
        };
        Self::start_with(job, setup, overlay, wake, host)
    }

    pub(crate) fn start_with(
        mut job: Job,
        setup: Setup,
        overlay: Overlay,
        wake: Waker,
        host: &mut impl Host,
    ) -> Result<Self> {
        let library = library::load_for(&job)?;
        let (version, choice) = (version_text(library.version), &library.choice);
        let path = choice.path.display();
        host.log(
            Level::Debug,
            &format!("serving with OpenPMIx {version} from {path} ({})", choice.reason),
        );
        if let Some(hazard) = environment::hazard(&job)
            && job.is_leader()
        {
            host.log(Level::Warning, &hazard);
        }
        scratch::check_space(&job.tmpdir)?;
        for dir in job.local_ranks().iter().map(|rank| job.rank_dir(rank)) {
            fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        }
        let mut seating = None;
        let server = Server::start_empty(library, &job, wake)?.or_stop(|server| {
            if setup.plan.mappings.iter().any(|mapping| mapping.bind_to.is_some()) {
                let seating = seating.insert(Seating::new(server, &job, setup.cores.as_ref())?);
                job.binding = seating.add(&job, &setup.plan.mappings);
            }
            server.holds_ranks = setup.policies.hold;
            server.register(&job, 0)
        })?;
        let mut protocol = Protocol::new(Config {
            job: job.map.clone(),
            me: job.address(),
            overlay,
            apps: job.apps.clone(),
            options: job.options.clone(),
            series: library.version.0 as u8,
            spawner: job.parent.map(|(_, node)| node),
        });
        let (started, cores_per_rank) = (Instant::now(), setup.allocation.cores_per_rank);
        let mut commands = Commands::new(&setup.policies);
        if let Some(rules) = setup.plan.rules {
            protocol
                .follow_mpirun(job.is_leader().then(|| commands.take_time_limit(rules)).flatten());
            if let (Some(seating), true) = (&seating, rules.report_bindings) {
                seating.report(&job, host);
            }
        }
        protocol.set_spawning(setup.policies.spawn, setup.allocation);
        Ok(Self {
            children: Children::default(),
            commands,
            seating,
            cores: setup.cores,
            cores_per_rank,
            running: job.local_ranks(),
            job,
            library,
            server,
            protocol,
            started,
            pending: BTreeMap::new(),
            last_ticket: 0,
            event_log: EventLog::default(),
            aborting: VecDeque::new(),
        })
    }

    pub fn job(&self) -> &Job {
        &self.job
    }

    pub fn environment(&self, rank: Rank) -> Result<Changes> {
        let mut changes = environment::for_rank(&self.job, rank);
        changes.set.extend(self.server.contact_variables(rank)?);
        Ok(changes)
    }

    /// The CPUs that a local rank has been told it runs on.
    pub fn cpus(&self, rank: Rank) -> Option<&IdSet> {
        self.server.cpus(rank)
    }

    /// The CPUs that the host is to bind a local rank to, if a mapping says so.
    pub(crate) fn mapped_cpus(&self, rank: Rank) -> Option<&IdSet> {
        self.seating.as_ref()?.cpus(Proc { job: self.job.map.name, rank })
    }

    pub fn handle(&mut self, input: Input, host: &mut impl Host) {
        self.note_process(self.job.map.name, &input, host);
        // Upcalls first: a rank finalizes before it exits, and must be seen to.
        for upcall in self.server.upcalls() {
            if let Some(input) = self.admit(upcall, host) {
                self.feed(input);
            }
        }
        self.feed(input);
        while self.aborting.front().is_some_and(|&(until, _)| until <= Instant::now())
            && let Some((_, done)) = self.aborting.pop_front()
        {
            done.answer(Ok(Reply::Done));
        }
        self.give_due_commands();
        while let Some(effect) = self.protocol.poll_effect() {
            if let Err(error) = self.carry_out(self.job.map.name, effect, host) {
                host.fail(1, &format!("PMIx failed on {}: {error:#}", self.job.host()));
            }
            self.give_due_commands();
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let protocols = self.protocol.deadline().and_then(|time| self.started.checked_add(time));
        let aborting = self.aborting.front().map(|&(until, _)| until);
        [protocols, aborting, self.commands.deadline()].into_iter().flatten().min()
    }

    /// Leads to [`Host::report`], after the next [`Self::handle`] at the earliest.
    pub(crate) fn command(&mut self, command: Command, silent: IdSet) -> Ticket {
        self.give_command(command, silent, Audience::Host)
    }

    /// Ends `pmix.hold` on all nodes, with the next [`Self::handle`].
    pub(crate) fn release_held(&mut self) {
        self.commands.release_all();
    }

    /// The host will end the job this long from now.
    pub(crate) fn set_time_left(&mut self, left: Option<Duration>) {
        self.commands.set_time_left(left.filter(|_| self.job.is_leader()));
    }

    fn give_command(&mut self, command: Command, silent: IdSet, audience: Audience) -> Ticket {
        self.last_ticket += 1;
        self.commands.asking(self.last_ticket, command.clone(), audience);
        self.feed(Input::Request(self.last_ticket, Request::Command { command, silent }));
        self.last_ticket
    }

    fn give_due_commands(&mut self) {
        for (command, audience) in self.commands.take_due() {
            self.give_command(command, IdSet::default(), audience);
        }
    }

    fn commands(&mut self) -> (&mut Commands, Here<'_>) {
        let Self { commands, job, library, server, protocol, started, .. } = self;
        (commands, Here { job, library, server, protocol, now: started.elapsed() })
    }

    /// Ends the job this long after a rank has ended without finalizing cleanly.
    pub(crate) fn set_exit_timeout(&mut self, timeout: Duration) {
        self.protocol.set_exit_timeout(timeout);
    }

    pub fn stop(self, host: &mut impl Host) {
        for child in self.protocol.children() {
            if let Err(error) = host.cancel(child) {
                host.log(
                    Level::Warning,
                    &format!("cannot cancel the spawned job {child}: {error:#}"),
                );
            }
        }
        drop((self.pending, self.aborting));
        if let Err(error) = self.server.stop() {
            host.log(Level::Warning, &format!("{error:#}"));
        }
    }

    fn feed(&mut self, input: Input) {
        self.protocol.handle(self.started.elapsed(), input);
    }

    fn note_process(&mut self, job: Namespace, input: &Input, host: &mut impl Host) {
        match *input {
            Input::Of(job, ref input) => self.note_process(job, input, host),
            Input::Forked { rank, pid } => {
                if let Err(error) = self.server.rank_forked(Proc { job, rank }, pid) {
                    host.log(
                        Level::Warning,
                        &format!("rank {rank} gets no PMIX_PROC_PID: {error:#}"),
                    );
                }
            }
            Input::Exited(rank, _) => {
                self.server.process_ended(Proc { job, rank });
                if job == self.job.map.name {
                    self.running.remove(rank);
                }
                if let Some(seating) = &mut self.seating {
                    seating.remove(Proc { job, rank });
                }
            }
            _ => {}
        }
    }

    fn take_seating(&mut self) -> Result<Seating> {
        if let Some(seating) = self.seating.take() {
            return Ok(seating);
        }
        let mut seating = Seating::new(&self.server, &self.job, self.cores.as_ref())?;
        seating.add_running(&self.server, &self.job, &self.running, self.cores_per_rank);
        Ok(seating)
    }

    fn keep(&mut self, request: &Request, done: Completion) -> Ticket {
        let source = match request {
            Request::Fetch { target: Proc { job, .. }, .. } | Request::JobInfo { job, .. } => {
                Some(*job)
            }
            _ => None,
        };
        self.last_ticket += 1;
        self.pending.insert(self.last_ticket, (done, source));
        self.last_ticket
    }

    fn output(&self, source: Proc, stream: Stream, text: String, host: &mut impl Host) {
        let text = if text.ends_with('\n') { text } else { text + "\n" };
        match self.children.get(source.job) {
            Some(inside) => host.output_as(inside.output, stream, &text),
            None => host.output(source.rank, stream, &text),
        }
    }

    /// Deals with an upcall, or turns it into the protocol's input.
    fn admit(&mut self, upcall: Upcall, host: &mut impl Host) -> Option<Input> {
        let of = |proc: Proc, input| Some(Input::Of(proc.job, Box::new(input)));
        match upcall {
            Upcall::OfJob(index, upcall) => {
                let job = Namespace { index, ..self.job.map.name };
                return Some(Input::Of(job, Box::new(self.admit(*upcall, host)?)));
            }
            Upcall::Connected(proc) => {
                let (commands, here) = self.commands();
                if let Err(error) = commands.on_connected(here, proc, host) {
                    host.fail(1, &format!("cannot hold rank {}: {error:#}", proc.rank));
                }
                return of(proc, Input::Connected(proc.rank));
            }
            Upcall::Finalized(proc) => return of(proc, Input::Finalized(proc.rank)),
            Upcall::Dropped(rank, during) => return Some(Input::Dropped(rank, during)),
            Upcall::Waiting => return Some(Input::Waiting),
            Upcall::Raised { event, beyond_job } => {
                return Some(Input::Raised { event, beyond_job });
            }
            Upcall::Committed(rank, read) => return Some(Input::Committed(rank, read)),
            Upcall::Completed(what) if self.children.are_all_local(&self.job, &what) => {
                return Some(Input::CompletedLocally(what));
            }
            Upcall::Completed(_) => {}
            Upcall::Executed(number, findings) => return Some(Input::Executed(number, findings)),
            Upcall::Released => self.release_held(),
            Upcall::Request(mut request, done) => match self.complete(&mut request, host) {
                Ok(()) => return Some(Input::Request(self.keep(&request, done), request)),
                Err(error) => {
                    host.log(Level::Error, &format!("{error:#}"));
                    done.answer(Err(Refusal::CannotStart));
                }
            },
            Upcall::Incomplete(request, done) if self.job.map.fault_tolerant => {
                return Some(Input::Request(self.keep(&request, done), request));
            }
            Upcall::Incomplete(request, done) => {
                // The ranks get no answer, and the job ends; see `Quirk::IgnoresFenceErrors`.
                self.keep(&request, done);
                let job = if let [job] = request.jobs()[..] { job } else { self.job.map.name };
                return Some(Input::Of(job, Box::new(Input::MemberLost)));
            }
            Upcall::Abort { source, code, message, done } => {
                let colon = if message.is_empty() { "" } else { ": " };
                let line =
                    format!("rank {} called abort with code {code}{colon}{message}", source.rank);
                self.output(source, Stream::Stderr, line, host);
                self.aborting.push_back((Instant::now() + ABORT_HOLD, done));
                // Only eight bits of a code survive, and a failure must not turn into success.
                let status = if code == 0 { 0 } else { (code as u8).max(1) };
                return of(source, Input::Abort { rank: source.rank, status });
            }
            Upcall::Output { source, stream, text } => self.output(source, stream, text, host),
            Upcall::Log(level, text) => host.log(level, &text),
            Upcall::Notified(line) => {
                let (level, text) = self.event_log.entry(line, self.job.host());
                host.log(level, &text);
            }
            Upcall::Broken(cause) => {
                host.fail(1, &format!("PMIx failed on {}: {cause}", self.job.host()))
            }
        }
        None
    }

    fn complete(&mut self, request: &mut Request, host: &mut impl Host) -> Result<()> {
        let Request::DirectedSpawn(spawn, directives) = request else { return Ok(()) };
        let rank = spawn.parent.rank;
        let completed = self.take_seating().and_then(|seating| {
            self.children.complete(
                &self.job,
                self.seating.insert(seating),
                (spawn, directives),
                host,
            )
        });
        completed.with_context(|| format!("cannot start what rank {rank} spawned"))
    }

    /// `job` is the one whose ranks the effect is on, if it is on ranks.
    fn carry_out(&mut self, job: Namespace, effect: Effect, host: &mut impl Host) -> Result<()> {
        match effect {
            Effect::Of(job, effect) => self.carry_out(job, *effect, host)?,
            Effect::Send { to, message } => {
                to.iter().try_for_each(|&to| host.send(to, &message))?
            }
            Effect::Answer(ticket, answer) => {
                if let Some((done, _)) = self.pending.remove(&ticket) {
                    done.answer(answer);
                } else if let Some(failure) =
                    self.commands.on_answer(&self.job, ticket, answer, host)
                {
                    self.feed(Input::Broken(failure));
                }
            }
            Effect::Execute(number, command) => {
                let (commands, here) = self.commands();
                commands.execute(here, number, command, host)?
            }
            Effect::Stalled => self.commands.on_stall(host),
            Effect::ReadCommitted { rank, ended } => {
                self.server.read_committed_by(Proc { job, rank }, ended)?
            }
            Effect::Inspect => {
                self.feed(Input::Of(job, Box::new(Input::Inspected(self.server.waits_in(job)))))
            }
            Effect::Deliver(event) => self.server.deliver(&event)?,
            Effect::Died(proc) => {
                let to = if self.children.is_empty() { None } else { Some(job) };
                notify::death(self.library, proc, self.protocol.ending_of(proc), to)?
            }
            Effect::JobDied(dead) => {
                let to = if self.children.is_empty() { None } else { Some(job) };
                let map = self.protocol.map_of(dead).filter(|_| self.job.map.fault_tolerant);
                notify::job_death(self.library, dead, map.map(|map| map.size()), to)?
            }
            Effect::NotifyEnd { parent, child, failure } => {
                notify::job_end(self.library, parent, child, failure.as_ref())?
            }
            Effect::Register(name, size) => match self.protocol.map_of(name) {
                Some(map) => self.server.introduce_mapped(map, &self.job)?,
                None => self.server.introduce(name, size)?,
            },
            Effect::StartInside(job) => self.start_inside(*job, host)?,
            Effect::Signal(signal) => host.signal(job, signal),
            Effect::Submit(job) => self.submit(*job, host),
            Effect::Spawn(origin, hosts) => host.spawn(&self.job, origin, &hosts)?,
            Effect::Cancel(child) => host.cancel(child)?,
            Effect::Withdraw(child) => host.withdraw(child)?,
            Effect::Watch(job) => host.watch(job)?,
            Effect::ListJobs => host.list_jobs()?,
            Effect::Log(level, text) => host.log(level, &text),
            Effect::Fail { status, note } => host.fail(status, &note),
            Effect::Probe(node) => host.probe(node)?,
            Effect::Release if job == self.job.map.name => host.release(),
            Effect::Release => {
                self.pending.retain(|_, (_, source)| *source != Some(job));
                self.children.remove(&mut self.server, job)?
            }
        }
        Ok(())
    }

    fn submit(&mut self, mut job: SeparateJob, host: &mut impl Host) {
        library::hand_down(self.library, &mut job.origin);
        let name = job.origin.name;
        match host.submit(&self.job, job) {
            Ok(false) => {}
            Ok(true) => self.feed(Input::Child(name, ChildEvent::Placed)),
            Err(error) => {
                let failure = Failure { status: 1, note: format!("{error:#}") };
                self.feed(Input::Child(name, ChildEvent::Ended(Some(failure))));
            }
        }
    }

    /// The ranks that cannot be started count as having exited, so that their job can end.
    fn start_inside(&mut self, job: InsideJob, host: &mut impl Host) -> Result<()> {
        let (name, ranks) = (job.map.name, job.map.ranks_at(self.job.address().broker()));
        let mut seating = self.take_seating()?;
        let mut outcome = self.children.add(&self.job, &mut self.server, &mut seating, job);
        let mut inputs = Vec::new();
        for rank in ranks.iter() {
            outcome = outcome.and_then(|()| {
                let pid = self.children.start_rank(
                    &self.server,
                    &seating,
                    Proc { job: name, rank },
                    host,
                )?;
                inputs.push(Input::Forked { rank, pid });
                Ok(())
            });
        }
        self.seating = Some(seating);
        if let Err(error) = outcome {
            let unstarted = ranks.iter().skip(inputs.len());
            inputs.push(Input::Broken(Failure { status: 1, note: format!("{error:#}") }));
            inputs.extend(unstarted.map(|rank| Input::Exited(rank, Ending::Code(1))));
        }
        for input in inputs.into_iter().chain([Input::Launched]) {
            self.note_process(name, &input, host);
            self.feed(Input::Of(name, Box::new(input)));
        }
        Ok(())
    }
}

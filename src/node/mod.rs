//! One node of one job: joins libpmix's upcalls, the protocol and a [`Host`].
#![forbid(unsafe_code)]

mod event_log;
mod host;
mod library;

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use flux_pmix_libpmix::version_text;

use crate::job::{Failure, IdSet, Job, Level, Rank, Refusal, Reply, Request, Stream};
pub use crate::launch::binding::own_cpus;
use crate::launch::environment::{self, Changes};
use crate::launch::scratch;
pub use crate::launch::scratch::ScratchDir;
use crate::pmix::{Completion, Library, Server, Upcall, Waker};
use crate::protocol::{ABORT_HOLD, ChildEvent, Config, Effect, Input, Overlay, Protocol, Ticket};
use event_log::EventLog;
pub use host::Host;

/// The host calls [`Node::handle`] with each input, and with [`Input::Tick`] when woken or when
/// [`Node::deadline`] comes. It ends with [`Node::stop`].
pub struct Node {
    job: Job,
    library: &'static Library,
    server: Server,
    protocol: Protocol,
    started: Instant,
    pending: HashMap<Ticket, Completion>,
    last_ticket: Ticket,
    event_log: EventLog,
    /// Ranks that wait in `PMIx_Abort`, with the time at which each may go on.
    aborting: VecDeque<(Instant, Completion)>,
}

impl Node {
    pub fn start(job: Job, overlay: Overlay, wake: Waker, host: &mut impl Host) -> Result<Self> {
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
        let server = Server::start(library, &job, wake)?;
        let protocol = Protocol::new(Config {
            job: job.map.clone(),
            me: job.address(),
            overlay,
            apps: job.apps.clone(),
            options: job.options.clone(),
            series: library.version.0 as u8,
            spawner: job.parent.map(|(_, node)| node),
        });
        let started = Instant::now();
        Ok(Self {
            job,
            library,
            server,
            protocol,
            started,
            pending: HashMap::new(),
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

    pub fn handle(&mut self, input: Input, host: &mut impl Host) {
        match input {
            Input::Forked { rank, pid } => {
                if let Err(error) = self.server.rank_forked(rank, pid) {
                    host.log(
                        Level::Warning,
                        &format!("rank {rank} gets no PMIX_PROC_PID: {error:#}"),
                    );
                }
            }
            Input::Exited(rank, _) => self.server.rank_ended(rank),
            _ => {}
        }
        // Upcalls first: a rank finalizes before it exits, and must be seen to.
        for upcall in self.server.upcalls() {
            if let Some(input) = self.admit(upcall, host) {
                self.protocol.handle(self.started.elapsed(), input);
            }
        }
        self.protocol.handle(self.started.elapsed(), input);
        while self.aborting.front().is_some_and(|&(until, _)| until <= Instant::now())
            && let Some((_, done)) = self.aborting.pop_front()
        {
            done.answer(Ok(Reply::Done));
        }
        while let Some(effect) = self.protocol.poll_effect() {
            if let Err(error) = self.carry_out(effect, host) {
                host.fail(1, &format!("PMIx failed on {}: {error:#}", self.job.host()));
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let protocols = self.protocol.deadline().and_then(|time| self.started.checked_add(time));
        protocols.into_iter().chain(self.aborting.front().map(|&(until, _)| until)).min()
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

    fn keep(&mut self, done: Completion) -> Ticket {
        self.last_ticket += 1;
        self.pending.insert(self.last_ticket, done);
        self.last_ticket
    }

    /// Deals with an upcall, or turns it into the protocol's input.
    fn admit(&mut self, upcall: Upcall, host: &mut impl Host) -> Option<Input> {
        match upcall {
            Upcall::Connected(proc) => return Some(Input::Connected(proc.rank)),
            Upcall::Finalized(proc) => return Some(Input::Finalized(proc.rank)),
            Upcall::Dropped(rank, during) => return Some(Input::Dropped(rank, during)),
            Upcall::Waiting => return Some(Input::Waiting),
            Upcall::Raised { event, beyond_job } => {
                return Some(Input::Raised { event, beyond_job });
            }
            Upcall::Committed(rank, read) => return Some(Input::Committed(rank, read)),
            Upcall::Request(mut request, done) => {
                if let Request::Spawn(spawn) = &mut request
                    && let Err(error) = spawn.complete(&self.job)
                {
                    host.log(
                        Level::Error,
                        &format!("cannot start what rank {} spawned: {error:#}", spawn.parent.rank),
                    );
                    done.answer(Err(Refusal::CannotStart));
                    return None;
                }
                return Some(Input::Request(self.keep(done), request));
            }
            Upcall::Incomplete(request, done) if self.job.map.fault_tolerant => {
                return Some(Input::Request(self.keep(done), request));
            }
            Upcall::Incomplete(_, done) => {
                // The ranks get no answer, and the job ends; see `Quirk::IgnoresFenceErrors`.
                self.keep(done);
                return Some(Input::MemberLost);
            }
            Upcall::Abort { source, code, message, done } => {
                let colon = if message.is_empty() { "" } else { ": " };
                let line =
                    format!("rank {} called abort with code {code}{colon}{message}", source.rank);
                host.output(source.rank, Stream::Stderr, &as_lines(line));
                self.aborting.push_back((Instant::now() + ABORT_HOLD, done));
                // Only eight bits of a code survive, and a failure must not turn into success.
                let status = if code == 0 { 0 } else { (code as u8).max(1) };
                return Some(Input::Abort { rank: source.rank, status });
            }
            Upcall::Output { source, stream, text } => {
                host.output(source.rank, stream, &as_lines(text))
            }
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

    fn carry_out(&mut self, effect: Effect, host: &mut impl Host) -> Result<()> {
        match effect {
            Effect::Send { to, message } => {
                to.iter().try_for_each(|&to| host.send(to, &message))?
            }
            Effect::Answer(ticket, answer) => {
                if let Some(done) = self.pending.remove(&ticket) {
                    done.answer(answer);
                }
            }
            Effect::ReadCommitted { rank, ended } => self.server.read_committed(rank, ended)?,
            Effect::Inspect => {
                self.protocol.handle(self.started.elapsed(), Input::Inspected(self.server.waits()))
            }
            Effect::Deliver(event) => self.server.deliver(&event)?,
            Effect::Died(proc) => self.server.announce_death(proc)?,
            Effect::Register(job, size) => self.server.introduce(job, size)?,
            Effect::Spawn(mut origin, hosts) => {
                library::hand_down(self.library, &mut origin);
                let name = origin.name;
                if let Err(error) = host.spawn(&self.job, origin, &hosts) {
                    let ended =
                        ChildEvent::Ended(Some(Failure { status: 1, note: format!("{error:#}") }));
                    self.protocol.handle(self.started.elapsed(), Input::Child(name, ended));
                }
            }
            Effect::Cancel(child) => host.cancel(child)?,
            Effect::Watch(job) => host.watch(job)?,
            Effect::ListJobs => host.list_jobs()?,
            Effect::Log(level, text) => host.log(level, &text),
            Effect::Fail { status, note } => host.fail(status, &note),
            Effect::Probe(node) => host.probe(node)?,
            Effect::Release => host.release(),
        }
        Ok(())
    }
}

fn as_lines(text: String) -> String {
    if text.ends_with('\n') { text } else { text + "\n" }
}

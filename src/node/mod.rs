//! One node: gives libpmix's upcalls and a [`Host`]'s inputs to the protocol, and carries out the
//! effects. It decides nothing, and has no clock.
#![forbid(unsafe_code)]

mod examine;
mod host;
mod library;
mod local_jobs;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use flux_pmix_libpmix::version_text;

use crate::machine::CoreMap;
use crate::model::{
    Child, ChildEvent, Client, Command, Ending, Failure, IdSet, Input, JobSpec, Level, Namespace,
    NodeSpec, Proc, Rank, Refusal, Reply, Request, Stream, Ticket, Time,
};
use crate::pmix::{Completion, Library, Server, Upcall, Waker};
use crate::process::sampling::processes;
use crate::process::{environment, scratch};
use crate::protocol::{Effect, Protocol};
pub use host::{Host, RankLaunch};
use local_jobs::LocalJobs;

/// The host starts the ranks of its own job as [`Node::launch_of`] says. It calls [`Node::handle`]
/// with each input, and with `Input::Tick` when woken or when [`Node::deadline`] comes. It ends with
/// [`Node::stop`].
pub struct Node {
    /// The job that the host has started.
    job: Arc<JobSpec>,
    library: &'static Library,
    server: Server,
    protocol: Protocol,
    jobs: LocalJobs,
    /// The upcalls that wait for an answer. A get has the job that it reads from.
    pending: BTreeMap<Ticket, (Completion, Option<Namespace>)>,
    last_ticket: Ticket,
}

impl Node {
    pub fn new(spec: &NodeSpec, wake: Waker, host: &mut impl Host) -> Result<Self> {
        let (job, library) = (spec.job.clone(), library::load_for(&spec.job)?);
        let (version, choice) = (version_text(library.version), &library.choice);
        let path = choice.path.display();
        host.log(
            Level::Debug,
            &format!("serving with OpenPMIx {version} from {path} ({})", choice.reason),
        );
        if let Some(hazard) = environment::hazard(&job).filter(|_| job.is_leader()) {
            host.log(Level::Warning, &hazard);
        }
        scratch::check_space(&job.tmpdir)?;
        let mut server = Server::start(library, spec, wake)?;
        let mut jobs = LocalJobs::new(CoreMap::new(server.machine(), spec));
        if let Err(error) = jobs.add(&mut server, job.clone(), host) {
            // The first error is the one that explains.
            return server.stop().or(Ok(())).and(Err(error));
        }
        let protocol = Protocol::new(spec, library.version.0 as u8);
        Ok(Self { job, library, server, protocol, jobs, pending: BTreeMap::new(), last_ticket: 0 })
    }

    pub fn job(&self) -> &JobSpec {
        &self.job
    }

    /// For a local rank of the host's job.
    pub fn launch_of(&self, rank: Rank) -> Result<RankLaunch<'_>> {
        self.jobs.launch_of(&self.server, Proc { job: self.job.map.name, rank })
    }

    pub fn handle(&mut self, input: Input, host: &mut impl Host) {
        self.note_process(&input, host);
        // Upcalls first: a rank finalizes before it exits, and must be seen to.
        for upcall in self.server.upcalls() {
            self.on_upcall(upcall, host);
        }
        self.protocol.handle(host.now(), input);
        while let Some(effect) = self.protocol.poll_effect() {
            if let Err(error) = self.carry_out(effect, host) {
                self.fail(&format!("{error:#}"), host);
            }
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.protocol.deadline()
    }

    /// The input for a user's command, and the ticket with which [`Host::report`] will answer it.
    pub fn command(&mut self, command: Command, silent: IdSet) -> (Ticket, Input) {
        self.last_ticket += 1;
        let request = Request::Command { command, silent };
        (self.last_ticket, Input::Request(self.last_ticket, Client::User, request))
    }

    pub fn stop(self, host: &mut impl Host) {
        drop(self.pending);
        if let Err(error) = self.server.stop() {
            host.log(Level::Warning, &format!("{error:#}"));
        }
    }

    fn fail(&self, cause: &str, host: &mut impl Host) {
        host.fail(Failure::new(format!("PMIx failed on {}: {cause}", self.job.host())));
    }

    fn note_process(&mut self, input: &Input, host: &mut impl Host) {
        match *input {
            Input::Forked(proc, pid) => {
                if let Err(error) = self.jobs.rank_forked(&self.server, proc, pid) {
                    host.log(Level::Warning, &format!("rank {}: {error:#}", proc.rank));
                }
            }
            Input::Launched(_) => self.server.admit_ranks(),
            Input::Exited(proc, _) => {
                self.server.rank_exited(proc);
                self.jobs.cores.rank_exited(proc);
            }
            _ => {}
        }
    }

    fn on_upcall(&mut self, upcall: Upcall, host: &mut impl Host) {
        match upcall {
            Upcall::Input(input) => self.protocol.handle(host.now(), input),
            Upcall::Request(client, mut request, done) => {
                if let Request::Spawn(spawn) = &mut request
                    && let Err(error) = self.jobs.complete(spawn)
                {
                    host.log(Level::Error, &format!("{error:#}"));
                    return done.answer(Err(Refusal::CannotStart));
                }
                let source = match request {
                    Request::Fetch { target: Proc { job, .. }, .. }
                    | Request::JobInfo { job, .. } => Some(job),
                    _ => None,
                };
                self.last_ticket += 1;
                self.pending.insert(self.last_ticket, (done, source));
                self.protocol.handle(host.now(), Input::Request(self.last_ticket, client, request));
            }
            Upcall::Output { source, stream, text } => {
                let job = self.jobs.spec(source.job).unwrap_or(&self.job);
                host.output(job.output_owner(source.rank), stream, &as_line(text));
            }
            Upcall::Log(level, text) => host.log(level, &text),
            Upcall::Broken(cause) => self.fail(&cause, host),
        }
    }

    fn carry_out(&mut self, effect: Effect, host: &mut impl Host) -> Result<()> {
        match effect {
            Effect::Send { to, message } => {
                to.iter().try_for_each(|&to| host.send(to, &message))?
            }
            Effect::Answer(ticket, Ok(Reply::Report(report))) => host.report(ticket, &report),
            Effect::Answer(ticket, answer) => {
                if let Some((done, _)) = self.pending.remove(&ticket) {
                    done.answer(answer);
                }
            }
            Effect::Log(level, text) => host.log(level, &text),
            Effect::Print(owner, text) => host.output(owner, Stream::Stderr, &as_line(text)),
            Effect::AddJob(job) => self.start_job(job, host),
            Effect::RemoveJob(name) => {
                self.pending.retain(|_, (_, source)| *source != Some(name));
                self.jobs.remove(&mut self.server, name)?
            }
            Effect::Register(name, map) => self.server.register_remote_job(name, map.as_deref())?,
            Effect::Retire(name) if self.jobs.spec(name).is_some() => {}
            Effect::Retire(name) => self.server.retire(name)?,
            Effect::ReadCommitted { proc, ended } => self.server.read_committed(proc, ended)?,
            Effect::ReadWaits(job) => {
                self.protocol.handle(host.now(), Input::Waits(job, self.server.waits(job)))
            }
            Effect::Notify(notification) => self.server.notify(notification)?,
            Effect::Signal { pids, signal } => {
                pids.into_iter().for_each(|pid| processes::signal(pid, signal))
            }
            Effect::Examine {
                number, command: Command::ServerUri { .. }, mut findings, ..
            } => {
                let mut variables =
                    self.launch_of(self.job.local_ranks().first().unwrap_or(0))?.environment.set;
                variables.retain(|(name, _)| name.starts_with("PMIX_SERVER_URI"));
                findings.server_uri = variables.pop().map(|(_, uri)| uri);
                self.protocol.handle(host.now(), Input::Examined(number, findings));
            }
            Effect::Examine { number, command, ranks, findings } => {
                examine::start(number, command, ranks, findings, host.command_path())?
            }
            Effect::Submit(child) => self.submit(*child, host),
            Effect::Cancel(child) => host.cancel(child)?,
            Effect::Withdraw(child) => host.withdraw(child)?,
            Effect::Watch(job) => host.watch(job)?,
            Effect::ListJobs => host.list_jobs()?,
            Effect::Probe(node) => host.probe(node)?,
            Effect::Fail(failure) => host.fail(failure),
            Effect::Release => host.release(),
        }
        Ok(())
    }

    /// The child uses our libpmix too, whatever its own programs link.
    fn submit(&mut self, mut child: Child, host: &mut impl Host) {
        child.origin.library = Some(self.library.choice.path.clone());
        let name = child.origin.name;
        let event = match host.submit(&self.job, child) {
            Ok(false) => return,
            Ok(true) => ChildEvent::Placed,
            Err(error) => ChildEvent::Ended(Some(Failure::new(format!("{error:#}")))),
        };
        self.protocol.handle(host.now(), Input::Child(name, event));
    }

    /// The ranks that cannot be started count as having exited, so that their job can end.
    fn start_job(&mut self, job: Arc<JobSpec>, host: &mut impl Host) {
        let (name, mut inputs) = (job.map.name, Vec::new());
        let procs: Vec<_> = job.local_ranks().iter().map(|rank| Proc { job: name, rank }).collect();
        let started = self.jobs.add(&mut self.server, job, host).and_then(|()| {
            procs.iter().try_for_each(|&proc| {
                let pid = host.start_rank(self.jobs.launch_of(&self.server, proc)?)?;
                inputs.push(Input::Forked(proc, pid));
                Ok(())
            })
        });
        if let Err(error) = started {
            let unstarted = &procs[inputs.len()..];
            inputs.push(Input::Broken(name, Failure::new(format!("{error:#}"))));
            inputs.extend(unstarted.iter().map(|&proc| Input::Exited(proc, Ending::Code(1))));
        }
        for input in inputs.into_iter().chain([Input::Launched(name)]) {
            self.note_process(&input, host);
            self.protocol.handle(host.now(), input);
        }
    }
}

fn as_line(text: String) -> Vec<u8> {
    if text.ends_with('\n') { text.into() } else { (text + "\n").into() }
}

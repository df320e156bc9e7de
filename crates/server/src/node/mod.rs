//! One node: gives libpmix's upcalls and a [`Host`]'s inputs to the protocol, and carries out the
//! effects. It decides nothing, and has no clock.
#![forbid(unsafe_code)]

mod examine;
mod host;
mod last_words;
mod library;
mod local_jobs;
mod service;
mod signature;

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use anyhow::Result;
use flux_pmix_core::input::{Input, Ticket, Time};
use flux_pmix_core::inspection::Command;
use flux_pmix_core::job::{
    Activation, Child, ChildEvent, Ending, Failure, JobSpec, Level, Namespace, NodeSpec, Proc,
    Rank, Stream,
};
use flux_pmix_core::machine::{CoreMap, Machine};
use flux_pmix_core::notation::IdSet;
use flux_pmix_core::protocol::{Effect, Protocol};
use flux_pmix_core::requests::{Client, Committed, Refusal, Reply, Request};
use flux_pmix_inspect::processes;
use xxhash_rust::xxh3::xxh3_64;

use crate::pmix::{self, Completion, Port, Upcall, Waker};
use crate::rank::client::{self, ClientProcess};
use crate::rank::job_dir;
use crate::rank::oom_killer::OomKills;
pub use examine::Examination;
pub use host::{Host, RankLaunch};
use last_words::LastWords;
pub use last_words::as_line;
use local_jobs::LocalJobs;
use service::Service;

/// The host starts the ranks of its own job as [`Node::launch_of`] says. It calls [`Node::handle`]
/// with each input, and with `Input::Tick` when woken or when [`Node::deadline`] comes. While there is
/// a [`Node::unattended_port`], it calls [`Node::on_connection`] when that is readable. It ends with
/// [`Node::stop`].
pub struct Node {
    spec: NodeSpec,
    service: Service,
    protocol: Protocol,
    jobs: LocalJobs,
    /// The upcalls that wait for an answer. For a `PMIx_Get`, the namespace is that of the job that it
    /// reads from.
    pending: BTreeMap<Ticket, (Completion, Option<Namespace>)>,
    last_ticket: Ticket,
    last_words: LastWords,
    oom_kills: OomKills,
}

impl Node {
    pub fn new(spec: NodeSpec, wake: Waker, host: &mut impl Host) -> Result<Self> {
        pmix::open_inbox(wake);
        let (job, service, protocol) =
            (spec.job.clone(), Service::open(&spec)?, Protocol::new(&spec));
        let (jobs, pending) = (LocalJobs::default(), BTreeMap::new());
        let mut node = Self {
            spec,
            service,
            protocol,
            jobs,
            pending,
            last_ticket: 0,
            last_words: LastWords::default(),
            oom_kills: OomKills::from_now_on(),
        };
        node.jobs.add(job.clone());
        if job.activation.is_on() {
            job_dir::check_space(&job.tmpdir)?;
            // A process that never connects writes the trace of its crash there too.
            fs::create_dir_all(job.namespace_dir())?;
            node.carry_out(Effect::Engage, host)?;
        }
        if node.spec.serves_at_once {
            node.start_server(None, host)?;
        }
        if job.is_bound_by_us() || job.is_bound() && node.spec.serves_at_once {
            if let (None, Some(xml)) = (&node.jobs.cores, &node.spec.topology) {
                node.jobs.cores = Some(CoreMap::new(Machine::parse(xml)?.into(), &node.spec));
            }
            if let Err(error) = node.jobs.place(job.map.name) {
                node.stop(host);
                return Err(error);
            }
        }
        Ok(node)
    }

    pub fn job(&self) -> &JobSpec {
        &self.spec.job
    }

    /// What a local rank of the host's job is started with.
    pub fn launch_of(&self, rank: Rank) -> Result<RankLaunch<'_>> {
        self.launch_with_contact(Proc { job: self.job().map.name, rank })
    }

    fn launch_with_contact(&self, proc: Proc) -> Result<RankLaunch<'_>> {
        let mut launch = self.jobs.launch_of(proc)?;
        launch.environment.set.extend(self.service.port.contact_variables(self.job(), proc));
        Ok(launch)
    }

    pub fn unattended_port(&self) -> Option<&Port> {
        let Service { port, server, unserved, .. } = &self.service;
        (server.is_none() && unserved.is_none()).then_some(port)
    }

    /// The first connection of the job's owner starts the server.
    pub fn on_connection(&mut self, host: &mut impl Host) {
        let input = match self.serve_first_client(host) {
            Ok(()) => Input::Tick,
            Err(error) => {
                Input::CannotServe(self.job().map.name, self.failure(&format!("{error:#}")))
            }
        };
        self.handle(input, host);
    }

    fn serve_first_client(&mut self, host: &mut impl Host) -> Result<()> {
        let Some(connection) = self.unattended_port().map(Port::accept).transpose()?.flatten()
        else {
            return Ok(());
        };
        let client = ClientProcess::find(connection.inode, self.jobs.pids());
        self.service.unserved = Some(connection);
        self.start_server(client.as_ref(), host)?;
        self.serve_own_job(client.as_ref())
    }

    fn start_server(&mut self, client: Option<&ClientProcess>, host: &mut impl Host) -> Result<()> {
        let serving = self.service.start(&self.spec, client, host)?;
        if let (None, Some(server)) = (&self.jobs.cores, &self.service.server) {
            self.jobs.cores = Some(CoreMap::new(server.machine(), &self.spec));
        }
        self.protocol.handle(host.now(), serving);
        Ok(())
    }

    /// Registers a job with libpmix: the host's job after its local ranks have started, and a child before
    /// its ranks do. Connections then wait for `Server::admit_ranks`.
    fn register(&mut self, job: &JobSpec, client: Option<&ClientProcess>) -> Result<()> {
        self.service.with_server(|server| {
            self.jobs.register(job.map.name, server, library::omits_remote_keys(job, client))
        })
    }

    /// The local ranks of the host's job have all been started, so they may be served if there is a server.
    fn serve_own_job(&mut self, client: Option<&ClientProcess>) -> Result<()> {
        self.register(&self.spec.job.clone(), client)?;
        if let Some(server) = &self.service.server {
            self.service.unserved.take().into_iter().for_each(|first| server.take_over(first));
            server.admit_ranks();
        }
        Ok(())
    }

    pub fn restore_shm_dirs(&self) -> Result<()> {
        self.jobs.restore_shm_dirs()
    }

    pub fn handle(&mut self, mut input: Input, host: &mut impl Host) {
        if let Input::Exited(_, ending) = &mut input {
            *ending = self.oom_kills.explain(*ending);
        }
        self.note_process(&input, host);
        let exited = if let Input::Exited(proc, _) = input { Some(proc) } else { None };
        // Upcalls come first, so that the protocol hears of a rank's finalize before it hears of its exit.
        for upcall in pmix::collect_upcalls() {
            self.on_upcall(upcall, host);
        }
        let has_launched = matches!(input, Input::Launched(name) if name == self.job().map.name);
        self.protocol.handle(host.now(), input);
        if has_launched {
            self.protocol.handle(host.now(), Input::Watch);
        }
        while let Some(effect) = self.next_effect() {
            if let Effect::Answer(..) = effect {
                self.last_words.locate_abort(&self.jobs, host);
            }
            if let Err(error) = self.carry_out(effect, host) {
                self.fail(&format!("{error:#}"), host);
            }
        }
        self.last_words.locate_abort(&self.jobs, host);
        self.last_words.print_crashes(&self.jobs, exited, host);
    }

    fn next_effect(&mut self) -> Option<Effect> {
        let deferred = self.service.server.as_ref().and_then(|_| self.service.deferred.pop_front());
        deferred.or_else(|| self.protocol.poll_effect())
    }

    pub fn deadline(&self) -> Option<Time> {
        self.protocol.deadline()
    }

    /// At the leader: whether the protocol hears of every rank's exit, and runs the job's exit timer.
    pub fn runs_exit_timer(&self) -> bool {
        self.protocol.runs_exit_timer()
    }

    /// The input for a user's command, and the ticket with which [`Host::report`] will answer it.
    pub fn command(&mut self, command: Command, silent: IdSet) -> (Ticket, Input) {
        self.last_ticket += 1;
        let request = Request::Command { command, silent };
        (self.last_ticket, Input::Request(self.last_ticket, Client::User, request))
    }

    pub fn stop(self, host: &mut impl Host) {
        drop(self.pending);
        if let Some(Err(error)) = self.service.server.map(pmix::Server::stop) {
            host.log(Level::Warning, &format!("{error:#}"));
        }
    }

    /// How far PMIx is on for the host's job.
    pub fn activation(&self) -> Activation {
        self.protocol.activation()
    }

    /// Ends the host's job if PMIx is on for it. A job that may never use PMIx runs on, and the failure is
    /// only logged.
    pub fn end_job(&self, failure: Failure, host: &mut impl Host) {
        if self.activation().is_on() {
            host.fail(failure)
        } else {
            host.log(Level::Debug, &failure.note)
        }
    }

    fn failure(&self, cause: &str) -> Failure {
        Failure::new(format!("PMIx failed on {}: {cause}", self.job().host()))
    }

    fn fail(&self, cause: &str, host: &mut impl Host) {
        self.end_job(self.failure(cause), host);
    }

    fn note_process(&mut self, input: &Input, host: &mut impl Host) {
        if let Input::Forked(proc, pid) = *input {
            self.on_forked(proc, pid, host);
        } else if let Input::Exited(proc, ending) = *input {
            self.last_words.departed.extend((ending.status() > 0).then_some(proc));
            self.service.server.iter().for_each(|server| server.rank_exited(proc));
            self.jobs.rank_exited(proc);
        }
    }

    fn on_forked(&mut self, proc: Proc, pid: i32, host: &mut impl Host) {
        let rank = proc.rank;
        if let Err(error) = self.jobs.rank_forked(self.service.server.as_ref(), proc, pid) {
            host.log(Level::Warning, &format!("rank {rank}: {error:#}"));
        }
        if self.job().rules.reports_bindings
            && let Ok(RankLaunch { job, cpus, .. }) = self.jobs.launch_of(proc)
        {
            let binding = cpus.map_or("not bound".into(), |cpus| format!("bound to CPUs {cpus}"));
            host.log(Level::Notice, &format!("rank {rank} on {} is {binding}", job.host()));
        }
        if proc.job == self.job().map.name
            && self.job().local_ranks().last() == Some(rank)
            && let Err(error) = self.serve_own_job(None)
        {
            self.fail(&format!("{error:#}"), host);
        }
    }

    fn on_upcall(&mut self, upcall: Upcall, host: &mut impl Host) {
        match upcall {
            Upcall::Input(input) => {
                if let Input::Connected(proc) = input {
                    if let Some(digest) = self.digest_of_arguments(proc) {
                        self.protocol.handle(host.now(), Input::Arguments(proc, digest));
                    }
                } else if let Input::Dropped(proc, _) = input {
                    self.last_words.departed.push(proc);
                }
                self.protocol.handle(host.now(), input)
            }
            Upcall::Request(client, mut request, done) => {
                if let Request::Spawn(spawn) = &mut request
                    && let Err(error) = self.jobs.complete(spawn)
                {
                    host.log(Level::Error, &format!("{error:#}"));
                    return done.answer(Err(Refusal::CannotStart));
                }
                if let (Request::Abort { .. }, Client::Rank(proc)) = (&request, client) {
                    self.last_words.aborting.get_or_insert(proc);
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
                let job = self.jobs.spec(source.job).unwrap_or(&self.spec.job);
                host.output(job.output_owner(source.rank), stream, &as_line(text));
            }
            // A port scan is no concern of a job that does not use PMIx.
            Upcall::Log(..) if self.service.server.is_none() && !self.job().activation.is_on() => {}
            Upcall::Log(level, text) => host.log(level, &text),
            Upcall::Broken(cause) => self.fail(&cause, host),
        }
    }

    fn digest_of_arguments(&self, proc: Proc) -> Option<u64> {
        self.jobs.spec(proc.job).filter(|job| job.compares_arguments())?;
        let socket = self.service.server.as_ref()?.socket_of(proc)?;
        Some(xxh3_64(&client::arguments(socket, self.jobs.pid_of(proc)?)?))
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
            Effect::PrintAbortPlace(proc) => {
                self.last_words.print_abort_place(proc, &self.jobs, host)
            }
            Effect::Sign(child, map) => {
                let signature = signature::sign(self.job().map.id, &child, host);
                self.protocol.handle(host.now(), Input::Signed(child, map, signature))
            }
            Effect::AddJob(job, signature) => self.start_job(job, &signature, host),
            Effect::ReadCommitted { proc, ended: true } if self.service.server.is_none() => {
                let nothing = Committed { data: None, last: true };
                self.protocol.handle(host.now(), Input::Committed(proc, nothing))
            }
            Effect::Register(..) | Effect::ReadCommitted { .. } | Effect::Notify(_)
                if self.service.server.is_none() =>
            {
                self.service.defer(effect)
            }
            Effect::ReadCommitted { proc, ended } => {
                self.service.with_server(|server| server.read_committed(proc, ended))?
            }
            Effect::Register(name, map) => self
                .service
                .with_server(|server| server.register_remote_job(name, map.as_deref()))?,
            Effect::Notify(event) => self.service.with_server(|server| server.notify(event))?,
            Effect::ReadWaits(job) => {
                let waits = self.service.server.as_ref().map(|server| server.waits(job));
                self.protocol.handle(host.now(), Input::Waits(job, waits.unwrap_or_default()))
            }
            Effect::RemoveJob(name) => {
                self.pending.retain(|_, (_, source)| *source != Some(name));
                self.service.with_server(|server| self.jobs.remove(server, name))?
            }
            // A job with ranks here is retired as it is removed.
            Effect::Retire(name) if self.jobs.spec(name).is_some() => {}
            Effect::Retire(name) => self.service.with_server(|server| server.retire(name))?,
            Effect::Signal { pids, signal } => {
                pids.into_iter().for_each(|pid| processes::signal(pid, signal))
            }
            Effect::Examine {
                number, command: Command::ServerUri { .. }, mut findings, ..
            } => {
                findings.server_uri = Some(self.service.port.uri().to_owned());
                self.protocol.handle(host.now(), Input::Examined(number, findings));
            }
            Effect::Examine { number, command, ranks, findings } => {
                let (helper, may_trace) = (host.command_path(), self.job().options.tracing);
                let complaint = |error| format!("cannot look at the ranks: {error:#}");
                let done = move |findings: Result<_>| {
                    pmix::post(match findings {
                        Ok(findings) => Upcall::Input(Input::Examined(number, Box::new(findings))),
                        Err(error) => Upcall::Log(Level::Error, complaint(error)),
                    })
                };
                let examination =
                    Examination { command, ranks, findings: *findings, helper, may_trace };
                examination
                    .start(done)
                    .unwrap_or_else(|error| host.log(Level::Debug, &complaint(error)))
            }
            Effect::Record(record, text) => host.record(record, &text),
            Effect::Submit(child) => self.submit(*child, host),
            Effect::Cancel(child) => host.cancel(child)?,
            Effect::Withdraw(child) => host.withdraw(child)?,
            Effect::Watch(job) => host.watch(job)?,
            Effect::ListJobs => host.list_jobs()?,
            Effect::Probe(node) => host.probe(node)?,
            Effect::Engage => {
                host.engage(&self.spec.job)?;
                self.jobs
                    .attach_lifelines()
                    .unwrap_or_else(|error| host.log(Level::Warning, &format!("{error:#}")));
            }
            Effect::Fail(failure) => self.end_job(failure, host),
            Effect::Terminate(failure) => host.fail(failure),
            Effect::Release => host.release(),
        }
        Ok(())
    }

    fn submit(&mut self, child: Child, host: &mut impl Host) {
        let name = child.origin.name;
        let event = match host.submit(self.job(), child) {
            Ok(false) => return,
            Ok(true) => ChildEvent::Placed,
            Err(error) => ChildEvent::Ended(Some(Failure::new(format!("{error:#}")))),
        };
        self.protocol.handle(host.now(), Input::Child(name, event));
    }

    /// The ranks that cannot be started count as having exited, so that their job can end.
    fn start_job(&mut self, job: Arc<JobSpec>, signature: &str, host: &mut impl Host) {
        let (name, mut inputs) = (job.map.name, Vec::new());
        let procs: Vec<_> = job.local_ranks().iter().map(|rank| Proc { job: name, rank }).collect();
        // No rank waits for a forged child, so the refusal would otherwise go unreported.
        let verified = signature::verify(&job, signature, host)
            .inspect_err(|error| host.log(Level::Error, &format!("{error:#}")));
        let started = verified.and_then(|()| self.serve_child(job, host)).and_then(|()| {
            procs.iter().try_for_each(|&proc| {
                let pid = host.start_rank(self.launch_with_contact(proc)?)?;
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
        self.service.server.iter().for_each(pmix::Server::admit_ranks);
    }

    fn serve_child(&mut self, job: Arc<JobSpec>, host: &mut impl Host) -> Result<()> {
        if self.service.server.is_none() {
            if let Some(path) = job.origin.as_ref().and_then(|origin| origin.library.clone()) {
                self.service.use_library_of_parent(path, &self.spec)?;
            }
            self.start_server(None, host)?;
            self.serve_own_job(None)?;
        }
        self.jobs.add(job.clone());
        self.register(&job, None)
    }
}

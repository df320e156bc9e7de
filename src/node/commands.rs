//! This node's part in a command, and the commands that it gives by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use flux_pmix_libpmix::{catch_panic, without_signals};

use super::host::Host;
use crate::job::command::{Command, Finding, Findings, LocalRank, RankState, StackOptions};
use crate::job::report::{self, Report};
use crate::job::{Answer, Failure, IdSet, Job, Level, Policies, Proc, Reply};
use crate::launch::plan::MpirunRules;
use crate::pmix::{Library, Server, Upcall, notify, post};
use crate::protocol::{Protocol, SAMPLING_LIMIT, Ticket, Time, timed_out};
use crate::sampling::{self, processes::ProcessTree};

/// How long before the host's time limit the stacks are sampled, unless the limit is short.
const LEAD: Duration = Duration::from_secs(10);

/// Who gets the outcome of a command.
#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    Host,
    /// The job's output, after this line.
    Output(&'static str),
    Nobody,
}

#[derive(Default)]
pub struct Commands {
    asked: BTreeMap<Ticket, (Command, Audience)>,
    due: Vec<(Command, Audience)>,
    prints_stacks: bool,
    /// When to give which commands, as the time limit comes.
    last_look: Option<(Instant, Vec<Command>)>,
    /// At mpirun's time limit, the job ends once those have been printed.
    failure_after_last_look: Option<Failure>,
    holds: bool,
    held: BTreeSet<Proc>,
}

impl Commands {
    pub fn new(policies: &Policies) -> Self {
        Self { prints_stacks: policies.stacks, holds: policies.hold, ..Self::default() }
    }

    /// Takes over mpirun's time limit if something is to be printed then, and else gives it back.
    pub fn take_time_limit(&mut self, rules: MpirunRules) -> Option<Duration> {
        let (limit, mut commands) = (rules.time_limit?, Vec::new());
        commands.extend(rules.reports_states.then_some(Command::Ps { ranks: None }));
        commands.extend(rules.reports_stacks.then(stacks));
        let Some(time) = Instant::now().checked_add(limit).filter(|_| !commands.is_empty()) else {
            return Some(limit);
        };
        self.last_look = Some((time, commands));
        self.failure_after_last_look = Some(timed_out(limit));
        None
    }

    /// The host will end the job this long from now.
    pub fn set_time_left(&mut self, left: Option<Duration>) {
        if self.prints_stacks && self.failure_after_last_look.is_none() {
            let time = left.and_then(|left| Instant::now().checked_add(left - LEAD.min(left / 3)));
            self.last_look = time.map(|time| (time, vec![stacks()]));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.last_look.as_ref().map(|&(time, _)| time)
    }

    /// The commands that the node is to give now.
    pub fn take_due(&mut self) -> Vec<(Command, Audience)> {
        if let Some((_, commands)) = self.last_look.take_if(|(time, _)| *time <= Instant::now()) {
            let audience = Audience::Output("the ranks as the time limit comes:");
            self.due.extend(commands.into_iter().map(|command| (command, audience)));
        }
        std::mem::take(&mut self.due)
    }

    pub fn asking(&mut self, ticket: Ticket, command: Command, audience: Audience) {
        self.asked.insert(ticket, (command, audience));
    }

    /// Returns a failure if the job is now to end.
    pub fn on_answer(
        &mut self,
        job: &Job,
        ticket: Ticket,
        answer: Answer,
        host: &mut impl Host,
    ) -> Option<Failure> {
        let (command, audience) = self.asked.remove(&ticket)?;
        let Ok(Reply::Findings(findings, silent)) = answer else { return None };
        let only = if let Command::Ps { ranks } = &command { ranks.as_ref() } else { None };
        let mut report = Report::new(&job.map, *findings, &silent, only);
        match audience {
            Audience::Host => host.report(ticket, &report),
            Audience::Output(heading) => {
                report.jobs[0].id = Some(job.label.clone());
                let is_stacks = matches!(command, Command::Stacks(_));
                let text =
                    if is_stacks { report::as_tree(&report) } else { report::as_table(&report) };
                [heading]
                    .into_iter()
                    .chain(text.lines())
                    .for_each(|line| host.log(Level::Warning, line));
            }
            Audience::Nobody => {
                report.silence().iter().for_each(|line| host.log(Level::Warning, line));
            }
        }
        let is_last = self.last_look.is_none() && !self.is_printing();
        self.failure_after_last_look.take_if(|_| is_last)
    }

    fn is_printing(&self) -> bool {
        self.asked
            .values()
            .chain(&self.due)
            .any(|(_, audience)| matches!(audience, Audience::Output(_)))
    }

    pub fn on_stall(&mut self, host: &mut impl Host) {
        if !self.prints_stacks {
            let advice = match host.how_to("ps").zip(host.how_to("stacks")) {
                Some((ps, stacks)) => format!("`{ps}` and `{stacks}` show where the ranks are"),
                None => "with -o pmix.stacks, this warning shows where the ranks are".to_owned(),
            };
            host.log(Level::Warning, &advice);
        } else if !self.is_printing() {
            self.due.push((stacks(), Audience::Output("the ranks during that wait:")));
        }
    }

    /// Each program of a rank's script waits anew, so one that comes after the release gets its own.
    /// libpmix keeps that until the program asks. `PMIX_READY_FOR_DEBUG` would not name the rank.
    pub fn on_connected(&mut self, here: Here, proc: Proc, host: &mut impl Host) -> Result<()> {
        if !here.server.holds_ranks || proc.job != here.job.map.name {
            return Ok(());
        }
        if !self.holds {
            return notify::debugger_release(here.library, [proc].into_iter());
        }
        if self.held.insert(proc) && self.held.len() == 1 && here.job.is_leader() {
            let pid = here
                .local_ranks()
                .into_iter()
                .find(|rank| rank.proc == proc)
                .and_then(|rank| rank.pid);
            let (rank, node) = (proc.rank, here.job.host().to_owned());
            let others =
                host.how_to("ps").map(|ps| format!(" `{ps} --ranks=RANKS` gives the others."));
            let release = host.how_to("release").unwrap_or("a PMIx tool".into());
            on_own_thread(move || {
                let pid = pid
                    .map_or("PID".into(), |pid| ProcessTree::read().mpi_process(pid).to_string());
                let text = format!(
                    "the ranks are held in MPI_Init. To debug rank {rank}, run `gdb -p {pid}` on {node}.{} \
                     `{release}` lets them go.",
                    others.unwrap_or_default()
                );
                Upcall::Log(Level::Warning, text)
            })?;
        }
        Ok(())
    }

    pub fn release_all(&mut self) {
        self.due.push((Command::Release, Audience::Nobody));
    }

    /// Leads to `Upcall::Executed`.
    pub fn execute(
        &mut self,
        here: Here,
        number: u64,
        command: Command,
        host: &impl Host,
    ) -> Result<()> {
        let (mut ranks, mut findings) = (here.local_ranks(), Findings::default());
        let executed = move |findings| Upcall::Executed(number, Box::new(findings));
        let is_among = |chosen: &Option<IdSet>, rank: &LocalRank| {
            chosen.as_ref().is_none_or(|chosen| chosen.contains(rank.proc.rank))
        };
        match command {
            Command::RollCall => {}
            Command::Ps { ranks: chosen } => {
                findings =
                    Findings { keeps_all_pids: chosen.is_some(), ..here.protocol.related_jobs() };
                for rank in &mut ranks {
                    rank.pid = rank.pid.filter(|_| is_among(&chosen, rank));
                    if self.held.contains(&rank.proc) && rank.state == RankState::Running {
                        rank.state = RankState::Held;
                    }
                }
                return on_own_thread(move || {
                    sampling::add_states(&mut findings, ranks);
                    executed(findings)
                });
            }
            Command::Stacks(options) => {
                findings = here.protocol.related_jobs();
                ranks.retain(|rank| is_among(&options.ranks, rank));
                let (program, deadline) = (host.command_path(), Instant::now() + SAMPLING_LIMIT);
                return on_own_thread(move || {
                    sampling::add_stacks(&mut findings, ranks, &options, program, deadline);
                    executed(findings)
                });
            }
            Command::Release if std::mem::take(&mut self.holds) => {
                for rank in ranks.into_iter().filter(|rank| rank.proc.job == here.job.map.name) {
                    findings.add(rank.proc.job, Finding::Reached, rank.group);
                }
                if !self.held.is_empty() {
                    notify::debugger_release(
                        here.library,
                        std::mem::take(&mut self.held).into_iter(),
                    )?;
                }
            }
            Command::Release => {}
            Command::Signal { targets, signal } => {
                for rank in ranks.into_iter().filter(|rank| targets.contains(rank.proc)) {
                    rank.pid.into_iter().for_each(|pid| sampling::processes::signal(pid, signal));
                    findings.add(rank.proc.job, Finding::Reached, rank.group);
                }
            }
            Command::ServerUri { .. } => {
                let variables =
                    here.server.contact_variables(here.job.local_ranks().first().unwrap_or(0))?;
                let uri =
                    variables.into_iter().find(|(name, _)| name.starts_with("PMIX_SERVER_URI"));
                findings.server_uri = uri.map(|(_, uri)| uri);
            }
        }
        post(executed(findings));
        Ok(())
    }
}

/// What a command needs of the rest of the node.
#[derive(Clone, Copy)]
pub struct Here<'a> {
    pub job: &'a Job,
    pub library: &'a Library,
    pub server: &'a Server,
    pub protocol: &'a Protocol,
    pub now: Time,
}

impl Here<'_> {
    fn local_ranks(self) -> Vec<LocalRank> {
        self.protocol.local_ranks(self.now)
    }
}

fn stacks() -> Command {
    Command::Stacks(StackOptions::default())
}

/// Looking at a job must not end it, so a failure here is only logged, and the node counts as silent.
fn on_own_thread(work: impl FnOnce() -> Upcall + Send + 'static) -> Result<()> {
    let complaint =
        |error| Upcall::Log(Level::Error, format!("cannot look at the ranks: {error:#}"));
    let run = move || post(catch_panic(work).unwrap_or_else(complaint));
    if let Err(error) = without_signals(|| thread::Builder::new().spawn(run))? {
        post(complaint(error.into()));
    }
    Ok(())
}

//! In a job that gets no PMIx, the plugin is a bystander: it only watches for hangs, and answers `ps`,
//! `stacks` and `why`. Nothing that goes wrong here may affect the job.

use std::cell::RefCell;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::{Result, bail};
use bytes::Bytes;
use flux_pmix_core::input::Ticket;
use flux_pmix_core::inspection::Findings;
use flux_pmix_core::job::{Ending, JobSpec, Level, Overlay, Rank, Stream};
use flux_pmix_core::protocol::{self, Effect};
use flux_pmix_core::requests::Reply;
use flux_pmix_flux::api::{Request, Shell, Timer, Watcher};
use flux_pmix_flux::formats::{resource_set, service};
use flux_pmix_libpmix::catch_panic;
use flux_pmix_server::node::{Examination, as_line};
use nix::sys::eventfd::{EfdFlags, EventFd};
use serde::Deserialize;

use super::commands::{self, Commands};
use super::{exception, installed};
use crate::output;

thread_local! {
    static BYSTANDER: RefCell<Option<Bystander>> = const { RefCell::new(None) };
}

struct Bystander {
    shell: Shell,
    protocol: protocol::Bystander,
    started: Instant,
    timer: Timer,
    commands: Commands,
    last_ticket: Ticket,
    /// The threads that examine the tasks send their findings, and then write to the eventfd. The `Watcher`
    /// comes first, so that it is dropped before its descriptor is closed.
    wakeups: (Watcher, Arc<EventFd>),
    examined: (mpsc::Sender<Examined>, mpsc::Receiver<Examined>),
}

/// The number of an `Effect::Examine`, and its outcome.
type Examined = (u64, Result<Findings>);

/// Runs `body` if there is a bystander, and then carries out the effects. An error is only logged.
fn with_bystander(body: impl FnOnce(&mut Bystander) -> Result<()>) {
    BYSTANDER.with(|slot| {
        let Ok(mut slot) = slot.try_borrow_mut() else { return };
        let Some(bystander) = slot.as_mut() else { return };
        let step = || {
            bystander.protocol.advance(bystander.started.elapsed());
            let outcome = body(bystander);
            while let Some(effect) = bystander.protocol.poll_effect() {
                bystander.carry_out(effect).unwrap_or_else(|error| bystander.complain(error));
            }
            if let Some(time) = bystander.protocol.deadline() {
                bystander.timer.set(time.saturating_sub(bystander.started.elapsed()));
            }
            outcome
        };
        catch_panic(step).flatten().unwrap_or_else(|error| bystander.complain(error));
    })
}

pub fn start(shell: Shell, job: JobSpec, overlay: Overlay) -> Result<()> {
    let broker = shell.broker()?;
    let wakeups = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
    let watcher =
        Watcher::while_readable(broker, &wakeups, || with_bystander(Bystander::on_wakeup))?;
    shell.serve(service::MESSAGE, |request| {
        with_bystander(|it| it.protocol.on_message(&Bytes::copy_from_slice(request.payload()?)))
    })?;
    commands::serve(shell, |request| with_bystander(|it| it.on_command(&request)))?;
    BYSTANDER.set(Some(Bystander {
        shell,
        protocol: protocol::Bystander::new(Arc::new(job), overlay),
        started: Instant::now(),
        timer: Timer::new(broker, || with_bystander(|_| Ok(())))?,
        commands: Commands::default(),
        last_ticket: 0,
        wakeups: (watcher, wakeups),
        examined: mpsc::channel(),
    }));
    follow_time_limit();
    Ok(())
}

pub fn follow_time_limit() {
    with_bystander(|Bystander { shell, protocol, .. }| {
        protocol.on_time_left(resource_set::time_left(&shell.info()?));
        Ok(())
    })
}

/// Notes the current task's process id when it has been forked, and its status when it has exited.
pub fn note_task() {
    with_bystander(|Bystander { shell, protocol, .. }| {
        let info = shell.current_task()?.info()?;
        let rank = Rank::deserialize(&info["rank"])?;
        match info["wait_status"].as_i64() {
            Some(status) => protocol.on_exited(rank, Ending::from_wait_status(status as i32)),
            None => protocol.on_forked(rank, i32::deserialize(&info["pid"])?),
        }
        Ok(())
    })
}

/// Must be called before the shell destroys its reactor, as it drops the watchers.
pub fn stop() {
    BYSTANDER.set(None);
}

impl Bystander {
    /// A shell that has left can no longer write to the job's output.
    fn complain(&self, error: anyhow::Error) {
        if !self.protocol.has_left() {
            output::log(Level::Debug, &format!("cannot inspect the tasks: {error:#}"));
        }
    }

    fn on_command(&mut self, request: &Request) -> Result<()> {
        if let Some((command, silent)) = commands::read(request) {
            self.last_ticket += 1;
            self.commands.keep(self.last_ticket, request);
            self.protocol.on_command(self.last_ticket, command, silent);
        }
        Ok(())
    }

    fn on_wakeup(&mut self) -> Result<()> {
        // An empty counter only means that the findings were collected early.
        let _ = self.wakeups.1.read();
        while let Ok((number, findings)) = self.examined.1.try_recv() {
            match findings {
                Ok(findings) => self.protocol.on_examined(number, findings),
                Err(error) => self.complain(error),
            }
        }
        Ok(())
    }

    fn carry_out(&mut self, effect: Effect) -> Result<()> {
        let (shell, job) = (self.shell, self.protocol.job());
        match effect {
            Effect::Send { to, message } => {
                let (broker, topic) =
                    (shell.broker()?, service::topic(job.map.id, service::MESSAGE));
                to.iter().try_for_each(|to| broker.post(&topic, to.node, &message))?
            }
            Effect::Examine { number, command, ranks, findings } => {
                let (helper, may_trace) = (installed::command(), job.options.tracing);
                let (sender, wakeups) = (self.examined.0.clone(), self.wakeups.1.clone());
                // Either fails only if the shell is ending.
                let done =
                    move |findings| _ = sender.send((number, findings)).map(|()| wakeups.write(1));
                Examination { command, ranks, findings: *findings, helper, may_trace }
                    .start(done)?
            }
            Effect::Answer(ticket, Ok(Reply::Report(report))) => {
                self.commands.answer(ticket, &report)
            }
            Effect::Log(level, text) => output::log(level, &text),
            Effect::Print(owner, text) => {
                output::write(shell, owner.rank, Stream::Stderr, &as_line(text))
            }
            Effect::Record(record, text) => commands::record(shell, record, &text),
            Effect::Terminate(failure) => exception::end_job(shell, job.map.id, failure),
            effect => bail!("a bystander cannot carry out {effect:?}"),
        }
        Ok(())
    }
}

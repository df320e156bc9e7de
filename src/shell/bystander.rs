//! In a job that gets no PMIx, the plugin is a bystander: it only answers `ps`, `stacks` and `why`
//! about this shell's own tasks.
//!
//! There is no protocol between such shells, so the command asks each, and merges their findings.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context, Result};
use flux_pmix_core::inspection::{Command, Findings, LocalRank, RankGroup, RankState};
use flux_pmix_core::job::{Address, Ending, Layout, Level, Namespace, Proc, Rank};
use flux_pmix_core::notation::IdSet;
use flux_pmix_flux::api::{KeptRequest, Request, Shell, Watcher};
use flux_pmix_flux::formats::service::{self, TaskFindings};
use flux_pmix_libpmix::{catch_panic, without_signals};
use flux_pmix_server::node::{Sampler, add_findings};
use nix::sys::eventfd::{EfdFlags, EventFd};
use serde::Deserialize;

use super::installed;
use crate::output;

thread_local! {
    static BYSTANDER: RefCell<Option<Bystander>> = const { RefCell::new(None) };
}

struct Bystander {
    shell: Shell,
    may_trace: bool,
    /// Each task's process id, or how it has ended.
    tasks: BTreeMap<Rank, Result<i32, Ending>>,
    pending: Vec<PendingRequest>,
}

/// A request that a thread is working on. The thread writes to the eventfd when it has sent its findings.
struct PendingRequest {
    request: KeptRequest,
    findings: mpsc::Receiver<Findings>,
    _watcher: Watcher,
    _wakeup: Arc<EventFd>,
}

/// An error is only logged, as a failed inspection must not affect the job.
fn with_bystander(body: impl FnOnce(&mut Bystander) -> Result<()>) {
    if let Some(Err(error)) = BYSTANDER.with_borrow_mut(|bystander| bystander.as_mut().map(body)) {
        output::log(Level::Debug, &format!("cannot show the tasks: {error:#}"));
    }
}

pub fn start(shell: Shell, may_trace: bool) {
    BYSTANDER.set(Some(Bystander {
        shell,
        may_trace,
        tasks: BTreeMap::new(),
        pending: Vec::new(),
    }));
    with_bystander(|_| {
        shell.serve(service::TASKS, |request| with_bystander(|it| it.on_request(&request)))
    });
}

/// Records the current task's process id when it has been forked, and its status when it has exited.
pub fn note_task() {
    with_bystander(|Bystander { shell, tasks, .. }| {
        let info = shell.current_task()?.info()?;
        let ending =
            info["wait_status"].as_i64().map(|status| Ending::from_wait_status(status as i32));
        tasks.insert(
            Rank::deserialize(&info["rank"])?,
            ending.map_or(Ok(i32::deserialize(&info["pid"])?), Err),
        );
        Ok(())
    })
}

/// Must be called before the shell destroys its reactor, as it drops the watchers.
pub fn stop() {
    BYSTANDER.set(None);
}

impl Bystander {
    fn on_request(&mut self, request: &Request) -> Result<()> {
        let (command, broker, info) =
            (Command::deserialize(request.json()?)?, self.shell.broker()?, self.shell.info()?);
        let (job, node) = (info["jobid"].as_u64().context("no job id")?, broker.rank()?);
        let (name, size) =
            (Namespace::of_leader(Address { job, node: 0 }), u32::deserialize(&info["ntasks"])?);
        let local = self.tasks.iter().map(|(&rank, task)| LocalRank {
            proc: Proc { job: name, rank },
            size,
            pid: task.ok(),
            state: task.map_or_else(
                |ending| RankState::Ended(ending.to_string()),
                |_| RankState::NotConnected,
            ),
            group: RankGroup {
                ranks: IdSet::one(rank),
                brokers: IdSet::one(node),
                ..RankGroup::default()
            },
        });
        let helper = installed::command().context("the plugin's installation has no bin/flux-pmix");
        let (ranks, sampler) = (local.collect(), Sampler { helper, may_trace: self.may_trace });
        let wakeup = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let watcher = Watcher::while_readable(broker, &wakeup, || with_bystander(Self::answer))?;
        let ((sender, findings), threads_wakeup) = (mpsc::channel(), wakeup.clone());
        let work = move || {
            let mut findings = Findings::default();
            let _ = catch_panic(|| add_findings(&mut findings, command, ranks, sampler));
            let _ = sender.send(findings).map(|()| threads_wakeup.write(1));
        };
        without_signals(|| thread::Builder::new().spawn(work))??;
        self.pending.push(PendingRequest {
            request: KeptRequest::new(request),
            findings,
            _watcher: watcher,
            _wakeup: wakeup,
        });
        Ok(())
    }

    fn answer(&mut self) -> Result<()> {
        for pending in std::mem::take(&mut self.pending) {
            match pending.findings.try_recv() {
                Ok(findings) => {
                    let layout = Layout::deserialize(self.shell.taskmap()?)?;
                    pending
                        .request
                        .respond_raw(&postcard::to_stdvec(&TaskFindings { layout, findings })?)?
                }
                Err(_) => self.pending.push(pending),
            }
        }
        Ok(())
    }
}

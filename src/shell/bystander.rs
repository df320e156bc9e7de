//! All that a shell does for a job that gets no PMIx: it shows its own tasks to a user who asks.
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
    asked: Vec<Asked>,
}

/// A question that a thread is working on. It rings the bell when it has sent its findings.
struct Asked {
    request: KeptRequest,
    findings: mpsc::Receiver<Findings>,
    _watcher: Watcher,
    _bell: Arc<EventFd>,
}

/// Whatever fails here is no concern of the job's.
fn with_bystander(body: impl FnOnce(&mut Bystander) -> Result<()>) {
    if let Some(Err(error)) = BYSTANDER.with_borrow_mut(|bystander| bystander.as_mut().map(body)) {
        output::log(Level::Debug, &format!("cannot show the tasks: {error:#}"));
    }
}

pub fn start(shell: Shell, may_trace: bool) {
    BYSTANDER.set(Some(Bystander { shell, may_trace, tasks: BTreeMap::new(), asked: Vec::new() }));
    with_bystander(|_| {
        shell.serve(service::TASKS, |request| with_bystander(|it| it.on_request(&request)))
    });
}

/// At a task's fork, and at its exit.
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

/// Before the shell destroys its reactor.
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
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?);
        let watcher = Watcher::while_readable(broker, &bell, || with_bystander(Self::answer))?;
        let ((sender, findings), to_ring) = (mpsc::channel(), bell.clone());
        let work = move || {
            let mut findings = Findings::default();
            let _ = catch_panic(|| add_findings(&mut findings, command, ranks, sampler));
            let _ = sender.send(findings).map(|()| to_ring.write(1));
        };
        without_signals(|| thread::Builder::new().spawn(work))??;
        self.asked.push(Asked {
            request: KeptRequest::new(request),
            findings,
            _watcher: watcher,
            _bell: bell,
        });
        Ok(())
    }

    fn answer(&mut self) -> Result<()> {
        for asked in std::mem::take(&mut self.asked) {
            match asked.findings.try_recv() {
                Ok(findings) => {
                    let layout = Layout::deserialize(self.shell.taskmap()?)?;
                    asked
                        .request
                        .respond_raw(&postcard::to_stdvec(&TaskFindings { layout, findings })?)?
                }
                Err(_) => self.asked.push(asked),
            }
        }
        Ok(())
    }
}

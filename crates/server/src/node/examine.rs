//! Looks at the processes of local ranks for `ps`, `stacks` and `why`, on a thread of its own, as that blocks.

use std::path::PathBuf;
use std::thread;

use anyhow::Result;
use flux_pmix_core::input::Input;
use flux_pmix_core::inspection::{Command, Finding, Findings, LocalRank};
use flux_pmix_core::job::Level;
use flux_pmix_core::notation::IdSet;
use flux_pmix_inspect as sampling;
use flux_pmix_inspect::hang;
use flux_pmix_libpmix::{catch_panic, without_signals};

use crate::pmix::{Upcall, post};

/// What this node needs to sample the processes of its ranks.
pub struct Sampler {
    /// The program that unwinds stacks.
    pub helper: Result<PathBuf>,
    /// The option `pmix.tracing`.
    pub may_trace: bool,
}

/// Starts the thread, which posts `Input::Examined`. Inspecting a job must not end it, so a failure here is
/// only logged, and the node counts as one that did not answer.
pub fn start(
    number: u64,
    command: Command,
    ranks: Vec<LocalRank>,
    mut findings: Box<Findings>,
    sampler: Sampler,
) -> Result<()> {
    let work = move || {
        add_findings(&mut findings, command, ranks, sampler);
        Upcall::Input(Input::Examined(number, findings))
    };
    let complaint =
        |error| Upcall::Log(Level::Error, format!("cannot look at the ranks: {error:#}"));
    let run = move || post(catch_panic(work).unwrap_or_else(complaint));
    if let Err(error) = without_signals(|| thread::Builder::new().spawn(run))? {
        post(complaint(error.into()));
    }
    Ok(())
}

pub fn add_findings(
    findings: &mut Findings,
    command: Command,
    mut ranks: Vec<LocalRank>,
    Sampler { helper, may_trace }: Sampler,
) {
    let is_among = |chosen: &Option<IdSet>, rank: &LocalRank| {
        chosen.as_ref().is_none_or(|chosen| chosen.contains(rank.proc.rank))
    };
    match command {
        _ if command.reads_ranks() && !may_trace => {
            let refusal = Finding::Unsampled("pmix.tracing is off".into());
            ranks
                .into_iter()
                .for_each(|rank| findings.add(rank.proc.job, refusal.clone(), rank.group));
        }
        Command::Ps { ranks: chosen } => {
            findings.keeps_all_pids = chosen.is_some();
            ranks
                .iter_mut()
                .filter(|rank| !is_among(&chosen, rank))
                .for_each(|rank| rank.pid = None);
            sampling::add_states(findings, ranks);
        }
        Command::Stacks(options) => {
            ranks.retain(|rank| is_among(&options.ranks, rank));
            sampling::add_stacks(findings, ranks, &options, helper);
        }
        Command::Signs { quiet_for } => hang::add_signs(findings, ranks, quiet_for, helper),
        Command::Why { gap, quiet_for } => {
            hang::add_activities(findings, ranks, gap, quiet_for, helper)
        }
        Command::RollCall | Command::Release | Command::ServerUri { .. } => {}
    }
}

//! Inspects the processes of local ranks. Any of this may block, so the caller runs it on a thread of its
//! own.
//!
//! The shell copies a thread's registers and stack, because Linux's Yama module lets only an ancestor trace
//! a process. A helper process, `flux-pmix unwind`, turns the copies into calls, and reads MPI's requests,
//! because reading programs and their debugging data is slow, and may crash.

pub mod abort;
pub mod crash;
pub mod framing;
mod helper;
mod look;
pub mod maps;
mod members;
mod memory;
mod perf_event;
pub mod processes;
mod progress;
pub mod questions;
mod sampler;
mod snapshot;
mod stacks;
mod stay;
mod target;
mod usage;
mod why;

use std::path::PathBuf;

use anyhow::Result;
use flux_pmix_core::inspection::{Command, Finding, Findings, LocalRank};
use flux_pmix_core::notation::IdSet;

pub use helper::{LOOKUP_LIMIT, next_question};
use members::Scanner;
use sampler::with_sampler;
pub use snapshot::{Registers, Snapshot, without_signature};

/// Adds what a command asks about these ranks. `helper` is the path of `flux-pmix`, and `may_trace` the
/// option `pmix.tracing`.
pub fn examine(
    findings: &mut Findings,
    command: Command,
    mut ranks: Vec<LocalRank>,
    helper: Result<PathBuf>,
    may_trace: bool,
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
            let mut scanner = Scanner::default();
            for mut rank in ranks {
                let pid = rank.pid.filter(|_| is_among(&chosen, &rank));
                let shown = pid.and_then(|pid| scanner.family_of(pid).shown().into_iter().next());
                rank.group.pids.extend(shown.map(|member| (rank.proc.rank, member.pid)));
                findings.add(rank.proc.job, Finding::State(rank.state), rank.group);
            }
        }
        Command::Stacks(options) => {
            ranks.retain(|rank| is_among(&options.ranks, rank));
            with_sampler(helper, |sampler| stacks::add_stacks(sampler, findings, ranks, &options))
        }
        Command::Progress { quiet_for } => with_sampler(helper, |sampler| {
            progress::add_progress(sampler, findings, ranks, quiet_for)
        }),
        Command::Why { gap, quiet_for } => with_sampler(helper, |sampler| {
            why::add_activities(sampler, findings, ranks, gap, quiet_for)
        }),
        Command::RollCall | Command::Release | Command::ServerUri { .. } => {}
    }
}

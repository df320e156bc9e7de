//! Says where a rank has crashed or aborted. Looking up source lines blocks for a moment, so only a node's
//! first crash and first abort get them.

use std::sync::mpsc;
use std::thread;

use flux_pmix_core::job::{JobSpec, Proc, Rank, Stream};
use flux_pmix_inspect::{LOOKUP_LIMIT, abort, crash};
use flux_pmix_libpmix::without_signals;

use super::host::Host;
use super::local_jobs::LocalJobs;

#[derive(Default)]
pub struct LastWords {
    /// The ranks that have just left without finalizing, and may have crashed.
    pub departed: Vec<Proc>,
    /// A rank that waits in `PMIx_Abort`.
    pub aborting: Option<Proc>,
    /// The line that says where a rank has aborted. It is kept until the leader blames that rank, as many
    /// ranks abort only because another has failed.
    abort_place: Option<(Proc, String)>,
    has_located_abort: bool,
    has_explained_crash: bool,
}

pub fn as_line(text: String) -> Vec<u8> {
    if text.ends_with('\n') { text.into() } else { (text + "\n").into() }
}

fn print(job: &JobSpec, rank: Rank, text: String, host: &mut impl Host) {
    host.output(job.output_owner(rank), Stream::Stderr, &as_line(text));
}

/// The lookup has a thread of its own, so that a file system which does not answer cannot hold up the node.
fn within_limit<T: Send + 'static>(
    look_up: impl FnOnce() -> Option<T> + Send + 'static,
) -> Option<T> {
    let (sender, result) = mpsc::channel();
    without_signals(|| thread::Builder::new().spawn(move || sender.send(look_up()))).ok()?.ok()?;
    result.recv_timeout(LOOKUP_LIMIT).ok()?
}

impl LastWords {
    /// Call this before the rank is answered, as it then exits.
    pub fn locate_abort(&mut self, jobs: &LocalJobs, host: &mut impl Host) {
        if let Some(proc @ Proc { rank, .. }) = self.aborting.take()
            && let Some((job, pid)) = jobs.spec(proc.job).zip(jobs.pid_of(proc))
            && job.options.tracing
            && !std::mem::replace(&mut self.has_located_abort, true)
            && let helper = host.command_path()
            && let Some(place) = within_limit(move || abort::place(pid, helper))
        {
            let at = if place.source().is_some() { "at " } else { "" };
            let text = format!(
                "flux-pmix: rank {rank} on {} aborted {at}{}",
                job.host(),
                place.as_place()
            );
            self.abort_place = Some((proc, text));
        }
    }

    pub fn print_abort_place(&mut self, culprit: Proc, jobs: &LocalJobs, host: &mut impl Host) {
        self.locate_abort(jobs, host);
        if let Some((_, text)) = self.abort_place.take_if(|(proc, _)| *proc == culprit)
            && let Some(job) = jobs.spec(culprit.job)
        {
            print(job, culprit.rank, text, host);
        }
    }

    /// Prints the traces of the ranks that have crashed. Call this after the leader has been told of their
    /// ends. Once all of its job's local ranks have `exited`, other processes' traces are printed too.
    pub fn print_crashes(&mut self, jobs: &LocalJobs, exited: Option<Proc>, host: &mut impl Host) {
        for Proc { job, rank } in std::mem::take(&mut self.departed) {
            let Some(job) = jobs.spec(job) else { continue };
            let Some(trace) = crash::take_trace(job, Some(rank)) else { continue };
            print(job, rank, trace.clone(), host);
            if !std::mem::replace(&mut self.has_explained_crash, true)
                && let (spec, helper) = (job.clone(), host.command_path())
                && let Some(text) = within_limit(move || crash::explain(&spec, rank, trace, helper))
            {
                print(job, rank, text, host);
            }
        }
        if let Some(proc) = exited.filter(|proc| jobs.have_all_exited(proc.job))
            && let Some(job) = jobs.spec(proc.job)
            && let Some(traces) = crash::take_trace(job, None)
        {
            print(job, proc.rank, traces, host);
        }
    }
}

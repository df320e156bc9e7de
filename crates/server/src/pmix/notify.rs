//! The events that the host gives to its local ranks.

use std::ptr;

use anyhow::Result;
use flux_pmix_core::job::{Ending, Failure, Namespace, Proc};
use flux_pmix_core::requests::Notification;
use flux_pmix_libpmix::fixed;
use flux_pmix_libpmix::sys::*;

use super::completion::{ignore, on_progress_thread};
use super::library::Library;
use super::upcalls::RELAYED;
use super::values::infos::{Infos, to_pmix_proc};
use super::values::view::Unpacked;

pub fn give(library: &'static Library, notification: Notification) -> Result<()> {
    match notification {
        Notification::Raised(event) => {
            let mut infos = Infos::default();
            infos.append(Unpacked::new(library, &event.attributes)?);
            notify(library, event.code, to_pmix_proc(event.source), event.range, infos)
        }
        Notification::Death { to, dead, ending } => death(library, dead, ending, to),
        Notification::JobDeath { to, dead, size } => job_death(library, dead, size, to),
        Notification::JobEnd(job, failure) => job_end(library, job, failure),
        Notification::DebuggerRelease(held) => debugger_release(library, held),
    }
}

/// Tells the job `to` that a rank has died, with the event that mpirun uses for that kind of death.
fn death(library: &Library, dead: Proc, ending: Option<Ending>, to: Namespace) -> Result<()> {
    let announce = |code, for_default_handlers: bool| {
        let mut infos = Infos::default();
        infos.proc(PMIX_EVENT_AFFECTED_PROC, dead);
        if let Some(ending) = ending {
            infos.int(PMIX_EXIT_CODE, ending.status().into());
        }
        if !for_default_handlers {
            infos.flag(PMIX_EVENT_NON_DEFAULT, true);
        }
        let range = address(&mut infos, to);
        notify(library, code, to_pmix_proc(dead), range, infos)
    };
    match ending {
        Some(Ending::Signal(_) | Ending::OutOfMemory) => {
            announce(PMIX_ERR_PROC_ABORTED_BY_SIG, true)
        }
        // Open MPI aborts if its default handler gets the first of these events, and it needs the second.
        Some(Ending::Code(1..)) => announce(PMIX_ERR_EXIT_NONZERO_TERM, false)
            .and_then(|()| announce(PMIX_ERR_PROC_TERM_WO_SYNC, true)),
        Some(Ending::Code(0)) | None => announce(PMIX_ERR_PROC_TERM_WO_SYNC, true),
    }
}

/// Tells the job `to` that all ranks of `job` have died, naming them by the wildcard rank. Open MPI's fault
/// tolerance knows no wildcard, and takes each process in the event for dead, so with a `size` the ranks
/// are listed one by one instead.
fn job_death(library: &Library, job: Namespace, size: Option<u32>, to: Namespace) -> Result<()> {
    let (mut infos, all) = (Infos::default(), Proc { job, rank: RANK_WILDCARD });
    for rank in size.map_or(RANK_WILDCARD..RANK_WILDCARD + 1, |size| 0..size) {
        infos.proc(PMIX_EVENT_AFFECTED_PROC, Proc { job, rank });
    }
    let range = address(&mut infos, to);
    notify(library, PMIX_ERR_PROC_TERM_WO_SYNC, to_pmix_proc(all), range, infos)
}

/// Announces the end of a spawned job. As under mpirun, every rank that has a handler for this event gets
/// it.
fn job_end(library: &Library, child: Namespace, failure: Option<Failure>) -> Result<()> {
    let (mut infos, child) = (Infos::default(), Proc { job: child, rank: RANK_WILDCARD });
    let status = failure.as_ref().map_or(SUCCESS, |failure| failure.status.into());
    infos
        .flag(PMIX_EVENT_NON_DEFAULT, true)
        .proc(PMIX_EVENT_AFFECTED_PROC, child)
        .status(PMIX_JOB_TERM_STATUS, status)
        .int(PMIX_EXIT_CODE, status);
    if let Some(failure) = failure {
        infos.string(PMIX_EVENT_TEXT_MESSAGE, &failure.note);
    }
    notify(library, PMIX_EVENT_JOB_END, to_pmix_proc(child), PMIX_RANGE_LOCAL as u8, infos)
}

/// Releases the ranks that are held for a debugger. The event's source is no rank, as libpmix does not
/// deliver an event to its source.
fn debugger_release(library: &Library, held: Vec<Proc>) -> Result<()> {
    let mut infos = Infos::default();
    infos.flag(PMIX_EVENT_NON_DEFAULT, true);
    infos.procs(PMIX_EVENT_CUSTOM_RANGE, held.into_iter().map(to_pmix_proc).collect());
    let source = pmix_proc_t { nspace: fixed(b"flux-pmix"), rank: 0 };
    notify(library, PMIX_DEBUGGER_RELEASE, source, PMIX_RANGE_CUSTOM as u8, infos)
}

/// Addresses an event to all ranks of `job`, and returns the range to send it with. The target goes in an
/// array, as Open MPI takes any lone process among an event's attributes for dead.
fn address(infos: &mut Infos, job: Namespace) -> pmix_data_range_t {
    infos.procs(PMIX_EVENT_CUSTOM_RANGE, vec![to_pmix_proc(Proc { job, rank: RANK_WILDCARD })]);
    PMIX_RANGE_CUSTOM as u8
}

fn notify(
    library: &Library,
    code: i32,
    source: pmix_proc_t,
    range: u8,
    mut infos: Infos,
) -> Result<()> {
    infos.flag(RELAYED, true);
    let source = Box::new(source);
    let (notify, none) = (library.api.PMIx_Notify_event, ptr::null_mut());
    // SAFETY: libpmix copies the source and the attributes. From 6.1 it does so later, on its own thread,
    // so they are dropped on that thread afterwards.
    let status = unsafe {
        notify(code, &*source, range, infos.as_mut_ptr(), infos.len(), Some(ignore), none)
    };
    // The drop cannot be in the call's own callback, which never comes for an event that libpmix caches.
    on_progress_thread(move || drop((source, infos)));
    library.check("PMIx_Notify_event", status)
}

//! Ends a job whose mpiexec has gone, however and whenever it went. Flux tells nobody that a service's
//! client has died, so the job's first shell keeps asking for it.
//!
//! This is a thread with a connection of its own, as the shell may be blocked on a file that mpiexec
//! was to send.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, ensure};
use flux_pmix_core::job::JobId;
use flux_pmix_flux::api::SpareBroker;
use flux_pmix_flux::api::broker::errno_of;
use flux_pmix_flux::formats::forwarding::{Forwarding, MPIEXEC_IS_GONE, Request};
use flux_pmix_server::rank::redirection::spawn_copier;

const PERIOD: Duration = Duration::from_secs(1);

/// An mpiexec that is stopped, or held up by its reader, leaves pings unanswered. It counts as alive. As
/// its broker keeps those pings, the next one is sent only after this time.
const PATIENCE: Duration = Duration::from_secs(15);

/// A job that `was_queued` may start days after its mpiexec has gone, and must then run no rank. So for
/// such a job this first waits for an answer, and fails if there is no mpiexec.
pub fn start(job: JobId, mpiexec: Forwarding, was_queued: bool) -> Result<()> {
    if was_queued {
        // Not on the shell's own connection, which would lose other answers if the wait timed out.
        let ping = mpiexec.ask(SpareBroker::open(None)?.into_broker(), &Request::Ping)?;
        let is_gone = ping.is_answered_within(PATIENCE) && ping.bytes().is_err_and(means_gone);
        ensure!(!is_gone, MPIEXEC_IS_GONE);
    }
    let spare = SpareBroker::open(None)?;
    spawn_copier(move || {
        wait_until_gone(&spare, &mpiexec);
        // This fails only if our own broker is gone, and the job with it.
        let _ = spare.into_broker().raise(job, "cancel", MPIEXEC_IS_GONE, None);
    })
}

fn means_gone(refusal: Error) -> bool {
    matches!(errno_of(&refusal), Some(libc::ENOSYS | libc::EHOSTUNREACH))
}

fn wait_until_gone(spare: &SpareBroker, mpiexec: &Forwarding) {
    let mut unanswered_since = None::<Instant>;
    loop {
        if unanswered_since.is_none_or(|time| time.elapsed() >= PATIENCE) {
            unanswered_since = mpiexec.send(spare, &Request::Ping).ok().map(|()| Instant::now());
        }
        thread::sleep(PERIOD);
        for response in spare.arrived_responses() {
            if response.answer().is_err_and(means_gone) {
                return;
            }
            unanswered_since = None;
        }
    }
}

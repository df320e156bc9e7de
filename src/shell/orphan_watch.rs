//! Ends a job whose mpiexec has gone, however and whenever it went. Flux tells nobody that a service's
//! client has died, so the job's first shell keeps asking for it.
//!
//! This is a thread with a connection of its own, as the shell may be blocked on a file that mpiexec
//! was to send.

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use flux_pmix_core::job::JobId;
use flux_pmix_flux::api::broker::errno_of;
use flux_pmix_flux::api::{Broker, SpareBroker};
use flux_pmix_flux::formats::forwarding::{Forwarding, MPIEXEC_IS_GONE, Request};
use flux_pmix_server::rank::redirection::spawn_copier;

const PERIOD: Duration = Duration::from_secs(1);

/// An mpiexec that is stopped, or held up by its reader, leaves pings unanswered, and its broker keeps
/// them. So the wait for an answer doubles, up to this.
const LONGEST_WAIT: Duration = Duration::from_secs(16);

/// A job that `was_queued` may start days after its mpiexec has gone, and must then run no rank. So for
/// such a job this waits for the first answer, and fails if there is no mpiexec.
pub fn start(job: JobId, mpiexec: Forwarding, was_queued: bool) -> Result<()> {
    let (spare, (sender, is_there)) = (SpareBroker::open(None)?, mpsc::channel());
    spawn_copier(move || {
        let broker = spare.into_broker();
        wait_until_gone(broker, &mpiexec, &sender);
        // Flux refuses only if the job is over anyway.
        let _ = broker.raise(job, "cancel", MPIEXEC_IS_GONE, None).and_then(|answer| answer.get());
    })?;
    ensure!(!was_queued || is_there.recv().is_ok(), MPIEXEC_IS_GONE);
    Ok(())
}

/// Sends to `is_there` after each ping that was not refused.
fn wait_until_gone(broker: Broker, mpiexec: &Forwarding, is_there: &Sender<()>) {
    let mut wait = PERIOD;
    loop {
        let ping = mpiexec.ask(broker, &Request::Ping).ok();
        let answer = ping.filter(|ping| ping.is_answered_within(wait));
        let refusal = answer.as_ref().and_then(|answer| errno_of(&answer.bytes().err()?));
        if matches!(refusal, Some(libc::ENOSYS | libc::EHOSTUNREACH)) {
            return;
        }
        wait = if answer.is_some() { PERIOD } else { LONGEST_WAIT.min(2 * wait) };
        // Nobody listens after the first time.
        let _ = is_there.send(());
        thread::sleep(PERIOD);
    }
}

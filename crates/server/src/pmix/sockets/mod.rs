//! The hook on libpmix's own sockets. It does what libpmix offers its host no way to do, in two parts.
//!
//! The *gate* is required. `admit` closes another user's connection before libpmix reads from it, keeps a
//! silent one from blocking libpmix, and refuses a rank's `second_process`.
//!
//! The *observer* is optional. `observe` sees what each rank waits for, which libpmix tells only once all
//! local members have arrived, and keeps a rank's departure from libpmix while that would spoil a
//! collective. `trace` tells who has asked a query, and keeps libpmix from timing out a collective twice.
//! The upcalls check what has been observed. At the first mismatch, or if libpmix does not call what the
//! observer needs, the hook logs a warning and stops observing. `unobserved` then takes over the one duty
//! that cannot be dropped, which is to notice a lost rank.
//!
//! For both parts, `calls` has replacements for functions of libc and libevent, and `got` points libpmix's
//! global offset table at them.

mod admit;
mod calls;
mod connection;
mod got;
mod hook;
mod libevent;
mod observe;
mod owner;
mod requests;
mod second_process;
mod trace;
mod unobserved;

use std::net::TcpListener;

use anyhow::{Context, Result};
use flux_pmix_core::exchange::{Members, Wait};
use flux_pmix_core::job::{Namespace, Proc};
use flux_pmix_libpmix::Version;

use super::library::Library;
pub use admit::{hand_over, hold_connections, owners_socket, socket_of};
use hook::with_observer;
use observe::Observer;
pub use observe::Reported;
pub use trace::{querying_rank, take_over_time_out};
pub use unobserved::some_rank_is_lost;

/// Must come before the server starts, which will then listen on `listener`. Only the job's owner can
/// connect, and no connection is served until [`hold_connections`] says so.
pub fn install(library: &Library, listener: &TcpListener, fault_tolerant: bool) -> Result<()> {
    admit::open()?;
    unobserved::note_port(listener.local_addr()?.port());
    calls::redirect_for_gate(library, listener.try_clone()?).context(
        "refusing to serve, as other users' connections could not be kept out of this libpmix",
    )?;
    let observing = calls::redirect_for_observer(library)
        .inspect_err(|error| hook::warn_of_not_observing(&format!("{error:#}")));
    hook::start(Observer::new(observing.is_ok(), fault_tolerant));
    Ok(())
}

pub fn is_observing() -> bool {
    with_observer(|observer| observer.is_observing())
}

/// What a job's ranks wait for. After this has found nothing, the next wait leads to an `Input::Waiting`.
pub fn waits(job: Namespace) -> Vec<Wait> {
    with_observer(|observer| observer.waits(job))
}

/// The libpmix version of each rank that is connected.
pub fn client_versions() -> Vec<Version> {
    with_observer(|observer| observer.client_versions())
}

/// Reports the `Input::Dropped` that may be due, without waiting for libpmix to read the socket.
pub fn rank_ended(proc: Proc) {
    with_observer(|observer| observer.rank_ended(proc));
}

pub fn job_ended(job: Namespace) {
    admit::forget_job(job);
    with_observer(|observer| observer.job_ended(job));
}

/// Marks a fence as being with the host, from its upcall until just after its answer. Its members' closed
/// connections are hidden from libpmix meanwhile: libpmix stores the result only if it still knows of a
/// local member, and other nodes rely on its storing it.
pub struct FenceWithHost(Members);

impl FenceWithHost {
    pub fn new(members: Members) -> Self {
        check(Reported::Fence(&members));
        with_observer(|observer| observer.fence_went_to_host(members.clone()));
        Self(members)
    }

    /// Notes that the host is about to fail the fence. Returns false if some local ranks would get success
    /// instead.
    pub fn fail(&self, status: i32) -> bool {
        with_observer(|observer| observer.fence_failed(&self.0, true, status))
    }
}

impl Drop for FenceWithHost {
    fn drop(&mut self) {
        with_observer(|observer| observer.fence_left_host(&self.0));
    }
}

/// Checks that the hook has seen what an upcall reports. If it has not, it stops observing.
pub fn check(reported: Reported) {
    unobserved::count(reported);
    with_observer(|observer| observer.check(reported));
}

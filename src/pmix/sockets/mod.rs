//! The hook on libpmix's own sockets. It does what libpmix offers its host no way to do:
//!
//! - close another user's connection before libpmix reads from it, and keep a silent one from
//!   blocking libpmix (`admit`);
//! - see what each rank waits for, which libpmix tells only once all local members have arrived,
//!   and keep a rank's departure from libpmix while that would spoil a collective (`observe`);
//! - acknowledge at once a request that gets no reply, which saves `MPI_Finalize` 40 ms.
//!
//! The upcalls check what it has observed. At the first mismatch it stops observing, and `unobserved`
//! takes over the one duty that cannot be dropped.

mod admit;
mod calls;
mod connection;
mod got;
mod libevent;
mod observe;
mod owner;
mod requests;
mod unobserved;

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use flux_pmix_libpmix::Version;

use super::Library;
use super::upcalls::{Upcall, fenced, post};
use crate::job::{Level, Proc, Rank, Wait};
use admit::Door;
use libevent::Libevent;
use observe::Observer;
pub use unobserved::{note_port, some_rank_is_lost};

/// What a job goes without when the hook does not observe.
const LOST_WITH_OBSERVING: &str = "a wait is reported or ended only once all of a node's ranks are \
    in it, a rank must not reconnect during a collective that needs it, and fault tolerance is \
    unreliable";

/// What it goes without besides when there is no hook at all.
const LOST_WITH_ADMITTING: &str = "other users of this node can reach its PMIx server, so spawn, \
    queries and tools are off; a silent connection holds up all ranks; ranks cannot run in a user \
    namespace; MPI_Finalize takes 40 ms longer";

struct Hook {
    door: Door,
    observer: Observer,
}

static HOOK: Mutex<Option<Hook>> = Mutex::new(None);

fn with_hook<T: Default>(body: impl FnOnce(&mut Hook) -> T) -> T {
    let mut result = T::default();
    fenced(|| {
        if let Some(hook) = HOOK.lock().unwrap_or_else(PoisonError::into_inner).as_mut() {
            result = body(hook);
        }
    });
    result
}

/// Must come before the server starts. Returns whether only the job's owner can now connect.
pub fn install(library: &Library, fault_tolerant: bool) -> bool {
    let hook = hook(library, fault_tolerant).inspect_err(|error| {
        let text = format!(
            "cannot watch libpmix's sockets ({error:#}): {LOST_WITH_ADMITTING}; {LOST_WITH_OBSERVING}"
        );
        post(Upcall::Log(Level::Warning, text));
    });
    let mut installed = HOOK.lock().unwrap_or_else(PoisonError::into_inner);
    *installed = hook.ok();
    installed.is_some()
}

fn hook(library: &Library, fault_tolerant: bool) -> Result<Hook> {
    let door = Door::open()?;
    calls::redirect(library)?;
    let libevent =
        Libevent::hook(library).inspect_err(|error| warn_unobserved(&format!("{error:#}")));
    Ok(Hook { door, observer: Observer::new(libevent.is_ok(), fault_tolerant) })
}

fn warn_unobserved(cause: &str) {
    let text = format!("cannot follow what ranks ask of libpmix ({cause}): {LOST_WITH_OBSERVING}");
    post(Upcall::Log(Level::Warning, text));
}

pub fn is_observing() -> bool {
    with_hook(|hook| hook.observer.is_observing())
}

/// Once there are any, an [`Upcall::Waiting`] has been posted since this last found none.
pub fn waits() -> Vec<Wait> {
    with_hook(|hook| hook.observer.waits())
}

/// The libpmix of each rank that is connected. `None` without the hook.
pub fn client_versions() -> Option<Vec<Version>> {
    with_hook(|hook| Some(hook.observer.client_versions()))
}

/// Posts the [`Upcall::Dropped`] that may be due, without waiting for libpmix to read the socket.
pub fn rank_ended(rank: Rank) {
    with_hook(|hook| hook.observer.rank_ended(rank));
}

/// What an upcall says has happened, and so must have been observed.
#[derive(Clone, Copy, Debug)]
pub enum Reported {
    Connect(Proc),
    Fence,
    Finalize(Proc),
}

pub fn check(reported: Reported) {
    unobserved::count(reported);
    with_hook(|hook| hook.observer.check(reported));
}

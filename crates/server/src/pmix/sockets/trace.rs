//! Follows a request from its last byte through the libevent callbacks that serve it.
//!
//! libpmix reads a request in one callback, and queues another to serve it, which may queue more.
//! Wrapping those callbacks tells an upcall which client it is for, and tells which timers belong to
//! a collective. Two of those timers must not run (`Quirk::KeepsTimerAfterUpcall`):
//!
//! - one that is still armed when the host gets the collective, as both would then answer;
//! - one that libpmix sets up again for each local rank, which leaves it in libevent's heap twice.
//!
//! And no timer may expire while a rank's request has been read and not yet served. libpmix only queues
//! its answer to the others, and would complete the same collective for the late rank first.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_short, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use flux_pmix_core::job::Proc;

use super::connection::Traced;
use super::hook::with_observer;
use super::libevent::{Callback, Event};
use crate::pmix::guard::catch_panic;
use crate::pmix::library::Library;
use crate::pmix::quirks::Quirk;

thread_local! {
    /// The request whose last byte has just been read. The next callback to be queued serves it.
    static JUST_READ: Cell<Option<Traced>> = const { Cell::new(None) };
    /// The request that the running callback serves.
    static SERVING: Cell<Option<Traced>> = const { Cell::new(None) };
    /// Whether the running callback has given its collective to the host.
    static UPCALLED: Cell<bool> = const { Cell::new(false) };
    /// How many traced requests wait in libevent's queue.
    static QUEUED: Cell<usize> = const { Cell::new(0) };
}

/// The armed timers, by the address of libpmix's tracker, which is the callback data of its upcall.
type Timers = BTreeMap<usize, (Event, Callback, Traced)>;

static TIMERS: Mutex<Timers> = Mutex::new(BTreeMap::new());

fn timers() -> MutexGuard<'static, Timers> {
    TIMERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn note_read(request: Option<Traced>) {
    JUST_READ.set(request);
}

/// The rank whose query libpmix is passing to its host. `None` for a tool.
pub fn querying_rank() -> Option<Proc> {
    match SERVING.get()? {
        Traced::Query(rank) => rank,
        Traced::Collective(..) | Traced::Group => None,
    }
}

/// What to queue in place of a callback that libpmix is queueing for its own thread.
pub fn wrap_queued(callback: Callback) -> Callback {
    unsafe extern "C" fn serve(descriptor: c_int, kinds: c_short, boxed: *mut c_void) {
        catch_panic((), || {
            // SAFETY: the pointer was made below from this box, and a queued callback runs once.
            let (request, callback) = *unsafe { Box::from_raw(boxed.cast::<(Traced, Callback)>()) };
            QUEUED.set(QUEUED.get().saturating_sub(1));
            SERVING.set(Some(request));
            UPCALLED.set(false);
            // SAFETY: this is the call that libpmix has asked libevent for.
            unsafe { (callback.function)(descriptor, kinds, callback.argument) };
            SERVING.set(None);
        })
    }
    let inherited = || SERVING.get().filter(|request| matches!(request, Traced::Query(_)));
    match JUST_READ.take().or_else(inherited) {
        Some(request) => {
            QUEUED.set(QUEUED.get() + 1);
            Callback {
                function: serve,
                argument: Box::into_raw(Box::new((request, callback))).cast(),
            }
        }
        None => callback,
    }
}

/// What to set up in place of the callback of a timer that libpmix is setting up.
pub fn wrap_timer(event: Event, callback: Callback) -> Callback {
    unsafe extern "C" fn expire(descriptor: c_int, kinds: c_short, tracker: *mut c_void) {
        catch_panic((), || {
            if QUEUED.get() > 0 {
                return timers()
                    .get(&tracker.addr())
                    .into_iter()
                    .for_each(|(event, ..)| event.postpone());
            }
            let Some((_, callback, request)) = timers().remove(&tracker.addr()) else { return };
            // A timer that may not expire leaves the time-out to the host, once all local ranks have come.
            let may_expire = match request {
                Traced::Collective(Some(rank), tag) => {
                    with_observer(|observer| observer.timed_out(rank, tag))
                }
                Traced::Group => Library::loaded().is_some_and(|library| {
                    !Quirk::CrashesAtTimeOutOfGroup.affects(library.version)
                }),
                Traced::Collective(None, _) | Traced::Query(_) => true,
            };
            if may_expire {
                // SAFETY: this is the call that libpmix has asked libevent for.
                unsafe { (callback.function)(descriptor, kinds, tracker) };
            }
        })
    }
    let Some(request @ (Traced::Collective(..) | Traced::Group)) = SERVING.get() else {
        return callback;
    };
    disarm(callback.argument);
    if !UPCALLED.get() {
        timers().insert(callback.argument.addr(), (event, callback, request));
    }
    Callback { function: expire, ..callback }
}

/// libpmix is deleting an event, and may free it next.
pub fn note_deleted(event: &Event) {
    timers().retain(|_, (armed, ..)| armed != event);
}

/// Makes the time-out of a collective the host's alone. Returns false if its last request was not traced,
/// so that libpmix's own timer may still answer.
pub fn take_over_time_out(tracker: *mut c_void) -> bool {
    UPCALLED.set(true);
    disarm(tracker);
    SERVING.get().is_some()
}

fn disarm(tracker: *mut c_void) {
    let armed = timers().remove(&tracker.addr());
    if let Some((event, ..)) = armed {
        event.suspend();
    }
}

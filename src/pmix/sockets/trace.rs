//! Follows a request from its last byte through the libevent callbacks that serve it.
//!
//! libpmix reads a request in one callback, and queues another to serve it, which may queue more.
//! Wrapping those callbacks tells an upcall which client it is for, and tells which timers belong to
//! a collective. Two of those timers must not run (`Quirk::KeepsTimerAfterUpcall`):
//!
//! - one that is still armed when the host gets the collective, as both would then answer;
//! - one that libpmix sets up again for each local rank, which leaves it in libevent's heap twice.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_short, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::connection::Traced;
use super::hook::with_observer;
use super::libevent::{Callback, Event};
use crate::model::Proc;
use crate::pmix::completion::on_progress_thread;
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
}

/// Both are by the address of libpmix's tracker, which is the callback data of its upcall.
struct Timers {
    armed: BTreeMap<usize, (Event, Callback, Traced)>,
    /// libpmix has queued the answer to these collectives, and has yet to give it.
    expired: BTreeSet<usize>,
}

static TIMERS: Mutex<Timers> =
    Mutex::new(Timers { armed: BTreeMap::new(), expired: BTreeSet::new() });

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
            SERVING.set(Some(request));
            UPCALLED.set(false);
            // SAFETY: this is the call that libpmix has asked libevent for.
            unsafe { (callback.function)(descriptor, kinds, callback.argument) };
            SERVING.set(None);
        })
    }
    let inherited = || SERVING.get().filter(|request| matches!(request, Traced::Query(_)));
    match JUST_READ.take().or_else(inherited) {
        Some(request) => Callback {
            function: serve,
            argument: Box::into_raw(Box::new((request, callback))).cast(),
        },
        None => callback,
    }
}

/// The same for a timer that libpmix is setting up.
pub fn wrap_timer(event: Event, callback: Callback) -> Callback {
    unsafe extern "C" fn expire(descriptor: c_int, kinds: c_short, tracker: *mut c_void) {
        catch_panic((), || {
            let address = tracker.addr();
            let Some((_, callback, request)) = timers().armed.remove(&address) else { return };
            let crashes_on_groups = Library::loaded()
                .is_some_and(|library| Quirk::CrashesAtTimeOutOfGroup.affects(library.version));
            match request {
                Traced::Collective(Some(rank), tag) => {
                    with_observer(|observer| observer.timed_out(rank, tag))
                }
                Traced::Group if crashes_on_groups => return,
                _ => {}
            }
            timers().expired.insert(address);
            // SAFETY: this is the call that libpmix has asked libevent for.
            unsafe { (callback.function)(descriptor, kinds, tracker) };
            on_progress_thread(move || _ = timers().expired.remove(&address));
        })
    }
    let Some(request @ (Traced::Collective(..) | Traced::Group)) = SERVING.get() else {
        return callback;
    };
    disarm(callback.argument);
    if !UPCALLED.get() {
        timers().armed.insert(callback.argument.addr(), (event, callback, request));
    }
    Callback { function: expire, ..callback }
}

/// libpmix is deleting an event, and may free it next.
pub fn note_deleted(event: &Event) {
    timers().armed.retain(|_, (armed, ..)| armed != event);
}

/// Makes the time-out of a collective the host's alone. Returns false if libpmix's own has just
/// expired, and the host must not answer.
pub fn take_over_time_out(tracker: *mut c_void) -> bool {
    UPCALLED.set(true);
    disarm(tracker);
    !timers().expired.contains(&tracker.addr())
}

fn disarm(tracker: *mut c_void) {
    let armed = timers().armed.remove(&tracker.addr());
    if let Some((event, ..)) = armed {
        event.suspend();
    }
}

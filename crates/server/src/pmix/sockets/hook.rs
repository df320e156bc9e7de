//! The one [`Observer`] of this process, and the carrying out of what it decides.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use flux_pmix_core::input::Input;
use flux_pmix_core::job::{Level, Proc};

use super::libevent::Event;
use super::observe::{Action, Observer};
use crate::pmix::completion::ignore;
use crate::pmix::inbox::{self, report};
use crate::pmix::library::Library;
use crate::pmix::values::infos::to_pmix_proc;

/// What a job goes without when the hook does not observe.
const LOST_WITH_OBSERVING: &str = "a wait is reported or ended only once all of a node's ranks are \
    in it, a fence that fails ends the job, a rank must not reconnect during a collective that needs \
    it, and fault tolerance is unreliable";

struct Hook {
    observer: Observer,
    read_events: BTreeMap<RawFd, Event>,
    write_events: BTreeMap<RawFd, Event>,
}

static HOOK: Mutex<Option<Hook>> = Mutex::new(None);

fn hook() -> MutexGuard<'static, Option<Hook>> {
    HOOK.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn start(observer: Observer) {
    *hook() = Some(Hook { observer, read_events: BTreeMap::new(), write_events: BTreeMap::new() });
}

/// Runs `body` on the observer, and carries out its actions. Before the hook has started, returns the
/// default.
pub fn with_observer<T: Default>(body: impl FnOnce(&mut Observer) -> T) -> T {
    let mut hook = hook();
    let Some(hook) = hook.as_mut() else { return T::default() };
    let result = body(&mut hook.observer);
    for action in hook.observer.take_actions() {
        hook.carry_out(action);
    }
    result
}

/// libpmix is about to watch a descriptor through this event.
pub fn note_event(descriptor: RawFd, event: Event, for_reading: bool) {
    if let Some(hook) = hook().as_mut()
        && hook.observer.knows(descriptor)
    {
        let events = if for_reading { &mut hook.read_events } else { &mut hook.write_events };
        events.insert(descriptor, event);
        if for_reading {
            hook.observer.can_park(descriptor);
        }
    }
}

/// libpmix is about to close a descriptor; see `Quirk::ClosesBeforeDeletingEvents`.
pub fn note_close(descriptor: RawFd) {
    if let Some(hook) = hook().as_mut() {
        hook.observer.closing(descriptor);
        for event in [hook.read_events.remove(&descriptor), hook.write_events.remove(&descriptor)]
            .into_iter()
            .flatten()
        {
            event.suspend();
        }
    }
}

impl Hook {
    fn carry_out(&self, action: Action) {
        match action {
            Action::ReportWaiting(job) => report(Input::Waiting(job)),
            Action::ReportDropped(proc, during) => report(Input::Dropped(proc, during)),
            Action::ReportCompleted(what) => report(Input::Completed(what)),
            Action::Park(descriptor) => {
                if let Some(event) = self.read_events.get(&descriptor) {
                    event.suspend();
                }
            }
            Action::Unpark(descriptor) => {
                if let Some(event) = self.read_events.get(&descriptor) {
                    event.trigger_read();
                }
            }
            Action::Deregister(proc) => deregister(proc),
            Action::WarnOfMismatch(cause) => warn_of_not_observing(cause),
        }
    }
}

/// Deregisters a dead rank, so that later collectives that list it go on without it. This must run just
/// after libpmix has seen the connection end, or collectives of the whole job would wait for the rank.
fn deregister(proc: Proc) {
    if let Some(library) = Library::loaded() {
        // SAFETY: libpmix copies the process, and with a callback the call does not block.
        unsafe {
            (library.api.PMIx_server_deregister_client)(
                &to_pmix_proc(proc),
                Some(ignore),
                ptr::null_mut(),
            )
        };
    }
}

pub fn warn_of_not_observing(cause: &str) {
    let text = format!("cannot follow what ranks ask of libpmix ({cause}): {LOST_WITH_OBSERVING}");
    inbox::log(Level::Warning, text);
}

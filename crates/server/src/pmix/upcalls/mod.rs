//! libpmix's calls to its host, in a file for each feature of the protocol.
//!
//! They run on libpmix's thread, so each copies its arguments into an `Upcall`, queues that for the
//! host's own thread, and returns. After a panic they return success: the job is being failed, and
//! their `Completion` may have answered already.

mod collective;
mod control;
mod events;
mod group_info;
mod health;
mod modex;
mod output;
mod publish;
mod query;
mod request;
mod spawn;

pub use events::{RELAYED, on_event};
use flux_pmix_libpmix::sys::pmix_server_module_t;
pub use modex::{forget_gets_from, has_gets_from};

/// libpmix copies as many slots as its own version has, which may be more than our headers show.
#[repr(C)]
#[derive(Default)]
pub struct Module {
    pub slots: pmix_server_module_t,
    later_slots: [usize; 32],
}

pub fn module() -> Module {
    let slots = pmix_server_module_t {
        client_connected2: Some(health::connected),
        client_finalized: Some(health::finalized),
        abort: Some(health::abort),
        job_control: Some(control::job_control),
        fence_nb: Some(collective::fence),
        direct_modex: Some(modex::direct_modex),
        connect: Some(collective::connect::<true>),
        disconnect: Some(collective::connect::<false>),
        group: Some(collective::group),
        notify_event: Some(events::notify_event),
        log: Some(output::log),
        publish: Some(publish::publish),
        lookup: Some(publish::lookup),
        unpublish: Some(publish::unpublish),
        spawn: Some(spawn::spawn),
        query: Some(query::query),
        tool_connected: Some(query::tool_connected),
        ..Default::default()
    };
    Module { slots, ..Default::default() }
}

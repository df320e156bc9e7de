//! `PMIx_Notify_event`, which Open MPI uses to spread the news of a failed rank.
//!
//! The raising node sends `Event` along its job's tree, and to the leader of each connected job,
//! which sends it along its own. libpmix has already given it to the raising node's ranks.

use super::remote_jobs::RemoteJobs;
use crate::protocol::engine::wire::messages;
use crate::protocol::engine::{Context, EventId, Notice};
use crate::requests::Event;

messages! {
    EventMessage of Events {
        1 => Event { id: EventId, event: Event },
    }
}

pub fn raise(
    cx: &mut Context,
    remote: &RemoteJobs,
    id: EventId,
    event: Event,
    to_connected_jobs: bool,
) {
    let message = EventMessage::Event { id, event };
    if to_connected_jobs {
        let leaders = remote.connected(cx).map(|job| job.leading_endpoint()).collect();
        cx.tell_jobs(leaders, message.clone());
    }
    cx.tell_others(message);
}

pub fn on_message(cx: &mut Context, EventMessage::Event { id, event }: EventMessage) {
    cx.notify(Notice::Event(id, event));
}

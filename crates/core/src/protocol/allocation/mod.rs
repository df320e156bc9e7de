//! What a node does once for all of its jobs: accounting for cores, naming spawned jobs, keeping
//! published names, inspecting the ranks, and telling the host when it may exit.
//!
//! The allocation's nodes, and so its tree, are those of the job that the host has started.

mod cores;
mod descendants;
mod event_log;
pub mod inspect;
pub mod names;
mod time_limit;
mod watch;

use anyhow::Result;

use super::engine::deadlines::earliest;
use super::engine::wire::{Envelope, Feature};
use super::engine::{Context, Effect, Notice};
use super::messages::{AllocationMessage, ChildrenMessage, RemoteJobsMessage};
use crate::input::{Input, Time};
use crate::inspection::Command;
use crate::job::{Endpoint, NodeSpec};
use crate::notation::IdSet;
use crate::requests::{Notification, Request};
use cores::CoreAccount;
use descendants::Descendants;
pub use descendants::MAX_CHILDREN;
use event_log::EventLog;
use inspect::{Inspection, Recipient};
use names::NameService;

pub struct AllocationPart {
    pub cx: Context,
    /// In use only at the allocation's leader.
    cores: CoreAccount,
    release_at: Option<Time>,
    /// `descendants` and `names` are in use only on a node that is a home.
    descendants: Descendants,
    names: NameService,
    inspection: Inspection,
    event_log: EventLog,
}

impl AllocationPart {
    pub fn new(cx: Context, node: &NodeSpec) -> Self {
        let allocation = if cx.is_leader() { node.allocation.clone() } else { Default::default() };
        Self {
            cores: CoreAccount::new(allocation),
            release_at: None,
            descendants: Descendants::default(),
            names: NameService::default(),
            inspection: Inspection::new(&cx, node.user_commands.clone()),
            event_log: EventLog::default(),
            cx,
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn on_input(&mut self, input: Input) {
        let cx = &mut self.cx;
        match input {
            Input::Notified(line) => self.event_log.log(cx, line),
            Input::JobEnded(id, _) => self.names.on_other_job_ended(cx, id),
            Input::JobsListed(Ok(leaders)) => self.names.on_jobs_listed(cx, &leaders),
            Input::JobsListed(Err(cause)) => self.names.on_jobs_not_listed(cx, &cause),
            Input::NodeLost(broker) => {
                cx.tree_broken = true;
                self.cores.on_node_lost(cx, broker);
            }
            Input::Examined(number, findings) => self.inspection.on_examined(cx, number, *findings),
            Input::TimeLeft(left) => self.inspection.time_limits.on_time_left(cx, left),
            Input::Signed(child, map, Ok(signature)) => {
                let first_node = Endpoint { node: map.leader().node, ..cx.me };
                cx.send(first_node, AllocationMessage::StartChild { child, map, signature })
            }
            Input::Signed(child, map, Err(failure)) => {
                let ended = ChildrenMessage::Ended { name: map.name, failure: Some(failure) };
                cx.send(child.origin.spawning_endpoint(), ended)
            }
            Input::Watch => self.inspection.watch.start(cx),
            Input::ReleaseHeld => {
                self.inspection.begin(cx, Command::Release, Recipient::Nobody, IdSet::default())
            }
            Input::Request(ticket, client, Request::Command { command, silent }) => {
                self.inspection.begin(cx, command, Recipient::Client(ticket, client), silent)
            }
            // The job table gives the rest to the jobs.
            Input::Tick
            | Input::Received(_)
            | Input::Request(..)
            | Input::Serving(..)
            | Input::Launched(_)
            | Input::CannotServe(..)
            | Input::Forked(..)
            | Input::Connected(_)
            | Input::Arguments(..)
            | Input::SecondProcess(_)
            | Input::Finalized(_)
            | Input::Dropped(..)
            | Input::Exited(..)
            | Input::Committed(..)
            | Input::Waiting(_)
            | Input::Waits(..)
            | Input::Broken(..)
            | Input::Completed(_)
            | Input::Raised { .. }
            | Input::Child(..)
            | Input::Probed(..)
            | Input::Signal { .. } => {}
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn on_notice(&mut self, notice: Notice) {
        let cx = &mut self.cx;
        match notice {
            Notice::Stalled => self.inspection.on_stall(cx),
            Notice::Held(proc) => self.inspection.on_held(cx, proc),
            Notice::NodeLeft(broker) => {
                self.inspection.on_node_left(broker);
                self.on_input(Input::NodeLost(broker));
            }
            Notice::AllEnded => {
                self.release_at = Some(self.names.needed_until(cx));
                self.inspection.watch.end();
                self.inspection.time_limits.cancel();
            }
            // The job table sees to the rest.
            Notice::OwnState
            | Notice::Event(..)
            | Notice::Left
            | Notice::Start(..)
            | Notice::Execute(..)
            | Notice::End(_) => {}
        }
    }

    pub fn on_message(&mut self, envelope: &Envelope) -> Result<()> {
        let (cx, from) = (&mut self.cx, envelope.header.from);
        if envelope.header.relay {
            cx.relay(envelope);
        }
        match envelope.feature {
            Feature::Names => self.names.on_message(cx, from, envelope.read()?),
            Feature::Inspect => self.inspection.on_message(cx, from, envelope.read()?),
            _ => self.on_own_message(from, envelope.read()?),
        }
        Ok(())
    }

    fn on_own_message(&mut self, from: Endpoint, message: AllocationMessage) {
        use AllocationMessage::*;
        let (cx, descendants) = (&mut self.cx, &mut self.descendants);
        match message {
            ReserveName { ticket, port } => {
                descendants.on_reserve(cx, &mut self.names, from, ticket, port)
            }
            ChildLaunched { state } => descendants.on_launched(cx, state),
            ChildEnded { name, has_run, failure } => {
                if descendants.on_ended(cx, &mut self.names, name) && has_run {
                    descendants.announce(cx, JobEnd { name, failure });
                }
            }
            JobEnd { name, failure } => {
                cx.emit(Effect::Notify(Notification::JobEnd(name, failure)))
            }
            Locate { job } => descendants.on_locate(cx, from, job),
            AskFamily { ticket } => descendants.on_ask_family(cx, from, ticket),
            FindCores { name, programs } => self.cores.on_find(cx, from, name, programs),
            ReturnCores { name, ranks } => self.cores.on_return(cx, name, ranks),
            StartChild { child, map, signature }
                if map.id == cx.job.id && map.nodes.contains(cx.me.node) =>
            {
                let below = cx.neighbours(&map.nodes.intersection(&cx.job.nodes)).children;
                cx.notify(Notice::Start(child.clone(), map.clone(), signature.clone()));
                cx.send_to_all(below, StartChild { child, map, signature });
            }
            StartChild { .. } => {}
            Release {} => cx.emit(Effect::Release),
        }
    }

    /// Answers a `Subscribe` to a child that has been removed from this node, so that the asker does not
    /// wait.
    pub fn on_message_for_ended_job(&mut self, envelope: &Envelope) {
        if let (Feature::RemoteJobs, Ok(RemoteJobsMessage::Subscribe { job })) =
            (envelope.feature, envelope.read())
        {
            self.cx.send(envelope.header.from, RemoteJobsMessage::Gone { job });
        }
    }

    pub fn on_timers(&mut self) {
        let cx = &mut self.cx;
        self.names.on_timers(cx);
        self.inspection.on_timers(cx);
        if self.release_at.take_if(|time| *time <= cx.now).is_some() {
            cx.announce(AllocationMessage::Release {});
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        earliest([self.release_at, self.names.deadline(), self.inspection.deadline()])
    }

    pub fn is_idle(&self) -> bool {
        self.cores.is_idle()
            && self.descendants.is_empty()
            && self.names.is_idle()
            && self.inspection.is_idle()
    }
}

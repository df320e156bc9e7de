//! What is known of one client's connection, from the bytes that pass over it.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::time::Instant;

use flux_pmix_core::exchange::{Awaited, Kind, Members, Stage};
use flux_pmix_core::job::Proc;
use flux_pmix_libpmix::Version;
use nix::unistd::{getegid, geteuid};

use super::requests::{self, Blocking, Command, Fence, Format, HEADER_BYTES};

/// Open MPI 5 makes up to this many fences in `MPI_Init`.
const START_UP_FENCES: u32 = 4;

#[derive(Default)]
pub struct Connection {
    /// `None` for a tool.
    pub proc: Option<Proc>,
    pub version: Option<Version>,
    pub state: State,
    /// Whether libpmix has reported the connection too.
    pub confirmed: bool,
    /// Whether libpmix's read event is known, without which the connection's end cannot be hidden.
    pub can_park: bool,
    /// The requests that the client waits in, by the tag in their header.
    pub waits: BTreeMap<u32, Unanswered>,
    pub format: Format,
    /// The header and what matters of the body of the request that is coming in.
    partial: Vec<u8>,
    received: usize,
    handles_events: bool,
    fences: u32,
    /// Whether all of the client's fences of a whole job so far were part of start-up.
    starting: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Open,
    Finalized,
    /// It ended without finalizing, and the host has been told.
    Dropped,
}

/// A request that the client waits in.
pub struct Unanswered {
    pub since: Instant,
    /// `None` if the request names a group, or a job that we did not start.
    pub awaited: Option<Awaited>,
    is_fence: bool,
    /// For a fence: whether libpmix has called its host for it, and the error that it is to end with.
    pub is_reported: bool,
    pub failure: Option<i32>,
}

/// What is known of the request that the latest bytes from a client have completed.
#[derive(Default)]
pub struct Received {
    pub begins_wait: bool,
    pub may_get_no_reply: bool,
    pub traced: Option<Traced>,
}

/// The requests that are followed through libpmix.
#[derive(Clone, Copy, PartialEq)]
pub enum Traced {
    /// A fence, connect or disconnect: the rank that asks, and the tag of its request.
    Collective(Option<Proc>, u32),
    Group,
    /// A query: the rank that asks, or `None` for a tool.
    Query(Option<Proc>),
}

impl Connection {
    /// Notes who has connected. The kernel has vouched for the user, so the rank's own claim is
    /// replaced: in a user namespace it would be wrong (`Quirk::BelievesClaimedUser`).
    pub fn greeted(&mut self, bytes: &mut [u8]) {
        let Some(greeting) = requests::greeting(bytes) else { return };
        (self.proc, self.version, self.format) =
            (Some(greeting.proc), greeting.version, greeting.format);
        let owner = [geteuid().as_raw(), getegid().as_raw()].map(u32::to_ne_bytes).concat();
        if greeting.credential.len() == owner.len() {
            bytes[greeting.credential].copy_from_slice(&owner);
        }
    }

    /// libpmix reads a header, then exactly its body, so `bytes` never span two requests.
    pub fn received(&mut self, bytes: &[u8]) -> Option<Received> {
        let format = self.format;
        let command = |partial: &[u8]| format.command(partial.get(HEADER_BYTES..)?);
        let missing = (HEADER_BYTES + format.command_bytes()).saturating_sub(self.received);
        let (start, rest) = bytes.split_at(missing.min(bytes.len()));
        self.partial.extend(start);
        if command(&self.partial).is_some_and(Command::may_block) {
            self.partial.extend(rest);
        }
        self.received += bytes.len();
        let (tag, length) = requests::header(&self.partial)?;
        if self.received < HEADER_BYTES + length {
            return None;
        }
        let request = std::mem::take(&mut self.partial);
        self.received = 0;
        let mut traced = None;
        match command(&request) {
            Some(Command::Finalize) if self.state == State::Open => self.state = State::Finalized,
            Some(Command::RegisterEvents) => self.handles_events = true,
            Some(Command::Query) => traced = Some(Traced::Query(self.proc)),
            Some(Command::Finalize | Command::Get) | None => {}
            Some(Command::GroupConstruct | Command::GroupDestruct) => traced = Some(Traced::Group),
            Some(_) => traced = Some(Traced::Collective(self.proc, tag)),
        }
        let Some(Blocking { mut awaited, fence }) = format.blocking(&request[HEADER_BYTES..])
        else {
            return Some(Received { begins_wait: false, may_get_no_reply: true, traced });
        };
        if let Some(stage) = fence.and_then(|fence| self.stage_of(fence))
            && let Some(Awaited::Collective(what)) = awaited.take()
        {
            awaited = Some(Awaited::Stage(stage, what));
        }
        if self.state == State::Open {
            let (since, is_fence) = (Instant::now(), fence.is_some());
            self.waits.insert(
                tag,
                Unanswered { since, awaited, is_fence, is_reported: false, failure: None },
            );
        }
        Some(Received { begins_wait: true, may_get_no_reply: false, traced })
    }

    /// Tells whether a fence belongs to `MPI_Init` or `MPI_Finalize`. Open MPI registers its event
    /// handlers, and starts up with fences whose directives say whether to collect data. Its next fence of
    /// the whole job has no directives, and is in `MPI_Finalize`.
    fn stage_of(&mut self, fence: Fence) -> Option<Stage> {
        if fence == Fence::OfSome {
            return None;
        }
        self.fences = self.fences.saturating_add(1);
        let was_starting = self.starting && self.handles_events;
        self.starting = fence == Fence::Directed
            && (self.fences == 1 || was_starting && self.fences <= START_UP_FENCES);
        if self.starting {
            Some(Stage::StartUp)
        } else {
            (was_starting && fence == Fence::Plain).then_some(Stage::Finalize)
        }
    }

    /// Forgets the client's waits, except those whose reply must still be rewritten with an error.
    pub fn forget_waits(&mut self) {
        self.waits.retain(|_, wait| wait.failure.is_some());
    }

    pub fn collective(&self) -> Option<&Kind> {
        self.waits.values().find_map(|wait| Some(&wait.awaited.as_ref()?.collective()?.kind))
    }

    /// Whether a request of this client's may be waiting for `proc`.
    pub fn may_await(&self, proc: Proc) -> bool {
        self.waits.values().any(|wait| wait.awaited.as_ref().is_none_or(|known| known.needs(proc)))
    }

    /// This client's oldest request for a fence of `members` that has not failed, and that libpmix has or
    /// has not reported to its host.
    pub fn fence(&mut self, members: &Members, is_reported: bool) -> Option<&mut Unanswered> {
        self.waits.values_mut().find(|wait| {
            let what = wait.awaited.as_ref().and_then(Awaited::collective);
            (wait.is_fence && wait.is_reported == is_reported && wait.failure.is_none())
                && what.is_none_or(|what| what.members == *members)
        })
    }
}

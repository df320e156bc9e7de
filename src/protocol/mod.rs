//! What the nodes of a job say to each other.
//!
//! Nothing here does I/O or reads a clock. The caller passes each [`Input`] to
//! [`Protocol::handle`] with the time, carries out what [`Protocol::poll_effect`] gives, and passes
//! [`Input::Tick`] once [`Protocol::deadline`] has come. Messages between two nodes must arrive
//! in the order sent.
#![forbid(unsafe_code)]

mod collective;
mod context;
mod fate;
mod message;
mod modex;
mod ranks;
mod stalls;
mod supervisor;
mod tree;
mod waits;
pub mod wire;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use crate::job::{
    Address, Answer, Committed, Ending, Event, JobMap, Kind, Level, Options, Rank, Refusal,
    Request, Wait,
};
use collective::Collectives;
use context::{Context, Timer};
use message::{Message, Notice, Report};
use modex::Modex;
use ranks::LocalRanks;
use supervisor::Supervisor;
pub use tree::Overlay;
use waits::Waits;

/// Time since the node started.
pub type Time = Duration;

/// The caller's number for a request, which comes back with the answer.
pub type Ticket = u64;

/// What a node needs to know to take part.
pub struct Config {
    pub job: Arc<JobMap>,
    pub me: Address,
    pub overlay: Overlay,
    pub options: Options,
    /// The major version of this node's libpmix.
    pub series: u8,
}

#[derive(Debug)]
pub enum Input {
    Tick,
    Received(Bytes),
    Request(Ticket, Request),
    Connected(Rank),
    Finalized(Rank),
    /// A connection ended without finalizing, during this collective if any.
    Dropped(Rank, Option<Kind>),
    /// Some rank has begun to wait.
    Waiting,
    /// The result of [`Effect::Inspect`].
    Inspected(Vec<Wait>),
    /// For the leader alone: the node of this number is gone.
    NodeLost(u32),
    Exited(Rank, Ending),
    Abort {
        rank: Rank,
        status: u8,
    },
    /// A local rank raised an event for ranks beyond this node.
    Raised(Event),
    /// The result of [`Effect::ReadCommitted`].
    Committed(Rank, Committed),
}

#[derive(Debug, PartialEq)]
pub enum Effect {
    Send {
        to: Vec<Address>,
        message: Bytes,
    },
    Answer(Ticket, Answer),
    /// Read what a local rank has committed. Unless it has `ended`, wait for its first commit.
    ReadCommitted {
        rank: Rank,
        ended: bool,
    },
    /// Find out what the local ranks are waiting for.
    Inspect,
    /// Give an event to the local ranks.
    Deliver(Event),
    Log(Level, String),
    /// End the whole job.
    Fail {
        status: u8,
        note: String,
    },
    /// No other node needs this one any more.
    Release,
}

/// One node's part in a job.
pub struct Protocol {
    cx: Context,
    ranks: LocalRanks,
    collectives: Collectives,
    modex: Modex,
    waits: Waits,
    /// Only the leader has one.
    supervisor: Option<Supervisor>,
}

impl Protocol {
    pub fn new(config: Config) -> Self {
        let cx = Context::new(config);
        Self {
            ranks: LocalRanks::new(&cx),
            collectives: Collectives::default(),
            modex: Modex::default(),
            waits: Waits::default(),
            supervisor: (cx.me == cx.job.leader()).then(|| Supervisor::new(&cx)),
            cx,
        }
    }

    pub fn handle(&mut self, now: Time, input: Input) {
        self.cx.now = now;
        self.handle_input(input);
        loop {
            if let Some(message) = self.cx.next_message_to_self() {
                self.handle_message(self.cx.me, message);
            } else if let Some(timer) = self.cx.next_due_timer() {
                self.handle_timer(timer);
            } else {
                return;
            }
        }
    }

    pub fn poll_effect(&mut self) -> Option<Effect> {
        self.cx.next_effect()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.cx.deadline()
    }

    /// Whether the node holds nothing of any request.
    pub fn is_idle(&self) -> bool {
        self.collectives.is_idle() && self.modex.is_idle()
    }

    fn handle_input(&mut self, input: Input) {
        let cx = &mut self.cx;
        match input {
            Input::Tick => {}
            Input::Received(bytes) => match wire::decode(&bytes) {
                Ok((from, series, Message::Collective(..) | Message::Fetch(_)))
                    if series != cx.series && from.job == cx.me.job =>
                {
                    let host = |node| cx.job.host(cx.job.nodes.position(node).unwrap_or(u32::MAX));
                    let note = format!(
                        "{} loaded OpenPMIx {series} but {} loaded OpenPMIx {}; give all nodes the same with -o pmix.library",
                        host(from.node),
                        host(cx.me.node),
                        cx.series
                    );
                    cx.emit(Effect::Fail { status: 1, note });
                }
                Ok((from, _, message)) => self.handle_message(from, message),
                Err(error) => cx.log(Level::Error, format!("refused a message: {error:#}")),
            },
            Input::Request(ticket, request) => {
                if let Err(refusal) = self.handle_request(ticket, request) {
                    self.cx.answer(ticket, Err(refusal));
                }
            }
            Input::Connected(rank) => self.ranks.connected(cx, rank),
            Input::Finalized(rank) => self.ranks.finalized(rank),
            Input::Dropped(rank, during) => self.ranks.dropped(cx, rank, during),
            Input::Waiting => self.waits.keep_looking(cx),
            Input::Inspected(waits) => {
                self.waits.inspected(cx, &self.collectives, &mut self.ranks, waits)
            }
            Input::NodeLost(node) => {
                self.supervisor.iter_mut().for_each(|own| own.node_lost(cx, node))
            }
            Input::Exited(rank, ending) => {
                self.ranks.exited(cx, rank, ending);
                self.modex.rank_ended(cx, rank);
            }
            Input::Abort { rank, status } => self.ranks.abort(cx, rank, status),
            Input::Raised(event) => cx.tell_others(&Notice::Event(event)),
            Input::Committed(rank, data) => self.modex.committed(cx, &mut self.ranks, rank, data),
        }
    }

    fn handle_request(&mut self, ticket: Ticket, request: Request) -> Result<(), Refusal> {
        let cx = &mut self.cx;
        match request {
            Request::Collective { what, data, timeout } => {
                self.waits.keep_looking(cx);
                self.collectives.enter(cx, ticket, what, data, timeout)
            }
            Request::Fetch { target, key, timeout } => {
                self.modex.fetch(cx, ticket, target, key, timeout)
            }
        }
    }

    fn handle_message(&mut self, from: Address, message: Message) {
        let cx = &mut self.cx;
        match message {
            Message::Collective(key, step) => self.collectives.handle(cx, from, key, step),
            Message::Fetch(fetch) => self.modex.serve(cx, &self.ranks, from, fetch),
            Message::Fetched(ticket, result) => self.modex.fetched(cx, ticket, result),
            Message::Report(report) => {
                if let Some(supervisor) = self.supervisor.as_mut().filter(|_| from.job == cx.me.job)
                {
                    supervisor.handle(cx, from.node, report);
                }
            }
            Message::Notice { notice, relay } => {
                if relay {
                    cx.relay(&notice, from);
                }
                self.handle_notice(notice);
            }
            Message::Doubt(key, gone) => self.waits.doubt(cx, &mut self.collectives, key, gone),
        }
    }

    fn handle_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Event(event) => self.cx.emit(Effect::Deliver(event)),
            Notice::RollCall(gone) if self.ranks.any_connected() => {
                self.cx.tell_leader(Report::Stuck(gone))
            }
            Notice::RollCall(_) => {}
            Notice::Finished => self.cx.emit(Effect::Release),
        }
    }

    fn handle_timer(&mut self, timer: Timer) {
        let cx = &mut self.cx;
        match timer {
            Timer::Collective(key, ticket) => self.collectives.time_out(cx, key, ticket),
            Timer::Fetch(ticket) => self.modex.fetched(cx, ticket, Err(Refusal::Timeout)),
            Timer::Reread(rank) => self.modex.read(cx, &self.ranks, rank),
            Timer::ReportFates => self.ranks.report(cx),
            Timer::Inspect => cx.emit(Effect::Inspect),
            Timer::Supervisor(alarm) => {
                if let Some(supervisor) = &mut self.supervisor {
                    supervisor.ring(cx, alarm);
                }
            }
        }
    }
}

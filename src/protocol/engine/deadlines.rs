//! The timers of a node. They are never cancelled: one that has been overtaken finds nothing to do,
//! or is swept out before that.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::message::Key;
use super::names::NameTimer;
use super::supervisor::Alarm;
use super::{Ticket, Time};
use crate::job::{Namespace, Rank};

/// So few timers are not worth a sweep.
const FEW: usize = 32;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Collective(Key, Ticket),
    Fetch(Ticket),
    Reread(Rank),
    ReportFates,
    MemberLost,
    Inspect,
    Supervisor(Alarm),
    Finish,
    /// The time limit of a request that waits to hear of another job.
    Admission(Ticket),
    PeerSilent(Namespace),
    PeerGone(Namespace),
    PeerFailed(Namespace),
    ForgetPeer(Namespace),
    Spawn(Namespace),
    Name(u64, NameTimer),
    Census(Ticket),
}

#[derive(Default)]
pub struct Timers {
    heap: BinaryHeap<Reverse<(Time, Timer)>>,
    left_by_sweep: usize,
}

impl Timers {
    pub fn set(&mut self, time: Time, timer: Timer) {
        self.heap.push(Reverse((time, timer)));
    }

    pub fn deadline(&self) -> Option<Time> {
        self.heap.peek().map(|Reverse((time, _))| *time)
    }

    pub fn next_due(&mut self, now: Time) -> Option<Timer> {
        if self.deadline()? > now {
            return None;
        }
        self.heap.pop().map(|Reverse((_, timer))| timer)
    }

    /// Drops the overtaken timers once their number has doubled, which costs each a constant.
    pub fn sweep(&mut self, is_live: impl Fn(&Timer) -> bool) {
        if self.heap.len() > FEW.max(2 * self.left_by_sweep) {
            self.heap.retain(|Reverse((_, timer))| is_live(timer));
            self.left_by_sweep = self.heap.len();
        }
    }
}

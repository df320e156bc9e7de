//! The leader's decision of when and how the job ends.

use std::time::Duration;

use super::Effect;
use super::context::{Context, Timer};
use super::message::{Notice, Report};
use crate::job::{Address, IdSet};

/// How long a rank that aborts gets to write its last output and exit.
const ABORT_GRACE: Duration = Duration::from_millis(500);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Alarm {
    Verdict,
}

pub struct Supervisor {
    /// Nodes that still have ranks running.
    busy: IdSet,
    verdict: Verdict,
}

/// The first cause of failure is the one that the user hears of.
enum Verdict {
    None,
    Reached { status: u8, note: String },
    Given,
}

impl Supervisor {
    pub fn new(cx: &Context) -> Self {
        Self { busy: cx.job.nodes.clone(), verdict: Verdict::None }
    }

    pub fn handle(&mut self, cx: &mut Context, from: Address, report: Report) {
        match report {
            Report::Abort { rank, status } => {
                if matches!(self.verdict, Verdict::None) {
                    let host = cx.job.host_of(rank);
                    let note = format!("rank {rank} on {host} aborted the job with code {status}");
                    self.verdict = Verdict::Reached { status, note };
                    cx.after(ABORT_GRACE, Timer::Supervisor(Alarm::Verdict));
                }
            }
            Report::Aborted => self.give_verdict(cx),
            Report::Done => {
                self.busy.remove(from.node);
                if self.busy.is_empty() {
                    cx.announce(Notice::Finished);
                }
            }
        }
    }

    pub fn ring(&mut self, cx: &mut Context, alarm: Alarm) {
        match alarm {
            Alarm::Verdict => self.give_verdict(cx),
        }
    }

    fn give_verdict(&mut self, cx: &mut Context) {
        if let Verdict::Reached { status, note } = &mut self.verdict {
            cx.emit(Effect::Fail { status: *status, note: std::mem::take(note) });
            self.verdict = Verdict::Given;
        }
    }
}

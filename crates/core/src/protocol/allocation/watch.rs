//! The leader's watch for hangs in MPI's own communication, which PMIx never hears of.
//!
//! Three times in each `pmix.stall-warning`, it asks all nodes for `Signs`. When some ranks have been
//! quiet for all that time, it asks `Why`, and prints a deadlock, or a wait for a busy rank, once.

use std::time::Duration;

use crate::input::Time;
use crate::inspection::hang::{Doing, Sign};
use crate::inspection::report::{self, ActivityRow, JobReport, Report, VerdictName};
use crate::inspection::{Command, Finding, Findings};
use crate::job::{Failure, Level};
use crate::protocol::engine::{Context, Effect, Notice};

const ROUNDS_PER_STALL: u32 = 3;
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);

/// Between the two samples of a rank that is quiet.
const GAP: Duration = Duration::from_secs(1);

/// Ranks that stay quiet are sampled ever more rarely, down to once in so many stalls. They are sampled
/// again at all because a last rank may reach a call that no counter shows, such as `MPI_Finalize`.
const LONGEST_PAUSE: u32 = 16;

#[derive(Default)]
pub struct Watch {
    /// When to ask next. There is none while an answer is due.
    next: Option<(Time, Command)>,
    is_running: bool,
    is_over: bool,
    /// When the same quiet ranks are worth another look, and the number of stalls until then.
    look_again: (Time, u32),
    /// The verdict whose report waits for the ranks that are not in it yet, and until when.
    held_back: Option<(VerdictName, Time)>,
    has_told_of_wait: bool,
    has_told_of_refusal: bool,
}

fn period(stall: Duration) -> Duration {
    (stall / ROUNDS_PER_STALL).max(SHORTEST_PERIOD)
}

impl Watch {
    pub fn start(&mut self, cx: &Context) {
        if cx.is_leader() && !self.is_running && !self.is_over {
            self.rest(cx);
        }
    }

    pub fn end(&mut self) {
        (self.next, self.is_over) = (None, true);
    }

    fn rest(&mut self, cx: &Context) {
        let quiet_for = cx.spec.options.stall_warning;
        self.is_running = quiet_for < Duration::MAX && cx.spec.options.tracing && !self.is_over;
        self.next =
            self.is_running.then(|| (cx.after(period(quiet_for)), Command::Signs { quiet_for }));
    }

    pub fn take_due(&mut self, now: Time) -> Option<Command> {
        self.next.take_if(|(time, _)| *time <= now).map(|(_, command)| command)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.next.as_ref().map(|&(time, _)| time)
    }

    pub fn on_signs(&mut self, cx: &mut Context, findings: &Findings, is_any_silent: bool) {
        let found = || findings.groups.keys().map(|(_, finding)| finding);
        let has = |sign| found().any(|finding| *finding == Finding::Sign(sign));
        if let Some(Finding::Unsampled(cause)) =
            found().find(|finding| matches!(finding, Finding::Unsampled(_)))
            && !std::mem::replace(&mut self.has_told_of_refusal, true)
        {
            cx.log(Level::Notice, format!("cannot watch this job for hangs: {cause}"));
        }
        let (is_new, is_old) =
            (has(Sign::Quiet { is_new: true }), has(Sign::Quiet { is_new: false }));
        if !self.is_over && (is_new || is_old && self.look_again.0 <= cx.now) {
            let stall = cx.spec.options.stall_warning;
            let pause = if is_new { 1 } else { (2 * self.look_again.1).min(LONGEST_PAUSE) };
            self.look_again = (cx.after(stall.saturating_mul(pause)), pause);
            self.next = Some((cx.now, Command::Why { gap: GAP, quiet_for: Some(stall) }));
        } else if is_old || is_any_silent || has(Sign::Moving) {
            self.rest(cx);
        } else {
            self.is_running = false;
        }
    }

    pub fn on_why(&mut self, cx: &mut Context, report: &Report) {
        let gravest =
            report.jobs.iter().find(|job| job.verdict == report.verdict).filter(|_| !self.is_over);
        let owner = cx.spec.output_owner(cx.spec.local_ranks().first().unwrap_or(0));
        self.held_back.take_if(|(verdict, _)| Some(*verdict) != report.verdict);
        match (gravest, report.verdict) {
            (_, Some(VerdictName::Waiting)) if self.has_told_of_wait => {}
            (Some(job), Some(verdict @ (VerdictName::Deadlock | VerdictName::Waiting)))
                if self.awaits_more_ranks(cx, job, verdict) => {}
            (Some(job), Some(VerdictName::Deadlock)) => {
                self.end();
                let mut text = report::as_alert(job);
                if cx.spec.options.ends_on_deadlock {
                    cx.notify(Notice::End(Failure::new(
                        "the job is in a deadlock, and pmix.on-deadlock is end",
                    )));
                } else if cx.spec.rules.spares_survivors
                    && job.activities.iter().any(|row| row.doing == Doing::Ended)
                {
                    cx.notify(Notice::End(Failure::new(
                        "the remaining ranks wait for one that has ended",
                    )));
                } else {
                    text += "  The job is left running; pmix.on-deadlock=end would end it.";
                }
                cx.emit(Effect::Print(owner, text));
            }
            (Some(job), Some(VerdictName::Waiting)) => {
                self.has_told_of_wait = true;
                cx.emit(Effect::Print(owner, report::as_alert(job)));
            }
            (None, _) | (_, None | Some(VerdictName::None | VerdictName::Unknown)) => {}
        }
        self.rest(cx);
    }

    /// A verdict is reported only once, and its ranks do not fall quiet in the same round. A rank that
    /// is blocked when the first of them are found counts as quiet one stall after the next round.
    fn awaits_more_ranks(&mut self, cx: &Context, job: &JobReport, verdict: VerdictName) -> bool {
        let stall = cx.spec.options.stall_warning;
        let (_, until) =
            *self.held_back.get_or_insert((verdict, cx.after(stall.saturating_add(period(stall)))));
        self.look_again.0 = until;
        let may_join = |row: &ActivityRow| matches!(row.doing, Doing::Communicating | Doing::InMpi);
        cx.now < until && job.activities.iter().any(may_join)
    }
}

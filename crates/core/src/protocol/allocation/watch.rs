//! The leader's watch for hangs in MPI's own communication, which PMIx never hears of.
//!
//! Three times in each `pmix.stall-warning`, the leader asks all nodes whether their ranks' message
//! counters move (`Command::Signs`). When some ranks' counters have stood still for that whole time,
//! those ranks are "quiet", and the leader asks what they wait for (`Command::Why`). It prints a
//! deadlock, or a wait for a busy rank, only once.

use std::time::Duration;

use crate::input::Time;
use crate::inspection::hang::{Doing, Sign};
use crate::inspection::report::{self, ActivityRow, JobReport, Report, VerdictName};
use crate::inspection::{Command, Finding, Findings};
use crate::job::{Failure, Level};
use crate::protocol::engine::{Context, Effect, Notice};

const ROUNDS_PER_STALL: u32 = 3;
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);

/// The time between the two samples of a quiet rank.
const SAMPLE_GAP: Duration = Duration::from_secs(1);

/// Ranks that stay quiet are sampled ever more rarely, down to once in this many times
/// `pmix.stall-warning`. Sampling never stops, because a last rank may reach a call that no counter
/// shows, such as `MPI_Finalize`.
const LONGEST_PAUSE: u32 = 16;

#[derive(Default)]
pub struct Watch {
    /// The next command, and when to run it. `None` while one is under way.
    next: Option<(Time, Command)>,
    is_running: bool,
    is_over: bool,
    /// When to sample the same quiet ranks again, and that pause as a multiple of `pmix.stall-warning`.
    resample: (Time, u32),
    /// A verdict that is not reported yet, as more ranks may become part of it, and until when it waits.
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
            self.schedule_next_check(cx);
        }
    }

    pub fn end(&mut self) {
        (self.next, self.is_over) = (None, true);
    }

    fn schedule_next_check(&mut self, cx: &Context) {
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
        if !self.is_over && (is_new || is_old && self.resample.0 <= cx.now) {
            let stall = cx.spec.options.stall_warning;
            let pause = if is_new { 1 } else { (2 * self.resample.1).min(LONGEST_PAUSE) };
            self.resample = (cx.after(stall.saturating_mul(pause)), pause);
            self.next = Some((cx.now, Command::Why { gap: SAMPLE_GAP, quiet_for: Some(stall) }));
        } else if is_old || is_any_silent || has(Sign::Moving) {
            self.schedule_next_check(cx);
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
        self.schedule_next_check(cx);
    }

    /// Whether to hold a verdict back because more ranks may become part of it. It is reported only once,
    /// and its ranks do not all fall quiet in the same round. A rank that is already blocked when the
    /// first are found counts as quiet one `pmix.stall-warning` after the next round.
    fn awaits_more_ranks(&mut self, cx: &Context, job: &JobReport, verdict: VerdictName) -> bool {
        let stall = cx.spec.options.stall_warning;
        let (_, until) =
            *self.held_back.get_or_insert((verdict, cx.after(stall.saturating_add(period(stall)))));
        self.resample.0 = until;
        let may_join = |row: &ActivityRow| matches!(row.doing, Doing::Communicating | Doing::InMpi);
        cx.now < until && job.activities.iter().any(may_join)
    }
}

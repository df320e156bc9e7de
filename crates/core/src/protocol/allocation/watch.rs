//! The leader's watch for hangs in the ranks' own communication, which PMIx never hears of.
//!
//! Three times in each `pmix.stall-warning`, the leader asks for the ranks' progress (`Command::Progress`).
//! It asks only its own node until that has a rank with a communication library, so that other jobs cost
//! no message. When all ranks have stayed in their calls for that whole time, or some have had pending
//! requests and no message, it asks what they wait for (`Command::Why`), and reports the verdict once.

use std::time::Duration;

use crate::input::Time;
use crate::inspection::evidence::{Doing, Progress};
use crate::inspection::report::{self, ActivityRow, JobReport, Report, VerdictName};
use crate::inspection::{Command, Finding, Findings, Record};
use crate::job::{Failure, Level, Options};
use crate::protocol::engine::{Context, Effect, wire};

const ROUNDS_PER_STALL: u32 = 3;
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);

/// The time between the two samples of a quiet rank.
const SAMPLE_GAP: Duration = Duration::from_secs(1);

/// Ranks that stay quiet are sampled ever more rarely, down to once in this many times
/// `pmix.stall-warning`. Sampling never stops, because a last rank may reach a call that no counter
/// shows, such as `MPI_Finalize`.
const LONGEST_PAUSE: u32 = 16;

/// A job that goes on after a stall may stall again in other calls. So many stalls are reported.
const MOST_STALLS: usize = 10;

const UNREADABLE_REQUESTS: &str =
    "pmix.on-deadlock=end cannot end this job, as the requests of its library cannot be read";

#[derive(Default)]
pub struct Watch {
    /// The next command, and when to run it. `None` while one is under way.
    next: Option<(Time, Command)>,
    is_over: bool,
    pub asks_all_nodes: bool,
    stall: Stall,
    /// When to sample the same quiet ranks again, and that pause as a multiple of `pmix.stall-warning`.
    resample: (Time, u32),
    /// A verdict that is not reported yet, as more ranks may become part of it, and until when it waits.
    held_back: Option<(VerdictName, Time)>,
    /// A digest of the calls of each stall that has been reported.
    told_stalls: Vec<u128>,
    has_told_of_deadlock: bool,
    has_told_of_wait: bool,
    has_told_of_refusal: bool,
    has_unreadable_requests: bool,
}

/// Whether the last round has found all live ranks stalled.
#[derive(Clone, Copy, Default, PartialEq)]
enum Stall {
    #[default]
    None,
    New,
    /// The ranks have been asked what they wait for.
    Examined,
}

fn period(stall: Duration) -> Duration {
    (stall / ROUNDS_PER_STALL).max(SHORTEST_PERIOD)
}

/// The setting that switches the watch off, if there is one.
fn switched_off_by(options: &Options) -> Option<&'static str> {
    let by_time = (options.stall_warning == Duration::MAX).then_some("pmix.stall-warning");
    (!options.tracing).then_some("pmix.tracing").or(by_time)
}

fn print(cx: &mut Context, record: Record, text: String) {
    let owner = cx.spec.output_owner(cx.spec.local_ranks().first().unwrap_or(0));
    cx.emit(Effect::Print(owner, text.clone()));
    cx.emit(Effect::Record(record, text));
}

fn warn(cx: &mut Context, level: Level, text: String) {
    cx.log(level, text.clone());
    cx.emit(Effect::Record(Record::Unwatched, text));
}

impl Watch {
    pub fn start(&mut self, cx: &mut Context) {
        if !cx.is_leader() || cx.spec.is_instance() {
            return;
        }
        self.asks_all_nodes = cx.spec.activation.is_on();
        let Options { ends_on_deadlock, ends_on_stall, .. } = cx.spec.options;
        let Some(switch) = switched_off_by(&cx.spec.options) else {
            return self.schedule_next_round(cx);
        };
        for (is_set, option) in [(ends_on_deadlock, "on-deadlock"), (ends_on_stall, "on-stall")] {
            if is_set {
                let text = format!("pmix.{option}=end has no effect, as {switch} is off");
                warn(cx, Level::Warning, text);
            }
        }
    }

    pub fn end(&mut self) {
        (self.next, self.is_over) = (None, true);
    }

    fn schedule_next_round(&mut self, cx: &Context) {
        let quiet_for = cx.spec.options.stall_warning;
        self.next =
            (!self.is_over).then(|| (cx.after(period(quiet_for)), Command::Progress { quiet_for }));
    }

    pub fn take_due(&mut self, now: Time) -> Option<Command> {
        self.next.take_if(|(time, _)| *time <= now).map(|(_, command)| command)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.next.as_ref().map(|&(time, _)| time)
    }

    pub fn on_progress(&mut self, cx: &mut Context, findings: &Findings, is_any_silent: bool) {
        let count = |progress| -> u32 {
            let groups = findings.groups.iter();
            let groups = groups.filter(|((_, it), _)| *it == Finding::Progress(progress));
            groups.map(|(_, group)| group.ranks.len()).sum()
        };
        let has = |progress| count(progress) > 0;
        if !self.asks_all_nodes {
            // The leader's own ranks may all have ended, and then say nothing about the others.
            self.asks_all_nodes = findings.groups.len() > 1 || !has(Progress::NoLibrary);
            if cx.job.nodes.len() > 1 {
                return self.schedule_next_round(cx);
            }
        }
        let (sampled, stalled) = (count(Progress::Sampled), count(Progress::Stalled));
        if sampled > 0 {
            let text = format!("the watch has sampled {sampled} ranks, and {stalled} stand still");
            cx.log(Level::Debug, text);
        }
        let refusal = findings.groups.keys().find_map(|(_, finding)| match finding {
            Finding::Unsampled(cause) => Some(cause),
            _ => None,
        });
        self.tell_of_limits(cx, refusal, has(Progress::UnreadableRequests));
        let may_move = has(Progress::Moving) || has(Progress::NoLibrary) || refusal.is_some();
        self.stall = match self.stall {
            _ if stalled == 0 || may_move || is_any_silent => Stall::None,
            Stall::None => Stall::New,
            Stall::New | Stall::Examined => Stall::Examined,
        };
        let is_new = has(Progress::Quiet { is_new: true }) || self.stall == Stall::New;
        let is_old = has(Progress::Quiet { is_new: false }) || self.stall != Stall::None;
        if !self.is_over && (is_new || is_old && self.resample.0 <= cx.now) {
            let stall = cx.spec.options.stall_warning;
            let pause = if is_new { 1 } else { (2 * self.resample.1).min(LONGEST_PAUSE) };
            self.resample = (cx.after(stall.saturating_mul(pause)), pause);
            self.next = Some((cx.now, Command::Why { gap: SAMPLE_GAP, quiet_for: Some(stall) }));
        } else {
            self.schedule_next_round(cx);
        }
    }

    /// A site may give `pmix.on-deadlock=end` to all jobs. So a healthy job whose requests cannot be read
    /// gets only the entry in its eventlog, and the line comes with the report of a stall.
    fn tell_of_limits(&mut self, cx: &mut Context, refusal: Option<&String>, is_unreadable: bool) {
        if let Some(cause) = refusal
            && !std::mem::replace(&mut self.has_told_of_refusal, true)
        {
            warn(cx, Level::Notice, format!("cannot watch this job for hangs: {cause}"));
        }
        if is_unreadable
            && !std::mem::replace(&mut self.has_unreadable_requests, true)
            && cx.spec.options.ends_on_deadlock
        {
            cx.emit(Effect::Record(Record::Unwatched, UNREADABLE_REQUESTS.into()));
        }
    }

    pub fn on_why(&mut self, cx: &mut Context, report: &Report) {
        let gravest =
            report.jobs.iter().find(|job| job.verdict == report.verdict).filter(|_| !self.is_over);
        self.held_back.take_if(|(verdict, _)| Some(*verdict) != report.verdict);
        match gravest.zip(report.verdict) {
            Some((_, VerdictName::Waiting)) if self.has_told_of_wait => {}
            Some((job, verdict @ (VerdictName::Deadlock | VerdictName::Waiting)))
                if self.awaits_more_ranks(cx, job, verdict) => {}
            Some((job, VerdictName::Deadlock)) => self.report_deadlock(cx, job),
            Some((_, VerdictName::Stalled)) if self.stall != Stall::None => {
                self.report_stall(cx, report)
            }
            Some((job, VerdictName::Waiting)) => {
                self.has_told_of_wait = true;
                let advice =
                    "  This may be harmless. A longer pmix.stall-warning, or off, silences it.";
                print(cx, Record::Waiting, report::as_alert(job) + advice);
            }
            Some((_, VerdictName::Healthy | VerdictName::Unknown | VerdictName::Stalled))
            | None => {
                let summary = gravest.and_then(|job| job.summary.as_deref());
                cx.log(Level::Debug, format!("the watch finds: {}", summary.unwrap_or("nothing")));
            }
        }
        self.schedule_next_round(cx);
    }

    fn report_deadlock(&mut self, cx: &mut Context, job: &JobReport) {
        let Options { ends_on_deadlock, ends_on_stall, .. } = cx.spec.options;
        let has_ended_rank = job.activities.iter().any(|row| row.doing == Doing::Ended);
        let is_stalled_too =
            job.activities.iter().all(|row| row.doing == Doing::Ended || row.doing.stands_still());
        let cause = if ends_on_deadlock {
            Some("the job is in a deadlock, and pmix.on-deadlock is end")
        } else if ends_on_stall && is_stalled_too {
            Some("the job is in a deadlock, and pmix.on-stall is end")
        } else {
            let ends = cx.spec.rules.spares_survivors && has_ended_rank && cx.activation.is_on();
            ends.then_some("the remaining ranks wait for one that has ended")
        };
        if !std::mem::replace(&mut self.has_told_of_deadlock, true) {
            let advice = "  The job is left running; pmix.on-deadlock=end would end it.";
            print(cx, Record::Deadlock, report::as_alert(job) + cause.map_or(advice, |_| ""));
        }
        // With `pmix.on-stall=end` the watch goes on, until the other ranks have come to stand still too.
        if cause.is_some() || !ends_on_stall {
            self.end();
        }
        cause.into_iter().for_each(|cause| cx.emit(Effect::Terminate(Failure::new(cause))));
    }

    fn report_stall(&mut self, cx: &mut Context, report: &Report) {
        let stalled = || report.jobs.iter().filter(|job| job.verdict == report.verdict);
        let rows = || stalled().flat_map(|job| &job.activities);
        let mut calls: Vec<_> = rows().map(|row| (&row.call, &row.place)).collect();
        calls.sort();
        calls.dedup();
        let digest = wire::digest(&calls);
        let unseen = report.jobs.iter().find(|job| job.verdict.is_none());
        let doubt = match unseen {
            Some(other) => Some(format!("They may be waiting for job {}", other.namespace)),
            None => rows().any(|row| row.doing == Doing::SeemsStalled).then(|| {
                "These calls may be returning in a tight loop, which cannot be checked without hardware breakpoints \
                 (see kernel.perf_event_paranoid)".into()
            }),
        };
        let ends = cx.spec.options.ends_on_stall && doubt.is_none();
        if !ends && (self.told_stalls.contains(&digest) || self.told_stalls.len() == MOST_STALLS) {
            return;
        }
        let mut text: String = stalled().map(report::as_alert).collect();
        if cx.spec.options.ends_on_deadlock
            && self.has_unreadable_requests
            && self.told_stalls.is_empty()
            && !ends
        {
            text += &format!("  {UNREADABLE_REQUESTS}.\n");
        }
        text += &match doubt {
            Some(doubt) => format!("  {doubt}, so the job is left running."),
            None if ends => String::new(),
            None => "  The job is left running; pmix.on-stall=end would end it.".into(),
        };
        self.told_stalls.push(digest);
        print(cx, Record::Stalled, text);
        if ends {
            self.end();
            cx.emit(Effect::Terminate(Failure::new(
                "the job has stalled, and pmix.on-stall is end",
            )));
        }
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

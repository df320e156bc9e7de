//! What the leader prints as a time limit comes: mpirun's `--timeout`, or the host's own.
//!
//! The host kills the ranks at its limit, so their stacks are sampled a little before. They are printed
//! at the last moment, as a job that ends in time is to get no report.

use std::time::Duration;

use crate::input::Time;
use crate::inspection::{Command, Record, StackOptions};
use crate::job::{Failure, Level, TimeLimit};
use crate::protocol::engine::deadlines::earliest;
use crate::protocol::engine::{Context, Effect};

/// How long before the host's limit the stacks are sampled, and how long before it they are printed. Both
/// shrink if little time is left.
const SAMPLING_LEAD: Duration = Duration::from_secs(10);
const PRINTING_LEAD: Duration = Duration::from_secs(1);

/// What mpirun exits with after its `--timeout`.
const TIMED_OUT: u8 = 241;

#[derive(Default)]
pub struct TimeLimits {
    /// The commands that make the report, and when to run them.
    due: Option<(Time, Vec<Command>)>,
    /// How many of those commands are under way.
    unanswered: usize,
    /// The lines of the report, which wait for `print_at`.
    lines: Vec<String>,
    print_at: Time,
    /// At mpirun's limit, the job ends once all has been printed.
    failure: Option<Failure>,
}

fn stacks(only_communicating: bool) -> Command {
    Command::Stacks(StackOptions { only_communicating, ..StackOptions::default() })
}

impl TimeLimits {
    pub fn new(cx: &Context) -> Self {
        let Some(TimeLimit { after, prints_states, prints_stacks }) =
            cx.spec.rules.time_limit.filter(|_| cx.is_leader())
        else {
            return Self::default();
        };
        let states = prints_states.then_some(Command::Ps { ranks: None });
        let note = format!("the job has reached its time limit of {} s", after.as_secs_f64());
        Self {
            due: Some((
                after,
                states.into_iter().chain(prints_stacks.then(|| stacks(false))).collect(),
            )),
            failure: Some(Failure { status: TIMED_OUT, note }),
            ..Self::default()
        }
    }

    /// Plans the report for the host's time limit, unless mpirun's comes first. The host's limit may
    /// change while the job runs, so this replaces any earlier plan.
    pub fn on_time_left(&mut self, cx: &Context, left: Option<Duration>) {
        let is_later =
            |left| cx.spec.rules.time_limit.is_some_and(|limit| limit.after <= cx.after(left));
        if !cx.is_leader() || self.unanswered > 0 && self.failure.is_some() {
            return;
        }
        *self = Self { unanswered: self.unanswered, print_at: Time::MAX, ..Self::new(cx) };
        let is_asked = cx.spec.options.stacks || cx.spec.activation.is_on();
        let may_sample = cx.spec.options.tracing && (is_asked || !cx.spec.is_instance());
        match left.filter(|&left| !is_later(left) && may_sample) {
            Some(left) => {
                let sample_at = cx.after(left - SAMPLING_LEAD.min(left / 3));
                let last_moment = cx.after(left - PRINTING_LEAD.min(left / 10));
                self.print_at = if cx.spec.options.stacks { sample_at } else { last_moment };
                (self.due, self.failure) = (Some((sample_at, vec![stacks(!is_asked)])), None);
            }
            None if self.failure.is_some() => self.print_at = Time::ZERO,
            None => {}
        }
    }

    pub fn cancel(&mut self) {
        *self = Self { print_at: Time::MAX, ..Self::default() };
    }

    pub fn take_due(&mut self, now: Time) -> Vec<Command> {
        let commands = self
            .due
            .take_if(|(time, _)| *time <= now)
            .map(|(_, commands)| commands)
            .unwrap_or_default();
        self.unanswered += commands.len();
        commands
    }

    /// `text` is `None` if no rank is to be shown.
    pub fn on_answer(&mut self, text: Option<String>) {
        self.unanswered = self.unanswered.saturating_sub(1);
        if let Some(text) = text {
            self.lines.push("the ranks as the time limit comes:".into());
            self.lines.extend(text.lines().map(str::to_owned));
        }
    }

    /// Prints what is due. Returns the failure that is then to end the job.
    pub fn print_if_due(&mut self, cx: &mut Context) -> Option<Failure> {
        if self.print_at <= cx.now && !self.lines.is_empty() {
            cx.emit(Effect::Record(Record::TimeLimit, self.lines.join("\n")));
            self.lines.drain(..).for_each(|line| cx.log(Level::Warning, line));
        }
        self.failure.take_if(|_| self.due.is_none() && self.unanswered == 0)
    }

    pub fn deadline(&self) -> Option<Time> {
        let printing =
            (!self.lines.is_empty() && self.print_at < Time::MAX).then_some(self.print_at);
        earliest([self.due.as_ref().map(|&(time, _)| time), printing])
    }
}

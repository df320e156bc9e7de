//! The timers of one feature.

use std::collections::{BTreeMap, BTreeSet};

use crate::input::Time;

/// Timers, named by values of `T`. Setting a timer again replaces its earlier deadline.
pub struct Deadlines<T> {
    by_time: BTreeSet<(Time, T)>,
    by_timer: BTreeMap<T, Time>,
}

impl<T> Default for Deadlines<T> {
    fn default() -> Self {
        Self { by_time: BTreeSet::new(), by_timer: BTreeMap::new() }
    }
}

impl<T: Copy + Ord> Deadlines<T> {
    /// A `time` of `Time::MAX` means never, and only cancels the timer.
    pub fn set(&mut self, timer: T, time: Time) {
        self.cancel(timer);
        if time < Time::MAX {
            self.by_time.insert((time, timer));
            self.by_timer.insert(timer, time);
        }
    }

    pub fn set_unless_sooner(&mut self, timer: T, time: Time) {
        if self.time_of(timer).is_none_or(|planned| time < planned) {
            self.set(timer, time);
        }
    }

    pub fn cancel(&mut self, timer: T) {
        if let Some(time) = self.by_timer.remove(&timer) {
            self.by_time.remove(&(time, timer));
        }
    }

    pub fn time_of(&self, timer: T) -> Option<Time> {
        self.by_timer.get(&timer).copied()
    }

    pub fn next(&self) -> Option<Time> {
        self.by_time.first().map(|&(time, _)| time)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<T> {
        let &(_, timer) = self.by_time.first().filter(|&&(time, _)| time <= now)?;
        self.cancel(timer);
        Some(timer)
    }
}

pub fn earliest<const N: usize>(times: [Option<Time>; N]) -> Option<Time> {
    times.into_iter().flatten().min()
}

//! The reports that a job makes unasked, as entries of its eventlog.

/// The names are promised to workflows in docs/debugging.md.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Record {
    Deadlock,
    Stalled,
    /// Ranks wait for one that is busy, or that has not come to a PMIx collective.
    Waiting,
    /// The watch cannot do all that the job's options ask.
    Unwatched,
    TimeLimit,
}

impl Record {
    pub fn event_name(self) -> &'static str {
        match self {
            Self::Deadlock => "pmix.deadlock",
            Self::Stalled => "pmix.stalled",
            Self::Waiting => "pmix.waiting",
            Self::Unwatched => "pmix.unwatched",
            Self::TimeLimit => "pmix.time-limit",
        }
    }
}

//! The lines about ranks' events, of which a flood must not fill the job's output.

use crate::job::Level;

/// The most events that a node logs.
const MAX_LINES: u32 = 10;

#[derive(Default)]
pub struct EventLog {
    lines: u32,
}

impl EventLog {
    /// What to log for an event.
    pub fn entry(&mut self, line: String, host: &str) -> (Level, String) {
        self.lines = self.lines.saturating_add(1);
        if self.lines < MAX_LINES {
            (Level::Notice, line)
        } else if self.lines == MAX_LINES {
            (
                Level::Notice,
                format!("{line} (further events on {host} are logged only with -o verbose)"),
            )
        } else {
            (Level::Debug, line)
        }
    }
}

//! Logs the events that ranks raise, with a limit, so that a flood cannot fill the job's output.

use crate::job::Level;
use crate::protocol::engine::Context;

/// The most events that a node logs.
const MAX_LINES: u32 = 10;

#[derive(Default)]
pub struct EventLog {
    lines: u32,
}

impl EventLog {
    pub fn log(&mut self, cx: &mut Context, mut line: String) {
        self.lines = self.lines.saturating_add(1);
        if self.lines == MAX_LINES {
            line +=
                &format!(" (further events on {} are logged only with -o verbose)", cx.spec.host());
        }
        cx.log(if self.lines <= MAX_LINES { Level::Notice } else { Level::Debug }, line);
    }
}

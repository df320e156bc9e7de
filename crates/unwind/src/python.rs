//! The frames of a Python script, which py-spy reads from the process's memory.

use anyhow::Result;
use flux_pmix_core::inspection::Frame;
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy};

use crate::memory::printable;

/// py-spy reads all threads at once, and may trip over one that runs.
const ATTEMPTS: usize = 3;

pub struct Interpreter(PythonSpy);

impl Interpreter {
    /// `None` if py-spy does not know this version of Python, or may not read the process, as under Yama.
    pub fn of(pid: i32) -> Option<Self> {
        let config = Config {
            blocking: LockingStrategy::NonBlocking,
            full_filenames: true,
            ..Config::default()
        };
        PythonSpy::new(pid, &config).ok().map(Self)
    }

    /// The frames of a thread that does not run now, the outermost first. Before 3.11, Python does not
    /// record the kernel's id of a thread, so only the main thread is found, as the last one.
    pub fn frames_of(&mut self, thread: i32) -> Result<Vec<Frame>> {
        let mut traces = self.0.get_stack_traces();
        for _ in 1..ATTEMPTS {
            traces = traces.or_else(|_| self.0.get_stack_traces());
        }
        let traces = traces?;
        let known = traces.iter().find(|trace| trace.os_thread_id == Some(thread as u64));
        let frames = known
            .or(traces.last().filter(|_| thread == self.0.pid))
            .into_iter()
            .flat_map(|trace| trace.frames.iter().rev());
        let frame = |it: &py_spy::Frame| Frame {
            function: printable(&it.name),
            file: Some(printable(&it.filename)),
            line: it.line.try_into().ok(),
        };
        Ok(frames.map(frame).collect())
    }
}

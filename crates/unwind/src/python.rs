//! The frames of a Python script, which py-spy reads without stopping anything.

use flux_pmix_core::inspection::Frame;
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};

use crate::memory::printable;

#[derive(Default)]
pub struct Script(Vec<StackTrace>);

impl Script {
    /// Reads the Python frames of all threads. There are none if py-spy does not know this version of
    /// Python, or may not read the process, as under Yama.
    pub fn of(pid: i32) -> Self {
        let config = Config {
            blocking: LockingStrategy::NonBlocking,
            full_filenames: true,
            ..Config::default()
        };
        Self(
            PythonSpy::new(pid, &config)
                .and_then(|mut spy| spy.get_stack_traces())
                .unwrap_or_default(),
        )
    }

    /// A thread's frames, the outermost first. Before 3.11, Python does not record the kernel's id of a
    /// thread, so only the main thread is found, as the last one.
    pub fn frames_of(&self, pid: i32, thread: i32) -> Vec<Frame> {
        let known = self.0.iter().find(|trace| trace.os_thread_id == Some(thread as u64));
        let frames = known
            .or(self.0.last().filter(|_| thread == pid))
            .into_iter()
            .flat_map(|trace| trace.frames.iter().rev());
        let frame = |it: &py_spy::Frame| Frame {
            function: printable(&it.name),
            file: Some(printable(&it.filename)),
            line: it.line.try_into().ok(),
        };
        frames.map(frame).collect()
    }
}

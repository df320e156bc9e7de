//! A process that is open for sampling.

use std::fs::File;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::helper::Helper;
use crate::members::Member;
use crate::memory::{self, Obstacle};
use crate::processes::threads_of;
use crate::questions::Question;
use crate::snapshot::{self, Snapshot};
use crate::usage::Usage;

/// How long a thread may be kept stopped for its Python frames.
const SCRIPT_LIMIT: Duration = Duration::from_secs(1);

pub struct Target<'a> {
    pub helper: &'a mut Helper,
    pub pid: i32,
    memory: File,
    /// Whether snapshots are to have Python's frames too.
    reads_script: bool,
}

impl<'a> Target<'a> {
    pub fn open(member: &Member, helper: &'a mut Helper, with_script: bool) -> Result<Self> {
        let (pid, memory) = (member.pid, memory::open(member.pid)?);
        if member.libraries.is_under_valgrind {
            bail!(Obstacle(
                "it runs under valgrind, which hides its stack; ask it with vgdb".into()
            ));
        }
        helper.give(&Question::Open { pid }, &memory)?;
        let reads_script = with_script
            && member.libraries.has_python
            && helper.ask::<bool>(&Question::FindInterpreter)?;
        Ok(Self { helper, pid, memory, reads_script })
    }

    /// All threads but the main one, each with its usage.
    pub fn other_threads(&self) -> Vec<(i32, Usage)> {
        let others = threads_of(self.pid).into_iter().filter(|&thread| thread != self.pid);
        others.filter_map(|thread| Some((thread, Usage::of(self.pid, thread)?))).collect()
    }

    /// If the thread cannot be stopped for its Python frames, the snapshot lacks them.
    pub fn snapshot(&mut self, thread: i32, earlier: Option<Usage>) -> Result<Snapshot> {
        let Self { pid, ref memory, ref mut helper, reads_script } = *self;
        helper.time_left()?;
        let mut read = || helper.ask_within(SCRIPT_LIMIT, &Question::Script { thread }, None).ok();
        let whole =
            reads_script.then(|| snapshot::take(pid, thread, memory, earlier, Some(&mut read)));
        whole
            .and_then(Result::ok)
            .map_or_else(|| snapshot::take(pid, thread, memory, earlier, None), Ok)
    }
}

//! One look at a process: as many samples as it takes to say what it is doing now.

use anyhow::Result;
use flux_pmix_core::inspection::evidence::Doing;
use flux_pmix_core::job::Rank;

use crate::memory::HAS_ENDED;
use crate::perf_event::HAS_BREAKPOINTS;
use crate::questions::{Question, Sample};
use crate::target::Target;
use crate::usage::Usage;

/// How often a process is sampled that is in a call which waits.
const MOST_SAMPLES: usize = 8;

/// A process polls if so many of so many samples find it in a call such as `MPI_Test`. A bare loop in Python
/// is there half of the time, and a program that tests now and then as it computes far less.
const POLLS_NEEDED: usize = 5;
const MOST_SAMPLES_OF_POLLS: usize = 20;

/// What is wanted beyond where a process is.
#[derive(Clone, Copy, Default)]
pub struct Detail {
    /// As in `Question::Sample`.
    pub identity: Option<(Rank, u32)>,
    pub with_place: bool,
    /// Whether a first sample outside any call is too little to rule out that it polls.
    pub may_poll: bool,
}

pub struct Look {
    pub sample: Sample,
    pub threads: Vec<ThreadState>,
    /// Whether all samples have found it at the same place.
    pub is_steady: bool,
}

#[derive(Clone, Copy)]
pub struct ThreadState {
    pub id: i32,
    pub usage: Usage,
    pub is_asleep: bool,
}

impl Look {
    /// `earlier` is a previous reading of the main thread's usage.
    pub fn at(target: &mut Target, earlier: Option<Usage>, detail: Detail) -> Result<Self> {
        let mut looks = vec![Self::once(target, earlier, detail)?];
        while wants_more(&looks, detail) {
            looks.push(Self::once(target, earlier, detail)?);
        }
        let count = |doing| looks.iter().filter(|look| look.doing() == doing).count();
        let polls = count(Doing::Polling) >= POLLS_NEEDED;
        let copies_of =
            |look: &Self| looks.iter().filter(|it| it.digests() == look.digests()).count();
        // The program's own code in any sample rules out that the process is blocked.
        let telling = |look: &Self| match look.doing() {
            Doing::InCallback => (5, 0),
            Doing::Polling if polls => (4, copies_of(look)),
            Doing::OutsideMpi => (3, 0),
            Doing::Blocked | Doing::Finalizing => (2, 0),
            _ => (1, 0),
        };
        let best = (0..looks.len()).max_by_key(|&index| telling(&looks[index])).unwrap_or(0);
        let is_steady = match polls {
            true => count(Doing::Polling) + count(Doing::OutsideMpi) == looks.len(),
            false => looks.iter().all(|it| it.sample.path_digest == looks[best].sample.path_digest),
        };
        Ok(Self { is_steady, ..looks.swap_remove(best) })
    }

    /// A main thread that runs outside any call says enough, so the others are then left alone.
    fn once(target: &mut Target, earlier: Option<Usage>, detail: Detail) -> Result<Self> {
        let (pid, Detail { identity, with_place, .. }) = (target.pid, detail);
        let mut snapshots = vec![target.snapshot(pid, earlier)?];
        let ask = |target: &mut Target, threads| {
            target.helper.ask::<Sample>(&Question::Sample { threads, identity, with_place })
        };
        let mut sample = ask(target, snapshots.clone())?;
        if snapshots[0].is_asleep() || !sample.calls.is_empty() {
            for (thread, usage) in target.other_threads() {
                match target.snapshot(thread, Some(usage)) {
                    Err(error) if error.to_string() == HAS_ENDED => {}
                    snapshot => snapshots.push(snapshot?),
                }
            }
        }
        let threads = snapshots.iter().filter_map(|it| {
            Some(ThreadState {
                id: it.thread,
                usage: Usage::of(pid, it.thread)?,
                is_asleep: it.is_asleep(),
            })
        });
        let threads = threads.collect();
        if snapshots.len() > 1 {
            sample = ask(target, snapshots)?;
        }
        Ok(Self { sample, threads, is_steady: true })
    }

    pub fn doing(&self) -> Doing {
        self.sample.activity.doing
    }

    fn digests(&self) -> (u64, u64) {
        (self.sample.path_digest, self.sample.frames_digest)
    }

    pub fn thread(&self, id: i32) -> Option<&ThreadState> {
        self.threads.iter().find(|thread| thread.id == id)
    }

    fn is_running(&self) -> bool {
        self.threads.first().is_some_and(|main| !main.is_asleep)
    }
}

fn wants_more(looks: &[Look], detail: Detail) -> bool {
    let count = |doing| looks.iter().filter(|look| look.doing() == doing).count();
    let (Some(last), polls) = (looks.last(), count(Doing::Polling)) else { return false };
    let may_turn_out_to_poll = polls < POLLS_NEEDED && looks.len() < MOST_SAMPLES_OF_POLLS;
    match last.doing() {
        Doing::Polling => may_turn_out_to_poll,
        // A loop that polls is found between its calls too.
        Doing::OutsideMpi if polls > 0 => may_turn_out_to_poll,
        _ if looks.len() >= MOST_SAMPLES => false,
        Doing::OutsideMpi => last.is_running() && detail.may_poll,
        // Only a sample within the library's loop of progress can show that a call is blocked. And without
        // a breakpoint, more samples are the best chance to see a call return.
        Doing::InMpi => last.is_running() && (detail.identity.is_some() || !*HAS_BREAKPOINTS),
        _ => false,
    }
}

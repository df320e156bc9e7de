//! What a node remembers of its ranks' processes from one round of the watch to the next.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use flux_pmix_core::inspection::SAMPLING_LIMIT;

use crate::helper::Helper;
use crate::look::{Detail, Look};
use crate::members::{Member, Scanner};
use crate::memory;
use crate::questions::{Counters, Question};
use crate::stay::{Change, Stay};
use crate::target::Target;
use crate::usage::Usage;

/// One command samples at a time, as a thread can have only one tracer.
static SAMPLER: Mutex<Option<Sampler>> = Mutex::new(None);

pub struct Sampler {
    pub helper: Helper,
    pub scanner: Scanner,
    /// The members of each rank, by the pid of the rank's own process.
    pub ranks: BTreeMap<i32, Vec<Tracked>>,
    /// The rank that was last seen to move. The watch looks at it first, and at no other while it moves.
    pub sentinel: i32,
}

pub struct Tracked {
    pub member: Member,
    pub counters: Counters,
    /// When the counters were first seen to have this value.
    pub quiet_since: Instant,
    /// Whether its requests have been matched to its stack since then.
    pub has_been_examined: bool,
    /// `None` unless it has been looked at in the last round.
    pub stay: Option<Stay>,
    /// The main thread's usage, and a hash of the base of its stack, when they were last read.
    pub usage: Option<Usage>,
    pub stack_digest: Option<u64>,
}

/// Runs `work` with this process's sampler, for [`SAMPLING_LIMIT`] from now at most.
pub fn with_sampler(helper_program: Result<PathBuf>, work: impl FnOnce(&mut Sampler)) {
    let deadline = Instant::now() + SAMPLING_LIMIT;
    let mut sampler = SAMPLER.lock().unwrap_or_else(PoisonError::into_inner);
    let sampler = sampler.get_or_insert_with(|| Sampler {
        helper: Helper::new(Err(anyhow!("there is no helper")), SAMPLING_LIMIT),
        scanner: Scanner::default(),
        ranks: BTreeMap::new(),
        sentinel: 0,
    });
    (sampler.helper.program, sampler.helper.deadline) = (helper_program, deadline);
    work(sampler)
}

impl Sampler {
    /// Finds a rank's members anew. Returns whether the kernel hides the libraries of any of its processes.
    pub fn rescan(&mut self, rank_pid: i32) -> bool {
        let family = self.scanner.family_of(rank_pid);
        let mut known = self.ranks.remove(&rank_pid).unwrap_or_default();
        let tracked = family.members.into_iter().map(|member| {
            let is_it = |it: &mut Tracked| {
                (it.member.pid, it.member.started) == (member.pid, member.started)
            };
            let old = known.extract_if(.., is_it).next();
            match old {
                Some(old) if old.member.libraries == member.libraries => Tracked { member, ..old },
                _ => Tracked::new(member),
            }
        });
        self.ranks.insert(rank_pid, tracked.collect());
        family.is_hidden
    }

    /// Reads the counters of all members that may have some. No process is stopped for that.
    pub fn read_counters(&mut self) -> Result<()> {
        let members = self.ranks.values().flatten();
        let readable = members.filter(|tracked| tracked.counters != Counters::Unreadable);
        let pids: Vec<_> = readable.map(|tracked| tracked.member.pid).collect();
        if pids.is_empty() {
            return Ok(());
        }
        let question = Question::Counters { pids: pids.clone() };
        let mut answers: Vec<Option<Counters>> = self.helper.ask(&question)?;
        if answers.contains(&None) {
            self.follow(
                pids.iter().zip(&answers).filter(|(_, it)| it.is_none()).map(|(&pid, _)| pid),
            )?;
            answers = self.helper.ask(&question)?;
        }
        let answers: BTreeMap<_, _> = pids.into_iter().zip(answers).collect();
        for members in self.ranks.values_mut() {
            members.retain_mut(|tracked| match answers.get(&tracked.member.pid) {
                Some(&Some(counters)) => {
                    tracked.note(counters);
                    true
                }
                answer => answer.is_none(),
            });
        }
        Ok(())
    }

    /// Gives the helper the memory of those processes that are still the members that we know.
    fn follow(&mut self, pids: impl Iterator<Item = i32>) -> Result<()> {
        for pid in pids {
            let mut members = self.ranks.values().flatten().map(|tracked| &tracked.member);
            let is_member = members.find(|member| member.pid == pid).is_some_and(Member::is_alive);
            match memory::open(pid) {
                Ok(memory) if is_member => _ = self.helper.give(&Question::Follow { pid }, &memory),
                Err(error) if is_member && error.is::<memory::Obstacle>() => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

impl Tracked {
    fn new(member: Member) -> Self {
        let may_have_counters =
            member.libraries.has_open_mpi && !member.libraries.is_under_valgrind;
        Self {
            member,
            counters: if may_have_counters { Counters::Changing } else { Counters::Unreadable },
            quiet_since: Instant::now(),
            has_been_examined: false,
            stay: None,
            usage: None,
            stack_digest: None,
        }
    }

    fn note(&mut self, counters: Counters) {
        if std::mem::replace(&mut self.counters, counters) != counters {
            (self.quiet_since, self.has_been_examined) = (Instant::now(), false);
        }
    }

    pub fn has_counters(&self) -> bool {
        matches!(self.counters, Counters::Read { .. })
    }

    /// Whether its counters show that no message has moved for `time`.
    pub fn is_quiet_for(&self, time: Duration) -> bool {
        self.has_counters() && self.quiet_since.elapsed() >= time
    }

    pub fn is_stalled_for(&self, time: Duration) -> bool {
        self.stay.as_ref().and_then(|stay| stay.stalled_for(time)).is_some()
            && (!self.has_counters() || self.is_quiet_for(time))
    }

    pub fn look(&mut self, helper: &mut Helper, detail: Detail) -> Result<Change> {
        let (stay, pid) = (self.stay.take(), self.member.pid);
        let mut target = Target::open(&self.member, helper, detail.with_place)?;
        let look = Look::at(&mut target, self.usage, detail)?;
        self.usage = Usage::of(pid, pid);
        Ok(match stay {
            Some(stay) => self.stay.insert(stay).update(look),
            None => {
                self.stay = Some(Stay::begin(pid, look));
                Change::Unknown
            }
        })
    }
}

//! What this node's ranks have been waiting for a while.
//!
//! The node polls libpmix only while some rank waits, so a job that computes is never disturbed.

use std::collections::BTreeMap;
use std::time::Duration;

use super::exits::{Phase, RankExit};
use super::local_ranks::LocalRanks;
use super::messages::{HealthMessage, WaitGroup};
use super::stall_warning;
use super::uplink::Uplink;
use crate::exchange::{Awaited, Collective, Kind, Stage, Wait};
use crate::input::Time;
use crate::inspection::{LocalRank, RankState};
use crate::job::{Failure, Namespace, Rank};
use crate::protocol::engine::{Context, Deadlines, Effect};
use crate::protocol::job::collective::{Collectives, Key, key_of};

/// The time between two polls. Shorter waits are not reported.
pub const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// If the leader has not gathered a wait this long after `pmix.stall-warning`, a node on the way up may
/// be stuck, and `WaitsChanged` goes straight to the leader.
const GATHER_OVERDUE: Duration = Duration::from_secs(10);

/// How long libpmix and the protocol get to end the waits for a job that has ended on this node.
const ENDED_JOB_PATIENCE: Duration = Duration::from_secs(3);

/// The key under which all gets are one group.
const GETS: Key = 0;

#[derive(Default)]
pub struct LocalWaits {
    polling: bool,
    latest: WaitSample,
    /// The sample that the leader has last gathered.
    gathered: WaitSample,
    /// The collectives that the leader says have lost a member, each with that rank.
    lacking: BTreeMap<Key, Rank>,
    timers: Deadlines<Timer>,
}

#[derive(Clone, Default)]
struct WaitSample {
    groups: BTreeMap<Key, WaitGroup>,
    at: Time,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Poll,
    GatherOverdue,
    JobEnded(Namespace),
}

impl LocalWaits {
    pub fn keep_polling(&mut self, cx: &Context) {
        if !std::mem::replace(&mut self.polling, true) {
            self.timers.set(Timer::Poll, cx.after(POLL_INTERVAL));
        }
    }

    /// Sets a timer to fail this job if its ranks go on waiting for `job`, which has ended. libpmix never
    /// ends a wait for a local rank that has not connected, or has committed nothing.
    pub fn on_local_job_ended(&mut self, cx: &Context, job: Namespace) {
        if self.polling {
            self.timers.set(Timer::JobEnded(job), cx.after(ENDED_JOB_PATIENCE));
        }
    }

    fn fail_if_waiting_for(&self, cx: &mut Context, job: Namespace) {
        let is_stuck =
            |group: &&WaitGroup| group.other_jobs.contains(&job) && group.age > 2 * POLL_INTERVAL;
        if let Some(WaitGroup { kind, waiting, .. }) = self.latest.groups.values().find(is_stuck) {
            let kind = kind.as_ref().map_or("a get".to_owned(), Kind::to_string);
            let note = format!(
                "rank {waiting} waits in {kind} with the spawned job {job}, which has ended"
            );
            cx.tell_leader(HealthMessage::Fail { failure: Failure::new(note) });
        }
    }

    /// The leader says that a member of a collective is gone. That rank may have left after the
    /// collective completed, with `Down` still on its way here. So this node tries to withdraw, which
    /// succeeds only if the collective had not completed. If it has not entered yet, the next poll
    /// decides.
    pub fn on_member_gone(
        &mut self,
        cx: &mut Context,
        collectives: &mut Collectives,
        key: Key,
        gone: Rank,
    ) {
        if !collectives.give_up(cx, key, gone) && self.latest.groups.contains_key(&key) {
            self.lacking.insert(key, gone);
        }
    }

    pub fn on_waits(
        &mut self,
        cx: &mut Context,
        collectives: &Collectives,
        ranks: &LocalRanks,
        uplink: &mut Uplink,
        waits: Vec<Wait>,
    ) {
        self.polling = false;
        if !waits.is_empty() || collectives.entered().next().is_some() {
            self.keep_polling(cx);
        }
        self.latest = WaitSample::new(cx, collectives, waits);
        let local = cx.job.ranks_at(cx.me.broker());

        // libpmix waits without end for the data of a local rank that never connected.
        let fault_tolerant = cx.job.fault_tolerant;
        let is_hopeless = |exit: &RankExit| {
            exit.phase == Phase::BeforeInit || !exit.is_clean() && !fault_tolerant
        };
        if let Some(gets) = self.latest.groups.get(&GETS)
            && let Some(target) = gets
                .members
                .intersection(&local)
                .iter()
                .find(|&rank| ranks.exit_of(rank).is_some_and(is_hopeless))
        {
            ranks.report_needed(cx, target);
        }
        // While a local member has not arrived, a collective cannot have completed.
        for (key, gone) in std::mem::take(&mut self.lacking) {
            if let Some(group) = self.latest.groups.get(&key)
                && !group.members.intersection(&local).without(&group.waiting).is_empty()
            {
                ranks.report_needed(cx, gone);
            }
        }

        if self.latest.groups.is_empty() {
            self.timers.cancel(Timer::GatherOverdue);
        }
        if !self.latest.shows_the_same_as(&self.gathered) {
            uplink.announce_waits(cx);
            if !self.latest.groups.is_empty() {
                let overdue =
                    cx.after(cx.spec.options.stall_warning.saturating_add(GATHER_OVERDUE));
                self.timers.set_unless_sooner(Timer::GatherOverdue, overdue);
            }
        }
    }

    /// Adds what a running rank waits for.
    pub fn describe(&self, cx: &Context, now: Time, rank: &mut LocalRank) {
        let mut groups = self.latest.groups.iter();
        if rank.state == RankState::Running
            && let Some((&key, group)) =
                groups.find(|(_, group)| group.waiting.contains(rank.proc.rank))
        {
            rank.state = RankState::Waiting {
                call: stall_warning::subject(group).to_owned(),
                key,
                is_start_up: group.stage == Some(Stage::StartUp),
                is_get: group.kind.is_none(),
            };
            rank.group.needs = group.members.without(&cx.dead);
            rank.group.needs_jobs = group.other_jobs.iter().copied().collect();
            rank.group.longest_wait = group.age + now.saturating_sub(self.latest.at);
        }
    }

    /// This node's answer to the leader's gather.
    pub fn on_gather(&mut self, cx: &Context) -> BTreeMap<Key, WaitGroup> {
        self.timers.cancel(Timer::GatherOverdue);
        self.gathered = self.latest.clone();
        let mut groups = self.latest.groups.clone();
        for group in groups.values_mut() {
            group.age += cx.now - self.latest.at;
        }
        groups
    }

    pub fn on_timers(&mut self, cx: &mut Context) {
        while let Some(timer) = self.timers.pop_due(cx.now) {
            match timer {
                Timer::Poll => cx.emit(Effect::ReadWaits(cx.job.name)),
                Timer::GatherOverdue => cx.tell_leader(HealthMessage::WaitsChanged {}),
                Timer::JobEnded(job) => self.fail_if_waiting_for(cx, job),
            }
        }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn is_idle(&self) -> bool {
        self.latest.groups.is_empty() && self.lacking.is_empty()
    }
}

impl WaitSample {
    fn new(cx: &Context, collectives: &Collectives, waits: Vec<Wait>) -> Self {
        let mut sample = Self { groups: BTreeMap::new(), at: cx.now };
        for Wait { rank, age, what } in waits.into_iter().filter(|wait| wait.age >= POLL_INTERVAL) {
            let group = match what {
                Awaited::Collective(what) => sample.group_of(cx, &what),
                Awaited::Stage(stage, what) => {
                    let group = sample.group_of(cx, &what);
                    group.stage = Some(stage);
                    group
                }
                Awaited::Get(target)
                    if target.job == cx.job.name && target.rank < cx.job.size() =>
                {
                    let group = sample.groups.entry(GETS).or_default();
                    group.members.insert(target.rank);
                    group
                }
                Awaited::Get(target) if target.job == cx.job.name => continue,
                Awaited::Get(target) => {
                    let group = sample.groups.entry(GETS).or_default();
                    if !group.other_jobs.contains(&target.job) {
                        group.other_jobs.push(target.job);
                    }
                    group
                }
            };
            group.waiting.insert(rank);
            group.age = group.age.max(age);
        }
        // Add the collectives that have made an upcall. Without the hook on libpmix's sockets, no other
        // waits are known.
        for (what, since) in
            collectives.entered().filter(|(_, since)| cx.now - *since >= POLL_INTERVAL)
        {
            let group = sample.group_of(cx, what);
            group.waiting = group.members.intersection(&cx.job.ranks_at(cx.me.broker()));
            group.age = group.age.max(cx.now - since);
        }
        sample
    }

    fn group_of(&mut self, cx: &Context, what: &Collective) -> &mut WaitGroup {
        self.groups.entry(key_of(what)).or_insert_with(|| WaitGroup {
            kind: Some(what.kind.clone()),
            members: what.members.ranks_of(cx.job.name, cx.job.size()),
            other_jobs: what.members.jobs().filter(|&job| job != cx.job.name).collect(),
            ..WaitGroup::default()
        })
    }

    fn shows_the_same_as(&self, other: &Self) -> bool {
        let is_in_other = |(key, ours): (&Key, &WaitGroup)| {
            other.groups.get(key).is_some_and(|theirs| {
                let (began, began_there) =
                    (self.at.saturating_sub(ours.age), other.at.saturating_sub(theirs.age));
                (&ours.members, &ours.waiting) == (&theirs.members, &theirs.waiting)
                    && began.abs_diff(began_there) < POLL_INTERVAL
            })
        };
        self.groups.len() == other.groups.len() && self.groups.iter().all(is_in_other)
    }
}

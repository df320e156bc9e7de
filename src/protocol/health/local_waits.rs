//! Tells the leader what this node's ranks have been waiting for a while.
//!
//! The node looks only while some rank waits, so a job that computes is never disturbed.

use std::collections::BTreeMap;
use std::time::Duration;

use super::collective::Collectives;
use super::context::Context;
use super::fate::{Fate, Phase};
use super::message::{Blocked, Key, Report};
use super::ranks::LocalRanks;
use super::timers::Timer;
use super::{Effect, Time, wire};
use crate::job::{Awaited, Collective, IdSet, Rank, Wait};

/// Between looks. Shorter waits are not reported.
const INTERVAL: Duration = Duration::from_millis(200);

/// Stands for all of a node's gets together.
const GETS: Key = 0;

#[derive(Default)]
pub struct Waits {
    looking: bool,
    probed_leader: bool,
    /// What the leader was told, each with the time that it began.
    reported: BTreeMap<Key, (Blocked, Time)>,
    /// Collectives of which the leader says that a member is gone.
    doubted: BTreeMap<Key, Rank>,
}

impl Waits {
    pub fn keep_looking(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.looking, true) {
            cx.after(INTERVAL, Timer::Inspect);
        }
    }

    /// The rank may have left after the collective completed, with the news still on its way here.
    /// If the collective can be withdrawn from, it had not.
    pub fn doubt(&mut self, cx: &mut Context, collectives: &mut Collectives, key: Key, gone: Rank) {
        if !collectives.give_up(cx, key, gone) {
            self.doubted.insert(key, gone);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.reported.is_empty() && self.doubted.is_empty()
    }

    pub fn inspected(
        &mut self,
        cx: &mut Context,
        collectives: &Collectives,
        ranks: &mut LocalRanks,
        waits: Vec<Wait>,
    ) {
        self.looking = false;
        if !waits.is_empty() || collectives.entered().next().is_some() {
            self.keep_looking(cx);
        }
        let local = cx.job.ranks_on(cx.me.node);
        let mut now_blocked = BTreeMap::new();
        for Wait { rank, age, what } in waits.into_iter().filter(|wait| wait.age >= INTERVAL) {
            let blocked = match what {
                Awaited::Collective(what) => entry(&mut now_blocked, cx, &what),
                Awaited::Stage(stage, what) => {
                    let blocked = entry(&mut now_blocked, cx, &what);
                    blocked.stage = Some(stage);
                    blocked
                }
                Awaited::Get(target)
                    if target.job == cx.job.name && target.rank < cx.job.size() =>
                {
                    // libpmix waits without end for a local rank that never connected.
                    let hopeless = |fate: &Fate| {
                        fate.phase == Phase::BeforeInit
                            || !fate.is_clean() && !cx.job.fault_tolerant
                    };
                    if ranks.fate(target.rank).is_some_and(hopeless) {
                        ranks.blame(cx, target.rank);
                    }
                    let blocked: &mut Blocked = now_blocked.entry(GETS).or_default();
                    blocked.members.insert(target.rank);
                    blocked
                }
                Awaited::Get(_) => continue,
            };
            blocked.waiting.insert(rank);
            blocked.age = blocked.age.max(age);
        }
        // Without the hook on libpmix's sockets, these are all that is known.
        for (what, since) in collectives.entered().filter(|(_, since)| cx.now - *since >= INTERVAL)
        {
            let blocked = entry(&mut now_blocked, cx, what);
            blocked.waiting = blocked.members.intersection(&local);
            blocked.age = blocked.age.max(cx.now - since);
        }

        for (key, gone) in std::mem::take(&mut self.doubted) {
            // While a local member is missing, the collective cannot have completed.
            let missing = |blocked: &Blocked| {
                !blocked.members.intersection(&local).without(&blocked.waiting).is_empty()
            };
            if now_blocked.get(&key).is_some_and(missing) {
                cx.tell_leader(Report::Stuck(gone));
            }
        }
        self.report(cx, now_blocked);
    }

    fn report(&mut self, cx: &mut Context, now_blocked: BTreeMap<Key, Blocked>) {
        let began = |blocked: &Blocked| cx.now.saturating_sub(blocked.age);
        let known = |(key, new): (&Key, &Blocked)| {
            self.reported.get(key).is_some_and(|(old, old_began)| {
                (&old.members, &old.waiting) == (&new.members, &new.waiting)
                    && old_began.abs_diff(began(new)) < INTERVAL
            })
        };
        if now_blocked.len() != self.reported.len() || !now_blocked.iter().all(known) {
            self.reported =
                now_blocked.iter().map(|(&key, new)| (key, (new.clone(), began(new)))).collect();
            cx.tell_leader(Report::Blocked(now_blocked));
            // A leader of another version cannot read that, and an older one would not say so.
            if cx.me != cx.job.leader() && !std::mem::replace(&mut self.probed_leader, true) {
                cx.emit(Effect::Probe(cx.job.leader()));
            }
        }
    }
}

fn entry<'a>(
    all: &'a mut BTreeMap<Key, Blocked>,
    cx: &Context,
    what: &Collective,
) -> &'a mut Blocked {
    all.entry(wire::digest(what)).or_insert_with(|| Blocked {
        kind: Some(what.kind.clone()),
        stage: None,
        members: what.members.ranks_of(cx.job.name, cx.job.size()),
        other_jobs: what.members.jobs().filter(|&job| job != cx.job.name).collect(),
        waiting: IdSet::default(),
        age: Duration::ZERO,
    })
}

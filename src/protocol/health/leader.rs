//! The leader's decision of when and how the job ends.

use std::fmt::Display;
use std::time::Duration;

use super::context::Context;
use super::fate::{Cause, Fate, Fates, Phase};
use super::message::{Message, Notice, Report};
use super::stalls::Board;
use super::timers::Timer;
use super::{Effect, Time};
use crate::job::{Failure, IdSet, Level, Rank};

/// How long a rank that aborts is kept from exiting. No other can fail over it meanwhile, so a crash
/// that is reported by then was not its doing, and may well be what made it abort.
pub const ABORT_HOLD: Duration = Duration::from_millis(300);

/// How long it then gets to write its last output and exit.
const ABORT_GRACE: Duration = Duration::from_millis(500);

/// How long the other ranks get to end by themselves after one has left without finalizing.
const UNFINALIZED_GRACE: Duration = Duration::from_secs(1);

/// How long reports gather before they are acted on, so that a message counts all who wait.
const SETTLE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alarm {
    Review,
    RollCall,
    Verdict,
    ExitTimeout(Rank),
}

pub struct Supervisor {
    /// Nodes that still have ranks running, and those that have ranks or spawned jobs.
    with_ranks: IdSet,
    busy: IdSet,
    /// A spawned job's failure, which is this job's if it has none of its own.
    inherited: Option<Failure>,
    fates: Fates,
    board: Board,
    review_at: Option<Time>,
    warned: bool,
    /// The rank for which a roll call is due, and the last one to leave since, with its time.
    suspect: Option<Rank>,
    next_suspect: Option<(Rank, Time)>,
    verdict: Verdict,
    /// Until its timer has been started.
    pub exit_timeout: Option<Duration>,
}

/// The first cause of failure is the one that the user hears of.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    None,
    Aborted { rank: Rank, status: u8, at: Time },
    Missed(Rank),
    Given,
}

impl Supervisor {
    pub fn new(cx: &Context) -> Self {
        Self {
            with_ranks: cx.job.nodes.clone(),
            busy: cx.job.nodes.clone(),
            inherited: None,
            fates: Fates::default(),
            board: Board::default(),
            review_at: None,
            warned: false,
            suspect: None,
            next_suspect: None,
            verdict: Verdict::None,
            exit_timeout: None,
        }
    }

    pub fn handle(&mut self, cx: &mut Context, node: u32, report: Report) {
        match report {
            Report::Abort { rank, status } => {
                // Open MPI often aborts over a peer that has failed, and that failure says more.
                let failed =
                    |fate: &Fate| matches!(fate.cause, Cause::Ended(ending) if ending.status() > 0);
                match self.suspect.filter(|&suspect| self.fates.of(suspect).is_some_and(failed)) {
                    Some(failed) => self.reach(cx, Verdict::Missed(failed), SETTLE),
                    None => {
                        let verdict = Verdict::Aborted { rank, status, at: cx.now };
                        self.reach(cx, verdict, ABORT_HOLD + ABORT_GRACE)
                    }
                }
            }
            Report::Fates { fates, all } => {
                fates.iter().for_each(|(fate, ranks)| self.record(cx, fate, ranks));
                if all {
                    self.ranks_done(cx, node);
                }
            }
            Report::Done => self.node_done(cx, node),
            Report::Failed { failure, at_once: true } if self.verdict == Verdict::None => {
                self.fail(cx, failure)
            }
            Report::Failed { failure, .. } => _ = self.inherited.get_or_insert(failure),
            Report::Returned(rank) => self.fates.forget(&IdSet::one(rank)),
            Report::Blocked(blocked) => {
                self.board.update(cx.now, node, blocked);
                self.review_in(cx, SETTLE / 5);
            }
            Report::Stuck(rank) => self.reach(cx, Verdict::Missed(rank), SETTLE),
        }
    }

    pub fn node_lost(&mut self, cx: &mut Context, node: u32) {
        cx.tree_broken = true;
        let all = cx.job.ranks_on(node);
        let running = all.iter().filter(|&rank| self.fates.of(rank).is_none()).collect();
        self.record(cx, &Fate::NODE_LOST, &running);
        if cx.job.fault_tolerant && all != running {
            // What the others had committed is gone with the node.
            cx.announce(Notice::Dead(all.without(&running)));
        }
        self.ranks_done(cx, node);
        self.node_done(cx, node);
    }

    pub fn ring(&mut self, cx: &mut Context, alarm: Alarm) {
        match alarm {
            Alarm::Review if self.review_at.take_if(|time| *time <= cx.now).is_some() => {
                self.review(cx)
            }
            Alarm::Review => {}
            Alarm::RollCall => {
                if let Some(rank) =
                    self.suspect.take().filter(|&rank| self.fates.of(rank).is_some())
                {
                    cx.announce(Notice::RollCall(rank));
                }
                if let Some((rank, since)) = self.next_suspect.take() {
                    self.call_roll(cx, rank, since);
                }
            }
            Alarm::Verdict => self.give_verdict(cx),
            Alarm::ExitTimeout(rank) => self.exit_timeout_expired(cx, rank),
        }
    }

    fn record(&mut self, cx: &mut Context, fate: &Fate, ranks: &IdSet) {
        let Some(rank) = ranks.first() else { return };
        self.fates.record(fate.clone(), ranks);
        self.review_in(cx, SETTLE / 5);
        if fate.starts_exit_timer()
            && !cx.job.fault_tolerant
            && let Some(timeout) = self.exit_timeout.take()
        {
            cx.after(timeout, Timer::Supervisor(Alarm::ExitTimeout(rank)));
        }
        if let Verdict::Aborted { rank: aborter, at, .. } = self.verdict
            && fate.is_crash()
            && !ranks.contains(aborter)
            && !cx.job.fault_tolerant
            && cx.now < at + SETTLE
        {
            self.verdict = Verdict::None;
            self.reach(cx, Verdict::Missed(rank), SETTLE);
        } else if let Verdict::Aborted { rank, .. } = self.verdict
            && ranks.contains(rank)
            && fate.cause != Cause::Dropped
        {
            self.give_verdict(cx);
        } else if fate.phase.is_unfinalized() && cx.job.fault_tolerant {
            let ranks = ranks.without(&cx.dead);
            if self.verdict == Verdict::None && !ranks.is_empty() {
                let (noun, host) =
                    (if ranks.len() == 1 { "rank" } else { "each of ranks" }, cx.job.host_of(rank));
                cx.log(Level::Warning, format!("{noun} {ranks} on {host} {fate}; the job goes on"));
                cx.announce(Notice::Dead(ranks));
            }
        } else if fate.phase.is_unfinalized() && self.suspect.is_none() {
            self.call_roll(cx, rank, cx.now);
        } else if fate.phase.is_unfinalized() {
            self.next_suspect = Some((rank, cx.now));
        }
    }

    fn exit_timeout_expired(&mut self, cx: &mut Context, rank: Rank) {
        if let Some(fate) = self.fates.of(rank)
            && self.verdict == Verdict::None
            && !self.with_ranks.is_empty()
        {
            let what = format!("{fate}, and other ranks ran on until the exit-timeout had expired");
            self.fail(cx, blame(cx, rank, fate.status(), what));
        }
    }

    fn call_roll(&mut self, cx: &mut Context, rank: Rank, since: Time) {
        self.suspect = Some(rank);
        cx.after(
            (since + UNFINALIZED_GRACE).saturating_sub(cx.now),
            Timer::Supervisor(Alarm::RollCall),
        );
    }

    fn ranks_done(&mut self, cx: &mut Context, node: u32) {
        self.board.update(cx.now, node, Default::default());
        if was_last(&mut self.with_ranks, node) {
            self.give_verdict(cx);
            let failed =
                self.fates.first_among(&cx.job.all_ranks()).filter(|(_, fate)| !fate.is_clean());
            let failure = failed.map(|(rank, fate)| blame(cx, rank, fate.status(), fate));
            (cx.over, cx.failure) = (true, cx.failure.take().or(failure));
            cx.send(cx.me, Message::RanksOver);
        }
    }

    fn node_done(&mut self, cx: &mut Context, node: u32) {
        if was_last(&mut self.busy, node) {
            if let Some(failure) = self
                .inherited
                .take()
                .filter(|_| self.verdict == Verdict::None && cx.failure.is_none())
            {
                self.fail(cx, failure);
            }
            cx.send(cx.me, Message::AllDone);
        }
    }

    fn review_in(&mut self, cx: &mut Context, delay: Duration) {
        let time = cx.now.saturating_add(delay);
        if self.review_at.is_none_or(|planned| time < planned) {
            self.review_at = Some(time);
            cx.after(delay, Timer::Supervisor(Alarm::Review));
        }
    }

    /// Looks for waits that cannot end, and for one that is slow enough to mention.
    fn review(&mut self, cx: &mut Context) {
        if self.verdict != Verdict::None {
            return;
        }
        let stalls = self.board.stalls(cx.now);
        for (&key, stall) in &stalls {
            let Some((rank, fate)) = self.fates.first_among(&stall.members.without(&cx.dead))
            else {
                continue;
            };
            // Whether a get can be answered is for the target's node to say, if it still can.
            if fate.cause == Cause::NodeLost
                || fate.phase == Phase::BeforeInit && stall.kind.is_some()
            {
                return self.reach(cx, Verdict::Missed(rank), SETTLE);
            } else if stall.kind.is_some() {
                let nodes = stall.nodes.iter().map(|&node| cx.job.address(node)).collect();
                cx.send_to_all(nodes, Message::Doubt(key, rank));
                self.review_in(cx, SETTLE);
            }
        }
        let oldest = stalls.values().max_by_key(|stall| stall.age);
        match oldest.map(|stall| (stall, cx.options.stall_warning.saturating_sub(stall.age))) {
            Some((stall, Duration::ZERO)) if !self.warned => {
                self.warned = true;
                cx.log(Level::Warning, stall.warning(&cx.job, &cx.dead));
            }
            Some((_, Duration::ZERO)) => {}
            Some((_, left)) => {
                self.warned = false;
                self.review_in(cx, left);
            }
            None => self.warned = false,
        }
    }

    fn reach(&mut self, cx: &mut Context, verdict: Verdict, delay: Duration) {
        if self.verdict == Verdict::None {
            self.verdict = verdict;
            cx.after(delay, Timer::Supervisor(Alarm::Verdict));
        }
    }

    fn give_verdict(&mut self, cx: &mut Context) {
        // No rank's failure makes another get SIGKILL, so that came first whenever it was reported.
        if let Verdict::Aborted { rank, .. } | Verdict::Missed(rank) = self.verdict
            && !self.fates.of(rank).is_some_and(Fate::is_from_outside)
            && let Some(killed) = self.fates.killed_from_outside().without(&cx.dead).first()
        {
            self.verdict = Verdict::Missed(killed);
        }
        let (rank, status, what) = match self.verdict {
            Verdict::None | Verdict::Given => return,
            Verdict::Aborted { rank, status, .. } => {
                (rank, status, format!("aborted the job with code {status}"))
            }
            Verdict::Missed(rank) => {
                // Without one, it has come back too late, as its script's next program.
                let fate = self.fates.of(rank).unwrap_or(&Fate::DROPPED);
                let others = match self.board.waiting_for(rank).len() {
                    0 => "other ranks were still running".to_owned(),
                    1 => "1 rank was waiting for it".to_owned(),
                    count => format!("{count} ranks were waiting for it"),
                };
                (rank, fate.status(), format!("{fate}; {others}"))
            }
        };
        self.fail(cx, blame(cx, rank, status, what));
    }

    fn fail(&mut self, cx: &mut Context, failure: Failure) {
        self.verdict = Verdict::Given;
        cx.emit(Effect::Fail { status: failure.status, note: failure.note.clone() });
        cx.failure = Some(failure);
    }
}

fn blame(cx: &Context, rank: Rank, status: u8, what: impl Display) -> Failure {
    Failure { status, note: format!("rank {rank} on {} {what}", cx.job.host_of(rank)) }
}

/// Takes a node out, and says whether that emptied the set.
fn was_last(nodes: &mut IdSet, node: u32) -> bool {
    let was_there = nodes.contains(node);
    nodes.remove(node);
    was_there && nodes.is_empty()
}

//! The leader's decision of when and how the job ends.

use std::fmt::Display;
use std::time::Duration;

use super::departures::Departures;
use super::exits::{Cause, Phase, RankExit, RankExits};
use super::messages::{HealthMessage, NodeReports, Progress};
use super::standby;
use super::wait_table::WaitTable;
use crate::input::Time;
use crate::job::{BrokerRank, ExitTimeout, Failure, Level, Rank, Runner};
use crate::notation::IdSet;
use crate::protocol::engine::{Change, Context, Deadlines, Effect, Gather, Gathered, Notice};

/// The least time that a rank is held in `PMIx_Abort`. While it is held, its exit cannot make other ranks
/// fail. So a rank that has left by then failed by itself, and may well be the reason for the abort.
const ABORT_HOLD: Duration = Duration::from_millis(300);

/// How long a rank that aborts then gets to write its last output and exit.
const ABORT_GRACE: Duration = Duration::from_millis(500);

/// How long the other ranks get to end by themselves after one has left without finalizing.
const UNFINALIZED_GRACE: Duration = Duration::from_secs(1);

/// How long a verdict waits for more reports, so that its message counts all the waiting ranks.
const VERDICT_DELAY: Duration = Duration::from_millis(250);

/// How long after the loss of a rank's connection the verdict waits for the rank's exit status. The
/// kernel closes a dying process's sockets before the rest of it, such as its other threads, is gone.
const STATUS_PATIENCE: Duration = Duration::from_millis(1500);

/// How long news collects before the wait table is looked at again.
const REVIEW_DELAY: Duration = Duration::from_millis(50);

pub struct Leader {
    /// The broker ranks of the nodes that still have running ranks.
    with_ranks: IdSet,
    /// The broker ranks of the nodes that still have running ranks or spawned jobs.
    unended: IdSet,
    child_failure: Option<Failure>,
    exits: RankExits,
    departures: Departures,
    wait_table: WaitTable,
    /// The rank whose [`UNFINALIZED_GRACE`] is running.
    unfinalized: Option<Rank>,
    /// The last rank to leave without finalizing during that grace, and when. Its own grace follows.
    next_unfinalized: Option<(Rank, Time)>,
    verdict: Verdict,
    /// Whether any rank's process has ended, and whether one has started the exit timer.
    has_exit: bool,
    has_exit_timer: bool,
    has_told_of_survivors: bool,
    pub timers: Deadlines<Timer>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Review,
    UnfinalizedGrace,
    /// Gives the verdict. Unless `last` is set, it is put off once if the wait table is out of date.
    Verdict {
        last: bool,
    },
    ExitTimeout(Rank),
}

/// Why the job is to fail. Only the first cause is kept, as that is the one to tell the user.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    None,
    /// This rank has called `PMIx_Abort`. While it `is_held` there, another may turn out to have failed
    /// first.
    Aborted {
        rank: Rank,
        status: u8,
        is_held: bool,
    },
    /// Other ranks need this one, which is gone.
    Needed(Rank),
    /// The job has been failed, or has ended by the host's signal. No other cause is reported.
    Given,
}

impl Leader {
    pub fn new(cx: &Context) -> Self {
        Self {
            departures: Departures::default(),
            with_ranks: cx.job.nodes.clone(),
            unended: cx.job.nodes.clone(),
            child_failure: None,
            exits: RankExits::default(),
            wait_table: WaitTable::default(),
            unfinalized: None,
            next_unfinalized: None,
            verdict: Verdict::None,
            has_exit: false,
            has_exit_timer: false,
            has_told_of_survivors: false,
            timers: Deadlines::default(),
        }
    }

    pub fn on_progress(&mut self, cx: &mut Context, progress: Progress) {
        self.on_exits(cx, &progress.exits);
        self.child_failure = self.child_failure.take().or(progress.child_failure);
        if became_empty(&mut self.with_ranks, &progress.without_ranks) {
            if cx.activation.is_on() {
                self.on_all_ranks_ended(cx);
            }
            cx.over = true;
            cx.note(Change::OwnState);
        }
        if became_empty(&mut self.unended, &progress.ended) {
            if let (Some(failure), None) = (self.child_failure.take(), &cx.failure) {
                self.on_failure(cx, failure);
            }
            cx.note(Change::AllEnded);
        }
    }

    /// Settles the job's failure once no rank runs. If one rank's death has killed the others, they may
    /// all be gone before any has reported waiting for it, so the first cause is looked for here too.
    fn on_all_ranks_ended(&mut self, cx: &mut Context) {
        if let Some(cause) = cx.termination().cloned() {
            cx.failure = cx.failure.take().or(self.has_failed_rank().then_some(cause));
            self.verdict = Verdict::Given;
            return;
        }
        let first = self.departures.first_cause(cx, &self.exits).filter(|_| !cx.job.fault_tolerant);
        if let Some((rank, exit)) = first.and_then(|rank| Some((rank, self.exits.of(rank)?)))
            && !self
                .exits
                .ranks_where(|other| other.status() > 128 && other.cause != exit.cause)
                .is_empty()
        {
            self.on_rank_needed(cx, rank);
        }
        self.give_verdict(cx);
        if let Some((rank, exit)) = self.exits.first_among(&cx.job.all_ranks())
            && !exit.is_clean()
            && cx.failure.is_none()
        {
            cx.failure = Some(blame(cx, rank, exit.status(), exit));
        }
    }

    pub fn on_ranks_failed(&mut self, cx: &mut Context, exits: &RankExits, first: Rank) {
        if exits.of(first).is_some_and(|exit| exit.phase.is_unfinalized()) {
            self.departures.note(cx, first);
        }
        self.on_exits(cx, exits);
    }

    fn on_exits(&mut self, cx: &mut Context, exits: &RankExits) {
        for (exit, ranks) in exits.iter() {
            // A failure is reported twice, in `RanksFailed` and in `Progress`. These take different
            // routes, so an older report of a rank may arrive after a newer one.
            let is_as_good =
                |known: &RankExit| known == exit || matches!(known.cause, Cause::Ended(_));
            self.record(cx, exit, &ranks.without(&self.exits.ranks_where(is_as_good)));
        }
    }

    pub fn has_failed_rank(&self) -> bool {
        let has_failed = |exit: &RankExit| exit.ending().is_none_or(|ending| ending.status() > 0);
        !self.exits.ranks_where(has_failed).is_empty()
    }

    pub fn on_reconnected(&mut self, rank: Rank) {
        if self.exits.of(rank).is_some_and(|exit| exit.cause == Cause::Dropped) {
            self.exits.forget(&IdSet::one(rank));
        }
    }

    pub fn on_abort(&mut self, cx: &mut Context, rank: Rank, status: u8) {
        self.departures.aborted.insert(rank);
        let earlier =
            self.departures.first_cause(cx, &self.exits).filter(|_| !cx.job.fault_tolerant);
        earlier.into_iter().for_each(|earlier| self.on_rank_needed(cx, earlier));
        match self.verdict {
            // The abort may be due to a lost node. A broker notices a neighbour's death only when it
            // writes to it, so all nodes are asked for their waits.
            Verdict::None => {
                self.wait_table.mark_outdated(cx);
                self.timers.set_unless_sooner(Timer::Review, cx.now);
                self.schedule_verdict(
                    Verdict::Aborted { rank, status, is_held: true },
                    cx.after(ABORT_HOLD),
                );
            }
            Verdict::Given => {
                let node = cx.job.address_of(rank).map(|node| cx.job.endpoint_at(node.broker()));
                cx.send_to_all(Vec::from_iter(node), HealthMessage::LetAbort { culprit: None });
            }
            Verdict::Aborted { .. } | Verdict::Needed(_) => {}
        }
    }

    /// Lets the aborting rank exit, unless another has left meanwhile. Open MPI often aborts because a
    /// peer has left, and that peer is then the one to blame.
    fn end_abort_hold(&mut self, cx: &mut Context, rank: Rank, status: u8) {
        if self.departures.first_cause(cx, &self.exits).is_some() {
            return self.give_verdict(cx);
        }
        cx.announce(HealthMessage::LetAbort { culprit: Some(rank) });
        self.verdict = Verdict::Aborted { rank, status, is_held: false };
        self.timers.set(Timer::Verdict { last: true }, cx.after(ABORT_GRACE));
    }

    pub fn on_rank_needed(&mut self, cx: &Context, rank: Rank) {
        self.departures.note(cx, rank);
        self.schedule_verdict(Verdict::Needed(rank), cx.after(VERDICT_DELAY));
    }

    pub fn on_failure(&mut self, cx: &mut Context, failure: Failure) {
        if self.verdict == Verdict::None {
            self.fail(cx, failure);
        }
    }

    pub fn on_node_lost(
        &mut self,
        cx: &mut Context,
        gather: &mut Gather<NodeReports>,
        broker: BrokerRank,
    ) {
        cx.tree_broken = true;
        self.wait_table.on_node_lost(cx, gather, broker);
        let all = cx.job.ranks_at(broker);
        let running = all.without(&self.exits.ranks_where(|exit| exit.cause != Cause::Unserved));
        self.record(cx, &RankExit::NODE_LOST, &running);
        if cx.job.fault_tolerant && all != running {
            // What the node's finished ranks had committed is gone with it.
            cx.announce(HealthMessage::RanksDead { ranks: all.without(&running), ending: None });
        }
        self.on_progress(cx, Progress::end_of(broker));
        self.plan_review(cx);
    }

    /// A probe has found no plugin on a node. That is also so for a node that has ended, but such a node
    /// has reported its end before, and is ignored here.
    pub fn on_node_absent(
        &mut self,
        cx: &mut Context,
        gather: &mut Gather<NodeReports>,
        broker: BrokerRank,
    ) {
        if !self.unended.contains(broker.0) {
            return;
        }
        if !self.has_unserved_ranks() {
            for other in self.unended.without(&[cx.me.node, broker.0].into_iter().collect()).iter()
            {
                cx.emit(Effect::Probe(cx.job.address_at(BrokerRank(other))));
            }
        }
        self.exits.record(RankExit::UNSERVED, &cx.job.ranks_at(broker));
        self.on_node_left(cx, gather, broker, Progress::end_of(broker));
    }

    pub fn has_unserved_ranks(&self) -> bool {
        self.exits.iter().any(|(exit, _)| exit.cause == Cause::Unserved)
    }

    /// The job has turned out to use PMIx. Tells all nodes, and acts on the exits reported until now.
    pub fn on_engaged(&mut self, cx: &mut Context) {
        standby::engage_all(cx, &self.wait_table.lost);
        self.plan_review(cx);
        if self.unended.is_empty() {
            cx.note(Change::AllEnded);
        }
    }

    pub fn on_node_left(
        &mut self,
        cx: &mut Context,
        gather: &mut Gather<NodeReports>,
        broker: BrokerRank,
        progress: Progress,
    ) {
        self.wait_table.on_node_lost(cx, gather, broker);
        if !std::mem::replace(&mut cx.tree_broken, true) && cx.activation.is_on() {
            standby::engage_all(cx, &self.wait_table.lost);
        }
        cx.notify(Notice::NodeLeft(broker));
        self.on_progress(cx, progress);
        self.plan_review(cx);
    }

    pub fn on_waits_changed(&mut self, cx: &Context) {
        self.wait_table.mark_outdated(cx);
        self.plan_review(cx);
    }

    pub fn on_gathered(&mut self, cx: &mut Context, gathered: Gathered<NodeReports>) {
        let progress = self.wait_table.on_gathered(cx, gathered);
        self.on_progress(cx, progress);
        self.review(cx);
    }

    pub fn on_timers(&mut self, cx: &mut Context, gather: &mut Gather<NodeReports>) {
        while let Some(timer) = self.timers.pop_due(cx.now) {
            match timer {
                // Until the job is known to use PMIx, the host runs the exit timer.
                Timer::Review | Timer::UnfinalizedGrace | Timer::ExitTimeout(_)
                    if !cx.activation.is_on() => {}
                Timer::Review if self.wait_table.is_gathering() || self.unended.is_empty() => {}
                Timer::Review if self.wait_table.is_current() => self.review(cx),
                Timer::Review => self.wait_table.gather(cx, gather),
                Timer::UnfinalizedGrace => self.end_unfinalized_grace(cx),
                Timer::Verdict { last: false } if !self.wait_table.is_current() => {
                    self.timers.set(Timer::Verdict { last: true }, cx.after(VERDICT_DELAY));
                }
                Timer::Verdict { .. } => match self.verdict {
                    Verdict::Aborted { rank, status, is_held: true } => {
                        self.end_abort_hold(cx, rank, status)
                    }
                    _ => self.give_verdict(cx),
                },
                Timer::ExitTimeout(rank) => self.end_exit_timeout(cx, rank),
            }
        }
    }

    fn record(&mut self, cx: &mut Context, exit: &RankExit, ranks: &IdSet) {
        let Some(rank) = ranks.first() else { return };
        self.exits.record(exit.clone(), ranks);
        if exit.cause != Cause::Dropped {
            cx.note(Change::RanksEnded(ranks.clone()));
        }
        self.timers.set_unless_sooner(Timer::Review, cx.after(REVIEW_DELAY));
        if exit.phase.is_unfinalized() {
            self.departures.note(cx, rank);
        }
        if exit.cause != Cause::Dropped {
            self.apply_rules(cx, rank, exit);
        }
        match self.verdict {
            Verdict::Aborted { rank: aborter, .. }
                if ranks.contains(aborter) && exit.cause != Cause::Dropped =>
            {
                self.give_verdict(cx)
            }
            _ if !exit.phase.is_unfinalized() => {}
            Verdict::None if cx.job.fault_tolerant => {
                go_on_without(cx, exit, ranks.without(&cx.dead))
            }
            _ if cx.job.fault_tolerant => {}
            _ if self.unfinalized.is_none() => self.start_unfinalized_grace(rank, cx.now),
            _ => self.next_unfinalized = Some((rank, cx.now)),
        }
    }

    /// Starts the exit timer or ends the job, if the job's rules say so for this exit. Flux applies its
    /// own `exit-timeout` and `exit-on-error` to a job that it runs, so they are copied only for a child
    /// that the nodes run.
    fn apply_rules(&mut self, cx: &Context, rank: Rank, exit: &RankExit) {
        let (rules, is_run_by_nodes) = (cx.spec.rules, cx.spec.runner == Runner::Node);
        let timeout = match rules.exit_timeout {
            Some(ExitTimeout::AfterAnyRank(time)) if is_run_by_nodes => Some(time),
            Some(ExitTimeout::AfterUnfinishedRank(time))
                if !cx.activation.is_on() || !exit.has_finished() && !cx.job.fault_tolerant =>
            {
                Some(time)
            }
            _ => None,
        };
        if let Some(timeout) = timeout
            && !std::mem::replace(&mut self.has_exit_timer, true)
        {
            self.timers.set(Timer::ExitTimeout(rank), cx.after(timeout));
        }
        let is_first = !std::mem::replace(&mut self.has_exit, true);
        let is_survived =
            cx.job.fault_tolerant && exit.phase.is_unfinalized() && self.has_survivors(cx);
        let is_fatal = match exit.ending() {
            Some(ending) => exit.is_failure() && rules.is_fatal(ending),
            None => exit.cause == Cause::NodeLost && rules.ends_on_any_failure,
        };
        let is_first_error = is_first && exit.is_failure() && rules.exit_on_error;
        if is_fatal && !is_survived || is_first_error && is_run_by_nodes {
            self.on_rank_needed(cx, rank);
        }
    }

    fn has_survivors(&self, cx: &Context) -> bool {
        self.exits.ranks_where(|exit| exit.phase.is_unfinalized()).len() < cx.job.size()
    }

    fn start_unfinalized_grace(&mut self, rank: Rank, since: Time) {
        self.unfinalized = Some(rank);
        self.timers.set(Timer::UnfinalizedGrace, since + UNFINALIZED_GRACE);
    }

    fn end_unfinalized_grace(&mut self, cx: &mut Context) {
        match self.unfinalized.take().and_then(|gone| Some((gone, self.exits.of(gone)?))) {
            Some((gone, _)) if !cx.spec.rules.spares_survivors => {
                cx.announce(HealthMessage::WhoIsConnected { gone })
            }
            Some((gone, exit))
                if self.verdict == Verdict::None && !cx.over && cx.termination().is_none() =>
            {
                if !std::mem::replace(&mut self.has_told_of_survivors, true) {
                    let what = format!(
                        "{exit}; as exit-timeout is set, the others run on until they wait for it"
                    );
                    cx.log(Level::Warning, blame(cx, gone, 1, what).note);
                }
            }
            Some(_) | None => {}
        }
        if let Some((rank, since)) = self.next_unfinalized.take() {
            self.start_unfinalized_grace(rank, since);
        }
    }

    fn end_exit_timeout(&mut self, cx: &mut Context, rank: Rank) {
        if let Some(exit) = self.exits.of(rank)
            && !self.with_ranks.is_empty()
            && cx.termination().is_none()
        {
            let what = format!(
                "{exit}, and other ranks ran on until the exit-timeout had expired{}",
                advice_on(cx, exit)
            );
            self.on_failure(cx, blame(cx, rank, exit.status(), what));
        }
    }

    /// Sets when to look at the wait table next. Until a rank has left, no wait can be hopeless, and the
    /// table is needed only for a stall warning.
    fn plan_review(&mut self, cx: &Context) {
        let soon = cx.after(REVIEW_DELAY);
        if !self.exits.is_empty() && !self.wait_table.is_current() {
            self.timers.set_unless_sooner(Timer::Review, soon);
        } else if let Some(time) = self.wait_table.next_warning(cx) {
            self.timers.set_unless_sooner(Timer::Review, time.max(soon));
        }
    }

    /// Looks for waits that cannot end, and for one that is long enough to mention.
    fn review(&mut self, cx: &mut Context) {
        let (mut needed, mut members_gone) = (None, Vec::new());
        for (key, group) in self.wait_table.groups() {
            let Some((rank, exit)) = self.exits.first_among(&group.members.without(&cx.dead))
            else {
                continue;
            };
            // Whether a get can be answered is for the target's node to say, if it still can.
            let node = cx.job.address_of(rank).map(|address| address.node);
            let is_node_gone = node.is_some_and(|node| self.wait_table.lost.contains(node));
            if exit.cause == Cause::NodeLost
                || exit.phase == Phase::BeforeInit && (group.kind.is_some() || is_node_gone)
            {
                needed.get_or_insert(rank);
            } else if group.kind.is_some() {
                members_gone.push((key, rank));
            }
        }
        if let Some(rank) = needed {
            self.on_rank_needed(cx, rank);
        }
        if self.verdict == Verdict::None {
            if !members_gone.is_empty() {
                cx.announce(HealthMessage::MembersGone { members: members_gone });
                self.timers.set_unless_sooner(Timer::Review, cx.after(VERDICT_DELAY));
            }
            self.wait_table.warn_if_due(cx);
        }
        if self.verdict == Verdict::None || !self.wait_table.is_current() {
            self.plan_review(cx);
        }
    }

    /// Adopts a verdict unless there is one already, and sets when to give it.
    fn schedule_verdict(&mut self, verdict: Verdict, due: Time) {
        if self.verdict == Verdict::None {
            self.verdict = verdict;
            self.timers.set(Timer::Verdict { last: false }, due);
        }
    }

    fn give_verdict(&mut self, cx: &mut Context) {
        // The host is ending the job with a signal, so the verdict waits. It is still needed if the job
        // survives the signal, as ranks may be waiting for one that is gone.
        if let (Some((_, until)), Some(_)) = (&cx.termination, cx.termination()) {
            return self.timers.set(Timer::Verdict { last: true }, *until);
        }
        let first = self.departures.first_cause(cx, &self.exits);
        // A rank may exit with 0 because another is about to abort. The abort's code is then the better
        // status.
        let aborted_with =
            if let Verdict::Aborted { status, .. } = self.verdict { status } else { 0 };
        let is_from_outside = |rank| self.exits.of(rank).is_some_and(RankExit::is_from_outside);
        let verdict = match (self.verdict, first) {
            (Verdict::Aborted { is_held: false, .. }, Some(rank)) if !is_from_outside(rank) => {
                self.verdict
            }
            (Verdict::Aborted { rank: aborter, .. }, Some(rank)) if rank == aborter => self.verdict,
            (Verdict::Aborted { .. } | Verdict::Needed(_), Some(rank)) => Verdict::Needed(rank),
            (verdict, _) => verdict,
        };
        if let Verdict::Needed(rank) = verdict
            && let Some(due) = self.status_due(rank).filter(|&due| cx.now < due)
        {
            return self.timers.set(Timer::Verdict { last: true }, due);
        }
        let (rank, status, what) = match verdict {
            Verdict::None | Verdict::Given => return,
            Verdict::Aborted { rank, status, .. } => {
                (rank, status, format!("aborted the job with code {status}"))
            }
            Verdict::Needed(rank) => {
                // If the rank has no exit on record, its script's next program has reconnected, but too
                // late.
                let exit = self.exits.of(rank).unwrap_or(&RankExit::DROPPED);
                let others = match self
                    .wait_table
                    .waiting_for(rank)
                    .without(&self.exits.ranks_where(|_| true))
                    .len()
                {
                    0 if cx.spec.rules.ends_on_any_failure || self.with_ranks.is_empty() => {
                        String::new()
                    }
                    0 => "; other ranks were still running".to_owned(),
                    1 => "; 1 rank was waiting for it".to_owned(),
                    count => format!("; {count} ranks were waiting for it"),
                };
                let status = if exit.is_failure() { exit.status() } else { aborted_with.max(1) };
                (rank, status, format!("{exit}{others}{}", advice_on(cx, exit)))
            }
        };
        // A rank that has died of the host's signal is not to blame, however late that was.
        let signalled =
            cx.termination.clone().map(|(cause, _)| cause).filter(|cause| cause.status == status);
        self.verdict = verdict;
        self.fail(cx, signalled.unwrap_or_else(|| blame(cx, rank, status, what)));
    }

    /// Until when to wait for the exit status of a rank whose connection has dropped. `None` for any
    /// other.
    fn status_due(&self, rank: Rank) -> Option<Time> {
        self.exits.of(rank).filter(|exit| exit.cause == Cause::Dropped)?;
        Some(self.departures.time_of(rank)? + STATUS_PATIENCE)
    }

    fn fail(&mut self, cx: &mut Context, failure: Failure) {
        let culprit = match std::mem::replace(&mut self.verdict, Verdict::Given) {
            Verdict::Aborted { rank, .. } => Some(rank),
            Verdict::None | Verdict::Given | Verdict::Needed(_) => None,
        };
        if !self.departures.aborted.is_empty() {
            cx.announce(HealthMessage::LetAbort { culprit });
        }
        cx.failure.get_or_insert(failure.clone());
        cx.fail(failure);
    }
}

fn go_on_without(cx: &mut Context, exit: &RankExit, ranks: IdSet) {
    let Some(first) = ranks.first() else { return };
    let noun = if ranks.len() == 1 { "rank" } else { "each of ranks" };
    let text = format!("{noun} {ranks} on {} {exit}; the job goes on", cx.job.host_of(first));
    if cx.termination().is_none() {
        cx.log(Level::Warning, text);
    }
    cx.announce(HealthMessage::RanksDead { ranks, ending: exit.ending() });
}

/// Advice to add to the message about an exit. A task that exits with 0 before `PMIx_Init`, or after
/// finalizing, is often one of several independent programs, and was never meant to be a rank.
fn advice_on(cx: &Context, exit: &RankExit) -> &'static str {
    if exit.is_clean() && cx.spec.may_be_independent_tasks {
        "; if the tasks are independent, give -o pmi=off"
    } else {
        ""
    }
}

fn blame(cx: &Context, rank: Rank, status: u8, what: impl Display) -> Failure {
    Failure { status, note: format!("rank {rank} on {} {what}", cx.job.host_of(rank)) }
}

/// Takes some out of a set, and says whether that has just emptied it.
fn became_empty(set: &mut IdSet, taken: &IdSet) -> bool {
    let was_empty = set.is_empty();
    set.remove_all(taken);
    set.is_empty() && !was_empty
}

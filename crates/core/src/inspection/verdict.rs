//! The verdict on a job, from what its ranks do.
//!
//! A deadlock is a set of ranks that are all blocked in MPI, and that only ranks in the same set could
//! release. A rank counts as released by any one of the ranks that it waits for, even if it needs them all.
//! So some deadlocks are found late, but a job is never wrongly called deadlocked.
//!
//! A stall is only an observation: all live ranks have stayed in their calls.

use super::command::RankGroup;
use super::evidence::{Activity, Doing};
use super::wait_graph::WaitGraph;
use crate::notation::IdSet;

/// All that is known of one job.
pub struct Evidence<'a> {
    /// A rank is in several groups if it has several processes, and in none if nothing is known of it.
    pub groups: &'a [(Activity, RankGroup)],
    /// The ranks with a process that could not be sampled.
    pub unsampled: IdSet,
    pub size: u32,
    /// In such a job, any rank that can still run may release all others, by revoking a communicator.
    pub is_fault_tolerant: bool,
    /// Whether a job that it has spawned, or that has spawned it, is seen to go on.
    pub has_busy_relative: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Deadlock(IdSet),
    /// These are all of the live ranks.
    Stalled(IdSet),
    /// Some ranks wait for those that are `busy` outside MPI.
    Waiting {
        waiting: IdSet,
        busy: IdSet,
    },
    Unknown(Doubt),
    Healthy,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Doubt {
    Unread(IdSet),
    Stopped(IdSet),
    /// All other ranks stand still, and these are in calls that may or may not go on.
    InCalls(IdSet),
    NoLibrary,
}

impl Evidence<'_> {
    pub fn ranks_that(&self, matches: impl Fn(Doing) -> bool) -> IdSet {
        let mut ranks = IdSet::default();
        for (_, group) in self.groups.iter().filter(|(activity, _)| matches(activity.doing)) {
            ranks.insert_all(&group.ranks);
        }
        ranks
    }

    fn doing(&self, doing: Doing) -> IdSet {
        self.ranks_that(|theirs| theirs == doing)
    }

    fn waits(&self, matches: impl Fn(&Activity) -> bool) -> WaitGraph {
        let mut graph = WaitGraph::default();
        for (_, group) in self.groups.iter().filter(|(activity, _)| matches(activity)) {
            graph.merge(group.waits.clone());
        }
        graph
    }

    /// A rank of which nothing is known may release any rank that waits for it.
    fn deadlock(&self) -> Option<Verdict> {
        let (blocked, finalizing) = (self.doing(Doing::Blocked), self.doing(Doing::Finalizing));
        let can_run = IdSet::below(self.size)
            .without(&blocked)
            .without(&finalizing)
            .without(&self.doing(Doing::Ended));
        let mut ranks = blocked.without(&self.waits(|_| true).behind(&can_run));
        if ranks.is_empty() || self.is_fault_tolerant && !can_run.is_empty() {
            return None;
        }
        ranks.insert_all(&finalizing);
        Some(Verdict::Deadlock(ranks))
    }

    fn waiting(&self) -> Option<Verdict> {
        let graph = self.waits(Activity::names_its_peers);
        let awaited = graph.peers_of(&self.doing(Doing::Blocked));
        let busy = awaited.intersection(&self.doing(Doing::OutsideMpi));
        (!busy.is_empty()).then(|| Verdict::Waiting { waiting: graph.behind(&busy), busy })
    }
}

pub fn verdict(evidence: &Evidence) -> Verdict {
    if let Some(verdict) = evidence.deadlock().or_else(|| evidence.waiting()) {
        return verdict;
    }
    let mut unread = IdSet::below(evidence.size).without(&evidence.ranks_that(|_| true));
    unread.insert_all(&evidence.unsampled);
    let (live, stopped) =
        (evidence.ranks_that(|doing| doing != Doing::Ended), evidence.doing(Doing::Stopped));
    let going_on = evidence.ranks_that(|doing| doing != Doing::Ended && !doing.stands_still());
    if !unread.is_empty() {
        Verdict::Unknown(Doubt::Unread(unread))
    } else if !stopped.is_empty() {
        Verdict::Unknown(Doubt::Stopped(stopped))
    } else if live.is_empty() {
        Verdict::Healthy
    } else if live == evidence.doing(Doing::NoLibrary) {
        Verdict::Unknown(Doubt::NoLibrary)
    } else if evidence.has_busy_relative || going_on != evidence.doing(Doing::InMpi) {
        Verdict::Healthy
    } else if going_on.is_empty() {
        Verdict::Stalled(live)
    } else {
        Verdict::Unknown(Doubt::InCalls(going_on))
    }
}

#[cfg(test)]
mod tests {
    use super::Doing::*;
    use super::*;

    /// The verdict on a job of four ranks. Each line is what some ranks do, and whom each waits for. Ranks
    /// that do the same are merged, as on their way to the leader.
    fn judged(lines: &[(Doing, &str, &str)], is_fault_tolerant: bool) -> String {
        let mut groups: Vec<(Activity, RankGroup)> = Vec::new();
        for &(doing, ranks, peers) in lines {
            if groups.last().is_none_or(|(activity, _)| activity.doing != doing) {
                groups.push((Activity::just(doing), RankGroup::default()));
            }
            let (_, group) = groups.last_mut().unwrap();
            for rank in ranks.parse::<IdSet>().unwrap().iter() {
                group.ranks.insert(rank);
                group.waits.merge(WaitGraph::of(rank, peers.parse().unwrap()));
            }
        }
        let (groups, unsampled) = (&groups[..], IdSet::default());
        let evidence =
            Evidence { groups, unsampled, size: 4, is_fault_tolerant, has_busy_relative: false };
        match verdict(&evidence) {
            Verdict::Deadlock(ranks) => format!("deadlock {ranks}"),
            Verdict::Stalled(ranks) => format!("stalled {ranks}"),
            Verdict::Waiting { waiting, busy } => format!("{waiting} wait for {busy}"),
            Verdict::Unknown(Doubt::Unread(ranks)) => format!("unread {ranks}"),
            Verdict::Unknown(Doubt::Stopped(ranks)) => format!("stopped {ranks}"),
            Verdict::Unknown(Doubt::InCalls(ranks)) => format!("in calls {ranks}"),
            Verdict::Unknown(Doubt::NoLibrary) => "no library".into(),
            Verdict::Healthy => "healthy".into(),
        }
    }

    #[test]
    fn a_cycle_is_found_among_ranks_that_share_a_line_with_one_that_waits_for_a_busy_rank() {
        let cycle = [
            (Blocked, "1", "2"),
            (Blocked, "2", "1"),
            (Blocked, "0", "1,3"),
            (OutsideMpi, "3", ""),
        ];
        assert_eq!(judged(&cycle, false), "deadlock 1-2");
        assert_eq!(judged(&cycle, true), "0 wait for 3");
    }

    #[test]
    fn a_rank_that_has_ended_or_finalizes_releases_nobody() {
        assert_eq!(
            judged(&[(Blocked, "0-1", "2-3"), (Finalizing, "2", ""), (Ended, "3", "")], false),
            "deadlock 0-2"
        );
    }

    #[test]
    fn one_rank_that_is_not_blocked_decides_what_a_chain_is() {
        let chain =
            |last| judged(&[(Blocked, "0", "1"), (Blocked, "1-2", "2-3"), (last, "3", "")], false);
        assert_eq!(chain(OutsideMpi), "0-2 wait for 3");
        assert_eq!([InCallback, Communicating, NoLibrary].map(chain), ["healthy"; 3]);
        assert_eq!(chain(InMpi), "in calls 3");
        assert_eq!([Stalled, SeemsStalled, Polling].map(chain), ["stalled 0-3"; 3]);
        assert_eq!(chain(Stopped), "stopped 3");
        assert_eq!(judged(&[(Blocked, "0-2", "0-3")], false), "unread 3");
    }

    #[test]
    fn a_stall_needs_every_process_of_every_live_rank() {
        assert_eq!(judged(&[(Stalled, "0-2", ""), (Ended, "3", "")], false), "stalled 0-2");
        assert_eq!(judged(&[(Stalled, "0-3", ""), (OutsideMpi, "3", "")], false), "healthy");
        assert_eq!(judged(&[(Finalizing, "0-3", "")], false), "stalled 0-3");
        assert_eq!(judged(&[(NoLibrary, "0-3", "")], false), "no library");
    }
}

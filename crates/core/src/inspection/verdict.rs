//! The verdict on a job in which no message moves.
//!
//! A deadlock is a set of ranks that are all blocked in MPI, and that only ranks in the same set could
//! release. A rank counts as released by any one of the ranks that it waits for, even if it needs them all.
//! So some deadlocks are found late, but a job is never wrongly called deadlocked.

use super::command::RankGroup;
use super::hang::{Activity, Doing};
use crate::notation::IdSet;

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Deadlock(IdSet),
    /// Some ranks wait for those that are `busy` outside MPI.
    Waiting {
        waiting: IdSet,
        busy: IdSet,
    },
    None,
}

/// Judges one job of `size` ranks. A rank of which nothing is known may release any rank that waits for it.
/// In a job that `is_fault_tolerant`, any rank that can still run may release all others, by revoking a
/// communicator.
pub fn verdict(groups: &[(&Activity, &RankGroup)], size: u32, is_fault_tolerant: bool) -> Verdict {
    let ranks_of = |groups: &mut dyn Iterator<Item = &(&Activity, &RankGroup)>| {
        let mut ranks = IdSet::default();
        groups.for_each(|(_, group)| ranks.insert_all(&group.ranks));
        ranks
    };
    let doing =
        |doing: Doing| ranks_of(&mut groups.iter().filter(|(activity, _)| activity.doing == doing));
    let (finalizing, ended) = (doing(Doing::Finalizing), doing(Doing::Ended));
    let mut can_run =
        IdSet::below(size).without(&doing(Doing::Blocked)).without(&finalizing).without(&ended);
    let mut blocked: Vec<_> =
        groups.iter().filter(|(activity, _)| activity.doing == Doing::Blocked).collect();
    loop {
        let may_go_on = |(_, group): &mut &(_, &RankGroup)| {
            group.needs.overlaps(&can_run) || is_fault_tolerant && !can_run.is_empty()
        };
        let released = ranks_of(&mut blocked.extract_if(.., may_go_on));
        if released.is_empty() {
            break;
        }
        can_run.insert_all(&released);
    }
    if !blocked.is_empty() {
        let mut ranks = ranks_of(&mut blocked.into_iter());
        ranks.insert_all(&finalizing);
        return Verdict::Deadlock(ranks);
    }
    let (outside, mut busy) = (doing(Doing::OutsideMpi), IdSet::default());
    let mut with_known_peers: Vec<_> =
        groups.iter().filter(|(activity, _)| activity.names_its_peers()).collect();
    with_known_peers
        .iter()
        .for_each(|(_, group)| busy.insert_all(&group.needs.intersection(&outside)));
    let (mut waiting, mut awaited) = (IdSet::default(), busy.clone());
    while !awaited.is_empty() {
        let next = ranks_of(
            &mut with_known_peers.extract_if(.., |(_, group)| group.needs.overlaps(&awaited)),
        );
        waiting.insert_all(&next);
        awaited = next;
    }
    if busy.is_empty() { Verdict::None } else { Verdict::Waiting { waiting, busy } }
}

#[cfg(test)]
mod tests {
    use super::Doing::*;
    use super::*;

    /// The verdict on a job of four ranks. Each group is what it does, its ranks, and those that it needs.
    fn judged(groups: &[(Doing, &str, &str)], is_fault_tolerant: bool) -> String {
        let group = |ranks: &str, needs: &str| RankGroup {
            ranks: ranks.parse().unwrap(),
            needs: needs.parse().unwrap(),
            ..RankGroup::default()
        };
        let groups: Vec<_> = groups
            .iter()
            .map(|&(doing, ranks, needs)| (Activity::just(doing), group(ranks, needs)))
            .collect();
        match verdict(
            &groups.iter().map(|(activity, group)| (activity, group)).collect::<Vec<_>>(),
            4,
            is_fault_tolerant,
        ) {
            Verdict::Deadlock(ranks) => format!("deadlock {ranks}"),
            Verdict::Waiting { waiting, busy } => format!("{waiting} wait for {busy}"),
            Verdict::None => "none".into(),
        }
    }

    #[test]
    fn a_deadlock_is_a_set_that_only_its_own_ranks_could_release() {
        let cycle = [
            (Blocked, "1", "2"),
            (Blocked, "2", "1"),
            (Blocked, "0", "1,3"),
            (OutsideMpi, "3", ""),
        ];
        assert_eq!(judged(&cycle, false), "deadlock 1-2");
        assert_eq!(judged(&cycle, true), "0 wait for 3");
        assert_eq!(
            judged(&[(Blocked, "0-1", "2-3"), (Finalizing, "2", ""), (Ended, "3", "")], false),
            "deadlock 0-2"
        );
    }

    #[test]
    fn anything_less_is_none() {
        let chain =
            |last| judged(&[(Blocked, "0", "1"), (Blocked, "1-2", "2-3"), (last, "3", "")], false);
        assert_eq!(chain(OutsideMpi), "0-2 wait for 3");
        assert_eq!([InMpi, Stopped, Communicating].map(chain), ["none"; 3]);
        assert_eq!(judged(&[(Blocked, "0-2", "0-3")], false), "none", "rank 3's node is silent");
        assert_eq!(judged(&[(Finalizing, "0-3", "")], false), "none");
    }
}

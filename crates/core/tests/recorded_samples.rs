//! The verdict on what real jobs have shown. A file of `samples` is named after a case of t/src/mpi, which
//! ran under Open MPI 5 or MPICH. It has the job's size, and then the `activities` of `flux pmix why --json`.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;

use flux_pmix_core::inspection::evidence::{Activity, Doing, Message};
use flux_pmix_core::inspection::verdict::{Evidence, Verdict, verdict};
use flux_pmix_core::inspection::{RankGroup, WaitGraph};
use flux_pmix_core::notation::IdSet;
use serde::Deserialize;

#[derive(Deserialize)]
struct Row {
    ranks: String,
    doing: Doing,
    messages: Vec<Message>,
    for_ranks: String,
}

fn ranks(text: &str) -> IdSet {
    text.parse().unwrap()
}

/// The verdict if the `lost` ranks' nodes had not answered.
fn judged(case: &str, lost: &str) -> Verdict {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/samples/{case}.jsonl"));
    let text = fs::read_to_string(file).unwrap();
    let (size, rows) = text.split_once('\n').unwrap();
    let mut groups = Vec::new();
    for row in rows.lines().map(|line| serde_json::from_str::<Row>(line).unwrap()) {
        for rank in ranks(&row.ranks).without(&ranks(lost)).iter() {
            let group = RankGroup {
                waits: WaitGraph::of(rank, ranks(&row.for_ranks)),
                ..RankGroup::of(rank, 0)
            };
            groups.push((
                Activity { messages: row.messages.clone(), ..Activity::just(row.doing) },
                group,
            ));
        }
    }
    let (size, unsampled) = (size.parse().unwrap(), IdSet::default());
    verdict(&Evidence {
        groups: &groups,
        unsampled,
        size,
        is_fault_tolerant: false,
        has_busy_relative: false,
    })
}

#[test]
fn each_job_gets_its_verdict() {
    for case in ["wrong_tag", "cycle", "all_send", "early_finalize"] {
        assert_eq!(judged(case, ""), Verdict::Deadlock(ranks("0-3")), "{case}");
    }
    assert_eq!(judged("hidden_cycle", ""), Verdict::Deadlock(ranks("0-1")));
    assert_eq!(
        judged("busy_rank", ""),
        Verdict::Waiting { waiting: ranks("0,2-3"), busy: ranks("1") }
    );
    for case in ["generalized_request", "polling", "mpich_unsent"] {
        assert_eq!(judged(case, ""), Verdict::Stalled(ranks("0-1")), "{case}");
    }
    for case in ["slow_operator", "tight_loop"] {
        assert_eq!(judged(case, ""), Verdict::Healthy, "{case}");
    }
}

#[test]
fn a_rank_that_is_not_seen_may_release_those_behind_it_and_no_others() {
    assert_eq!(judged("all_send", "3"), Verdict::Deadlock(ranks("0-1")));
    assert_eq!(judged("cycle", "0"), Verdict::Deadlock(ranks("1-3")));
    for (case, lost) in
        [("cycle", "1"), ("wrong_tag", "0"), ("early_finalize", "1"), ("polling", "0")]
    {
        assert!(matches!(judged(case, lost), Verdict::Unknown(_)), "{case}");
    }
}

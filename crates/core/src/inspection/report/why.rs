//! The report on a job that may hang: the verdict in a sentence, and a line for each thing that ranks do.

use std::time::Duration;

use super::data::{ActivityRow, JobReport, Ranks, Report, VerdictName, columns};
use crate::inspection::command::{RankGroup, Relation};
use crate::inspection::hang::{Activity, Direction, Doing, Message};
use crate::inspection::verdict::{Verdict, verdict};
use crate::notation::IdSet;
use crate::notation::hostlist::shortened;

/// The most rows in the table that is printed to the job's own output.
const MOST_ROWS: usize = 40;

/// Adds the verdict and its rows to `job`. `ranks_in` gives the count and hosts of some of a group's ranks.
pub fn judge(
    job: &mut JobReport,
    groups: &[(&Activity, &RankGroup)],
    quiet_for: Duration,
    is_fault_tolerant: bool,
    ranks_in: impl Fn(&IdSet, &RankGroup) -> Ranks,
) {
    // A child's size is not known if its parent's node is silent. The largest size is then assumed, which
    // adds ranks of which nothing is known.
    let size = job.size.unwrap_or(IdSet::MAX);
    let (quiet, verdict) =
        (format!("{} s", quiet_for.as_secs_f64()), verdict(groups, size, is_fault_tolerant));
    let is_any = |doing| groups.iter().any(|(activity, _)| activity.doing == doing);
    let (name, summary, mut concerned) = match &verdict {
        Verdict::Deadlock(ranks) => {
            let who = match (ranks.len(), size) {
                (1, _) => format!("rank {ranks} waits for what no rank can send"),
                (count, size) if count == size => format!("all {size} ranks wait for each other"),
                (count, _) => format!("{count} ranks wait only for each other"),
            };
            (
                VerdictName::Deadlock,
                format!("deadlock: no message has moved for {quiet}, and {who}"),
                ranks.clone(),
            )
        }
        Verdict::Waiting { waiting, busy } => {
            let (verb, is) = (
                if waiting.len() == 1 { "waits" } else { "wait" },
                if busy.len() == 1 { "is" } else { "are" },
            );
            let summary = format!(
                "{} {verb} for {}, which {is} busy outside MPI; no message has moved between them for {quiet}",
                named(waiting),
                named(busy)
            );
            (VerdictName::Waiting, summary, waiting.clone())
        }
        Verdict::None if !job.unsampled.is_empty() => (
            VerdictName::Unknown,
            "no verdict, as not all ranks and their messages can be read".into(),
            IdSet::default(),
        ),
        Verdict::None if is_any(Doing::Communicating) => {
            (VerdictName::None, "messages are moving".into(), IdSet::default())
        }
        Verdict::None => {
            (VerdictName::None, "no rank is known to wait in vain".into(), IdSet::default())
        }
    };
    if let Verdict::Waiting { busy, .. } = &verdict {
        concerned.insert_all(busy);
    }
    for &(activity, group) in groups {
        let is_about_peers = activity
            .messages
            .iter()
            .any(|it| matches!(it.direction, Direction::From | Direction::To));
        let parts: Vec<_> = match is_about_peers && group.peers.len() == group.ranks.len() as usize
        {
            true => group.peers.iter().map(|(&rank, needs)| (IdSet::one(rank), needs)).collect(),
            false => [group.ranks.intersection(&concerned), group.ranks.without(&concerned)]
                .map(|ranks| (ranks, &group.needs))
                .into(),
        };
        for (ranks, needs) in parts.into_iter().filter(|(ranks, _)| !ranks.is_empty()) {
            let Activity { doing, call, place, messages } = activity.clone();
            let (for_ranks, in_verdict) = (needs.to_string(), ranks.overlaps(&concerned));
            job.activities.push(ActivityRow {
                ranks: ranks_in(&ranks, group),
                doing,
                call,
                place,
                messages,
                for_ranks,
                in_verdict,
            });
        }
    }
    // Ranks that the verdict is about come first, and small groups before large ones: the few ranks that
    // differ are the likely cause.
    job.activities.sort_by_cached_key(|row| {
        (
            !row.in_verdict,
            row.ranks.count,
            row.ranks.ranks.parse::<IdSet>().ok().and_then(|it| it.first()),
        )
    });
    (job.verdict, job.summary) = (Some(name), Some(summary));
}

fn named(ranks: &IdSet) -> String {
    listed(&ranks.to_string())
}

fn listed(ranks: &str) -> String {
    format!(
        "{} {}",
        if ranks.contains([',', '-']) { "ranks" } else { "rank" },
        shortened(ranks, 30)
    )
}

/// The text of `flux pmix why`, with every row.
pub fn as_why(report: &Report) -> String {
    let mut text = String::new();
    for job in &report.jobs {
        text += &(job.heading() + "\n");
        text.extend(
            job.summary
                .iter()
                .map(|summary| format!("{summary}\n{}", table(job.activities.iter()))),
        );
        text.extend(
            job.unsampled.iter().map(|row| format!("  {}: {}\n", row.ranks.in_words(), row.cause)),
        );
    }
    text.extend(report.silence().map(|line| line + "\n"));
    text
}

/// The text for the job's own output, with only the ranks that the verdict is about.
pub fn as_alert(job: &JobReport) -> String {
    let rows: Vec<_> = job.activities.iter().filter(|row| row.in_verdict).collect();
    let subject = if job.relation == Relation::Own {
        String::new()
    } else {
        format!("spawned job {}: ", job.namespace)
    };
    let rest = rows
        .len()
        .checked_sub(MOST_ROWS + 1)
        .map(|more| format!("  and {} more lines\n", more + 1));
    let summary = job.summary.as_deref().unwrap_or_default();
    format!(
        "flux-pmix: {subject}{summary}\n{}{}",
        table(rows.into_iter().take(MOST_ROWS)),
        rest.unwrap_or_default()
    )
}

fn table<'a>(rows: impl Iterator<Item = &'a ActivityRow>) -> String {
    let cells = |row: &ActivityRow| {
        let who = match row.ranks.count {
            1 => format!("  rank {} ({})", row.ranks.ranks, row.ranks.hosts),
            _ => format!("  {}", listed(&row.ranks.ranks)),
        };
        let place = row.place.as_ref().map(|frame| match frame.source() {
            Some(source) => format!("{source} in {}", frame.function),
            None => format!("in {}", frame.function),
        });
        [who + "  ", what(row) + "  ", place.unwrap_or_default()]
    };
    columns(&rows.map(cells).collect::<Vec<_>>())
}

fn what(row: &ActivityRow) -> String {
    let call = row.call.as_deref().unwrap_or("MPI");
    let peers = listed(&row.for_ranks);
    let message = |Message { direction, tag, communicator }: &Message| {
        let peer = match direction {
            Direction::From => Some(format!(" from {peers}")),
            Direction::FromAny => Some(" from any rank".into()),
            Direction::To => Some(format!(" to {peers}")),
            Direction::Unknown | Direction::Collective => None,
        };
        let is_receive = matches!(direction, Direction::From | Direction::FromAny);
        let tag = tag.map(|tag| format!(", tag {tag}")).or(is_receive.then(|| ", any tag".into()));
        peer.into_iter()
            .chain(tag)
            .chain(communicator.iter().map(|name| format!(", {name}")))
            .collect::<String>()
    };
    match row.doing {
        Doing::Blocked | Doing::Finalizing => {
            call.to_owned() + &row.messages.iter().map(message).collect::<Vec<_>>().join(";")
        }
        Doing::InMpi => format!("in {call}"),
        Doing::OutsideMpi => "outside MPI".into(),
        Doing::Stopped => "stopped, or under a debugger".into(),
        Doing::Communicating => "communicating".into(),
        Doing::Ended => "ended".into(),
    }
}

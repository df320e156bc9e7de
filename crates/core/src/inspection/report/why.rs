//! The report on a job that may hang: the verdict in a sentence, and a line for each thing that ranks do.

use std::time::Duration;

use super::data::{ActivityRow, JobReport, Ranks, Report, VerdictName, columns};
use crate::inspection::command::{RankGroup, Relation};
use crate::inspection::evidence::{Activity, Direction, Doing, Message};
use crate::inspection::frame::Frame;
use crate::inspection::verdict::{Doubt, Evidence, Verdict, verdict};
use crate::notation::IdSet;
use crate::notation::hostlist::shortened;

/// The most rows in the table that is printed to the job's own output.
const MOST_ROWS: usize = 40;

/// In a group of up to this many ranks, each has a row of its own, with its own peers.
const MOST_RANKS_APART: u32 = 4;

/// Adds the verdict and its rows to `job`. `ranks_in` gives the count and hosts of some of a group's ranks.
pub fn judge(
    job: &mut JobReport,
    evidence: &Evidence,
    quiet_for: Duration,
    ranks_in: impl Fn(&IdSet, &RankGroup) -> Ranks,
) {
    let verdict = verdict(evidence);
    let (name, concerned) = match &verdict {
        Verdict::Deadlock(ranks) => (VerdictName::Deadlock, ranks.clone()),
        Verdict::Stalled(ranks) => (VerdictName::Stalled, ranks.clone()),
        Verdict::Waiting { waiting, busy } => {
            let mut ranks = waiting.clone();
            ranks.insert_all(busy);
            (VerdictName::Waiting, ranks)
        }
        Verdict::Unknown(_) => (VerdictName::Unknown, IdSet::default()),
        Verdict::Healthy => (VerdictName::Healthy, IdSet::default()),
    };
    for (activity, group) in evidence.groups {
        let is_about_peers = activity
            .messages
            .iter()
            .any(|it| matches!(it.direction, Direction::From | Direction::To));
        let parts: Vec<_> = match is_about_peers && group.ranks.len() <= MOST_RANKS_APART {
            true => group.ranks.iter().map(IdSet::one).collect(),
            false => vec![group.ranks.intersection(&concerned), group.ranks.without(&concerned)],
        };
        for ranks in parts.into_iter().filter(|ranks| !ranks.is_empty()) {
            let Activity { doing, call, place, messages, root } = activity.clone();
            job.activities.push(ActivityRow {
                ranks: ranks_in(&ranks, group),
                doing,
                call,
                place,
                messages,
                root,
                workers: group.workers.to_string(),
                for_ranks: group.waits.peers_of(&ranks).to_string(),
                in_verdict: ranks.overlaps(&concerned),
            });
        }
    }
    // Ranks that the verdict is about come first, and small groups before large ones: the few ranks that
    // differ are the likely cause.
    job.activities.sort_by_cached_key(|row| {
        (
            !row.in_verdict,
            row.ranks.count,
            row.workers.parse::<IdSet>().map_or(0, |workers| workers.len()),
            row.ranks.ranks.parse::<IdSet>().ok().and_then(|it| it.first()),
        )
    });
    (job.verdict, job.summary) = (Some(name), Some(summary(&verdict, evidence, quiet_for)));
}

fn summary(verdict: &Verdict, evidence: &Evidence, quiet_for: Duration) -> String {
    let quiet = format!("{} s", quiet_for.as_secs_f64());
    let is = |ranks: &IdSet| if ranks.len() == 1 { "is" } else { "are" };
    match verdict {
        Verdict::Deadlock(ranks) => {
            let who = match ranks.len() {
                1 => format!("rank {ranks} waits for what no rank can send"),
                count if count == evidence.size => format!("all {count} ranks wait for each other"),
                count => format!("{count} ranks wait only for each other"),
            };
            format!("deadlock: no message has moved for {quiet}, and {who}")
        }
        Verdict::Stalled(ranks) => {
            let (who, calls) = match ranks.len() {
                1 if evidence.groups.len() == 1 => (format!("rank {ranks} has"), "call"),
                1 => (format!("rank {ranks} has"), "calls"),
                count if count == evidence.size => (format!("all {count} ranks have"), "calls"),
                count => (format!("the {count} remaining ranks have"), "calls"),
            };
            match evidence.ranks_that(|doing| doing == Doing::SeemsStalled).is_empty() {
                true => format!("stalled: {who} been in the same {calls} for {quiet}"),
                false => {
                    format!("stalled: {who} been in the same {calls} at each look for {quiet}")
                }
            }
        }
        Verdict::Waiting { waiting, busy } => format!(
            "{} {} for {}, which {} busy outside MPI; no message has moved between them for {quiet}",
            named(waiting),
            if waiting.len() == 1 { "waits" } else { "wait" },
            named(busy),
            is(busy),
        ),
        Verdict::Unknown(Doubt::Unread(ranks)) => {
            format!("cannot tell: {} could not be sampled", named(ranks))
        }
        Verdict::Unknown(Doubt::Stopped(ranks)) => {
            format!("cannot tell: {} {} stopped, or under a debugger", named(ranks), is(ranks))
        }
        Verdict::Unknown(Doubt::InCalls(ranks)) => format!(
            "cannot tell: {} {} in MPI, but may have just come, or move data, or have a thread at work",
            named(ranks),
            is(ranks)
        ),
        Verdict::Unknown(Doubt::NoLibrary) => {
            "cannot tell: no rank has loaded a shared library of MPI, NCCL or PyTorch".into()
        }
        Verdict::Healthy => {
            let active =
                evidence.ranks_that(|doing| doing != Doing::Ended && !doing.stands_still());
            if !evidence.ranks_that(|doing| doing == Doing::Communicating).is_empty() {
                "healthy: ranks are communicating".into()
            } else if !active.is_empty() {
                format!("healthy: {} {} not waiting for others", named(&active), is(&active))
            } else if evidence.has_busy_relative {
                "healthy: a job that its ranks may wait for goes on".into()
            } else {
                "healthy: all ranks have ended".into()
            }
        }
    }
}

fn named(ranks: &IdSet) -> String {
    listed(&ranks.to_string())
}

fn listed(ranks: &str) -> String {
    counted("rank", ranks)
}

/// As in "worker 3" or "workers 0-2".
fn counted(noun: &str, ids: &str) -> String {
    let plural = if ids.contains([',', '-']) { "s" } else { "" };
    format!("{noun}{plural} {}", shortened(ids, 30))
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
        let mut who = match row.ranks.count {
            1 => format!("  rank {} ({})", row.ranks.ranks, row.ranks.hosts),
            _ => format!("  {}", listed(&row.ranks.ranks)),
        };
        if !row.workers.is_empty() {
            who += &format!(", {}", counted("worker", &row.workers));
        }
        let place = row.place.as_ref().map(Frame::as_place);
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
    let root = row.root.map(|root| format!(", root {root}")).unwrap_or_default();
    match row.doing {
        Doing::Blocked | Doing::Finalizing | Doing::Stalled | Doing::SeemsStalled => {
            let messages: Vec<_> = row.messages.iter().map(message).collect();
            format!("{call}{root}{}", messages.join(";"))
        }
        Doing::Polling => format!("{call}, over and over"),
        Doing::InMpi => format!("in {call}"),
        Doing::InCallback => format!("in its own code, within {call}"),
        Doing::OutsideMpi => "outside MPI".into(),
        Doing::NoLibrary => "no communication library".into(),
        Doing::Stopped => "stopped, or under a debugger".into(),
        Doing::Communicating => "communicating".into(),
        Doing::Ended => "ended".into(),
    }
}

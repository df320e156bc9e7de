//! The text and the picture of `flux pmix stacks`: the ranks' stacks as one tree.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::data::{JobReport, Report, StackRow, columns};
use crate::inspection::frame::Frame;
use crate::notation::IdSet;
use crate::notation::hostlist::shortened;

/// A stack is marked as the odd one out if the commonest stack has at least this many times as many ranks.
const ODD_RATIO: u32 = 3;

/// One call, with the ranks that are in it.
struct Call<'a> {
    frame: &'a Frame,
    depth: usize,
    ranks: IdSet,
    /// If a stack that is the odd one out ends in this call, the hosts of its ranks.
    odd_on: Option<&'a str>,
}

/// Each call comes before the calls that it makes, and the branch with most ranks first.
fn calls(job: &JobReport) -> Vec<Call<'_>> {
    let commonest = job.stacks.iter().map(|row| row.ranks.count).max().unwrap_or(0);
    let ranks_of = |rows: &[&StackRow]| {
        let mut ranks = IdSet::default();
        rows.iter().for_each(|row| ranks.insert_all(&row.ranks.ranks.parse().unwrap_or_default()));
        ranks
    };
    let (mut calls, mut pending) =
        (Vec::new(), vec![(None, job.stacks.iter().collect::<Vec<_>>())]);
    while let Some((call, rows)) = pending.pop() {
        let depth = call.as_ref().map_or(0, |call: &Call| call.depth + 1);
        calls.extend(call);
        let mut callees = BTreeMap::<_, Vec<_>>::new();
        for row in rows {
            if let Some(frame) = row.frames.get(depth) {
                callees.entry(frame).or_default().push(row);
            }
        }
        let first = pending.len();
        for (frame, rows) in callees {
            let is_odd = |row: &&&StackRow| {
                row.frames.len() == depth + 1 && row.ranks.count * ODD_RATIO <= commonest
            };
            let odd_on = rows.iter().find(is_odd).map(|row| row.ranks.hosts.as_str());
            pending.push((Some(Call { frame, depth, ranks: ranks_of(&rows), odd_on }), rows));
        }
        pending[first..].sort_by_key(|(call, _)| {
            call.as_ref().map(|call| (call.ranks.len(), Reverse(call.ranks.first())))
        });
    }
    calls
}

fn label(frame: &Frame) -> String {
    frame
        .source()
        .map_or(frame.function.clone(), |source| format!("{} at {source}", frame.function))
}

pub fn as_tree(report: &Report) -> String {
    let mut text = String::new();
    for job in &report.jobs {
        text += &(job.heading() + "\n");
        if !job.stacks.is_empty() {
            let mut rows = vec![["RANKS", "COUNT", "CALL"].map(str::to_owned)];
            rows.extend(calls(job).into_iter().map(|Call { frame, depth, ranks, odd_on }| {
                let mark =
                    odd_on.map(|hosts| format!("  <- odd one out, on {}", shortened(hosts, 40)));
                let call = "  ".repeat(depth) + &label(frame) + &mark.unwrap_or_default();
                [shortened(&ranks.to_string(), 20), ranks.len().to_string(), call]
            }));
            text += &columns(&rows);
        }
        for row in &job.unsampled {
            text += &format!("no stack of {}: {}\n", row.ranks.in_words(), row.cause);
        }
    }
    text.extend(report.silence().map(|line| line + "\n"));
    text
}

/// The tree for Graphviz. The ranks label the arrows, and a stack that is the odd one out ends in red.
pub fn as_dot(report: &Report) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let (mut text, mut count) = ("digraph stacks {\n  node [shape=box];\n".to_owned(), 0);
    let mut add = |label: &str, color: &str, caller: Option<(usize, String)>| {
        count += 1;
        text += &format!("  n{count} [label={}, color={color}];\n", quoted(label));
        if let Some((caller, ranks)) = caller {
            text += &format!("  n{caller} -> n{count} [label={}];\n", quoted(&ranks));
        }
        count
    };
    for job in &report.jobs {
        let mut callers = vec![add(&job.heading(), "black", None)];
        for row in &job.unsampled {
            let arrow = Some((callers[0], shortened(&row.ranks.ranks, 40)));
            add(&format!("no stack: {}", row.cause), "gray", arrow);
        }
        for Call { frame, depth, ranks, odd_on } in calls(job) {
            callers.truncate(depth + 1);
            let arrow = Some((callers[depth], shortened(&ranks.to_string(), 40)));
            callers.push(add(&label(frame), if odd_on.is_some() { "red" } else { "black" }, arrow));
        }
    }
    if let Some(line) = report.silence() {
        add(&line, "gray", None);
    }
    text + "}\n"
}

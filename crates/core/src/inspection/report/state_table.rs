//! The text of `flux pmix ps`.

use super::data::{Report, StateRow, Waiting, columns};
use crate::notation::hostlist::shortened;

pub fn as_table(report: &Report) -> String {
    let mut text = String::new();
    for job in &report.jobs {
        text += &(job.heading() + "\n");
        if !job.states.is_empty() {
            let mut rows = vec![["RANKS", "COUNT", "HOSTS", "PIDS", "STATE"].map(str::to_owned)];
            rows.extend(job.states.iter().map(cells));
            text += &columns(&rows);
        }
    }
    text.extend(report.silence().map(|line| line + "\n"));
    text
}

fn cells(row: &StateRow) -> [String; 5] {
    let mut pids: Vec<_> = row.pids.iter().map(|process| process.pid.to_string()).collect();
    if pids.is_empty() {
        pids.push("-".into());
    } else if pids.len() < row.ranks.count as usize {
        pids.push("...".into());
    }
    let state = match (&row.waiting, &row.ending) {
        (Some(waiting), _) => wait_in_words(waiting),
        (_, Some(how)) => format!("ended: {how}"),
        _ => row.state.clone(),
    };
    let (ranks, hosts) = (shortened(&row.ranks.ranks, 20), shortened(&row.ranks.hosts, 20));
    [ranks, row.ranks.count.to_string(), hosts, pids.join(","), state]
}

fn wait_in_words(Waiting { call, for_ranks, for_jobs, seconds }: &Waiting) -> String {
    let awaited = if !for_ranks.is_empty() {
        let noun = if for_ranks.contains([',', '-']) { "ranks" } else { "rank" };
        format!("{noun} {}", shortened(for_ranks, 20))
    } else if for_jobs.is_empty() {
        "messages between nodes".to_owned()
    } else {
        format!("job {}", shortened(&for_jobs.join(","), 20))
    };
    format!("waiting {seconds:.0} s in {call} for {awaited}")
}

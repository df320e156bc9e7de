//! The wording of the warning about a long wait.

use super::messages::WaitGroup;
use crate::exchange::{Kind, Stage};
use crate::job::{BrokerRank, JobMap, NodeIndex};
use crate::notation::{IdSet, hostlist};

/// A list is cut after about this many characters.
const LIST_LIMIT: usize = 70;

/// The warning about one group's wait. The `dead` ranks are not listed as awaited. `silent` has the
/// broker ranks of the nodes that gave no report.
pub fn text(job: &JobMap, group: &WaitGroup, dead: &IdSet, silent: &IdSet) -> String {
    let missing = match group.kind {
        Some(_) => group.members.without(&group.waiting).without(dead),
        None => group.members.clone(),
    };
    let awaited = if !missing.is_empty() {
        let nodes = job.layout.nodes_of(&missing);
        let hosts = hostlist::compress(nodes.iter().map(|node| job.host_name(NodeIndex(node))));
        let counts = format!(
            "{} of {} ranks, on {} of {} nodes",
            missing.len(),
            job.size(),
            nodes.len(),
            job.hosts.len()
        );
        format!("{} on {} ({counts})", ranks(&missing), shortened(hosts))
    } else if group.other_jobs.is_empty() {
        "messages between nodes".to_owned()
    } else {
        let jobs = group.other_jobs.iter().map(|job| format!("job {job}"));
        shortened(jobs.collect::<Vec<_>>().join(","))
    };
    let (subject, seconds) = (subject(group), group.age.as_secs_f64().round());
    let verb = if group.waiting.len() == 1 { "waits" } else { "wait" };
    let text = format!(
        "{subject} has waited {seconds} s for {awaited}; {} {verb} in it",
        ranks(&group.waiting)
    );
    if silent.is_empty() {
        return text;
    }
    let hosts = hostlist::compress(silent.iter().map(|broker| job.host_at(BrokerRank(broker))));
    format!("{text}; no answer comes from {}", shortened(hosts))
}

/// What the ranks wait in, as an MPI user knows it.
pub fn subject(group: &WaitGroup) -> &'static str {
    match (&group.kind, group.stage) {
        (_, Some(Stage::StartUp)) => "start-up (MPI_Init)",
        (_, Some(Stage::Finalize)) => "MPI_Finalize",
        (None, _) => "a get (of a rank's address or other data)",
        (Some(Kind::Connect), _) => {
            "a connect (MPI_Comm_spawn, MPI_Comm_connect or MPI_Comm_accept)"
        }
        (Some(Kind::Group(_)), _) => "a group construction (MPI_Comm_create_from_group)",
        (Some(Kind::Fence), _) if group.other_jobs.is_empty() => "a fence",
        (Some(Kind::Fence), _) => "a fence with another job (MPI_Comm_disconnect)",
        (Some(Kind::Disconnect), _) => "a disconnect",
    }
}

fn ranks(ranks: &IdSet) -> String {
    format!("{} {}", if ranks.len() == 1 { "rank" } else { "ranks" }, shortened(ranks.to_string()))
}

fn shortened(list: String) -> String {
    hostlist::shortened(&list, LIST_LIMIT)
}

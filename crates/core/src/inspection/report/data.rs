//! The form of `--json`, which docs/debugging.md promises to scripts.

use serde::{Deserialize, Serialize};

use crate::inspection::command::Relation;
use crate::inspection::evidence::{Doing, Message};
use crate::inspection::frame::Frame;
use crate::job::Rank;
use crate::notation::hostlist::shortened;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The job that was asked comes first.
    pub jobs: Vec<JobReport>,
    /// That job's ranks on the nodes that gave no answer.
    pub silent: Option<Ranks>,
    /// For `why`: the most serious of the jobs' verdicts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<VerdictName>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum VerdictName {
    #[serde(rename = "none")]
    Healthy,
    Unknown,
    Waiting,
    Stalled,
    Deadlock,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActivityRow {
    #[serde(flatten)]
    pub ranks: Ranks,
    pub doing: Doing,
    pub call: Option<String>,
    pub place: Option<Frame>,
    pub messages: Vec<Message>,
    pub root: Option<u32>,
    /// An idset of the processes that are meant, if the ranks are launchers such as torchrun.
    pub workers: String,
    /// An idset of the ranks that could release these.
    pub for_ranks: String,
    /// Whether the verdict is about these ranks.
    pub in_verdict: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobReport {
    pub namespace: String,
    pub relation: Relation,
    /// The host's job that it runs in.
    pub id: Option<String>,
    pub size: Option<u32>,
    pub hosts: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub states: Vec<StateRow>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stacks: Vec<StackRow>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unsampled: Vec<UnsampledRow>,
    /// For `release`: the ranks that were held, and have been released.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reached: Option<Ranks>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub activities: Vec<ActivityRow>,
    /// The verdict on this job, and the same in a sentence.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<VerdictName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<String>,
}

/// Some ranks as an idset, their number, and their hosts as a host list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ranks {
    pub ranks: String,
    pub count: u32,
    pub hosts: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateRow {
    #[serde(flatten)]
    pub ranks: Ranks,
    pub state: String,
    pub waiting: Option<Waiting>,
    pub ending: Option<String>,
    pub pids: Vec<ProcessId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub rank: Rank,
    pub pid: i32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    pub call: String,
    pub for_ranks: String,
    pub for_jobs: Vec<String>,
    pub seconds: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StackRow {
    #[serde(flatten)]
    pub ranks: Ranks,
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnsampledRow {
    #[serde(flatten)]
    pub ranks: Ranks,
    pub cause: String,
}

impl Ranks {
    /// Such as "ranks 0-3 on node[1-2]".
    pub fn in_words(&self) -> String {
        let noun = if self.count == 1 { "rank" } else { "ranks" };
        format!("{noun} {} on {}", shortened(&self.ranks, 40), shortened(&self.hosts, 70))
    }
}

impl Report {
    pub fn silence(&self) -> Option<String> {
        self.silent.as_ref().map(|silent| format!("no answer comes from {}", silent.in_words()))
    }
}

impl JobReport {
    pub fn heading(&self) -> String {
        let (id, name) = (self.id.as_deref().unwrap_or_default(), &self.namespace);
        let subject = match self.relation {
            Relation::Own => format!("job {id} ({name})"),
            Relation::Spawned if id.is_empty() => format!("spawned job {name}"),
            Relation::Spawned => format!("spawned job {name}, in job {id}"),
            Relation::Connected => format!("connected job {name}, in job {id}"),
        };
        match (self.size, &self.hosts) {
            (Some(1), Some(hosts)) => format!("{subject}: 1 rank on {hosts}"),
            (Some(size), Some(hosts)) => {
                format!("{subject}: {size} ranks on {}", shortened(hosts, 40))
            }
            _ => subject,
        }
    }
}

/// Lines in which all cells but the last are padded to their column's width.
pub fn columns<const N: usize>(rows: &[[String; N]]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..N - 1).map(|column| width(column).unwrap_or(0)).chain([0]).collect();
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

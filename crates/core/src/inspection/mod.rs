//! Inspecting a running job: the commands, what nodes find, the verdict on a hang, and the report that
//! users read.

pub mod command;
pub mod evidence;
mod frame;
mod record;
pub mod report;
pub mod verdict;
mod wait_graph;

pub use command::{
    Command, Finding, Findings, LocalRank, RankGroup, RankState, RelatedJob, Relation,
    SAMPLING_LIMIT, StackOptions,
};
pub use frame::Frame;
pub use record::Record;
pub use wait_graph::WaitGraph;

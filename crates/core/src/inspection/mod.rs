//! Inspecting a running job: the commands, what nodes find, the verdict on a hang, and the report that
//! users read.

pub mod command;
mod frame;
pub mod hang;
pub mod report;
mod verdict;
mod wait_graph;

pub use command::{
    Command, Finding, Findings, LocalRank, RankGroup, RankState, RelatedJob, Relation,
    SAMPLING_LIMIT, StackOptions,
};
pub use frame::Frame;
pub use wait_graph::WaitGraph;

//! What is found when a job is looked into, the verdict on that, and the report that users read.

pub mod command;
mod frame;
pub mod hang;
pub mod report;
mod verdict;

pub use command::{
    Command, Finding, Findings, LocalRank, RankGroup, RankState, RelatedJob, Relation,
    SAMPLING_LIMIT, StackOptions,
};
pub use frame::Frame;

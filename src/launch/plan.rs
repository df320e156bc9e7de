//! What a job of our own making is told of its programs and their placement. Under Flux it is a
//! shell option.

use std::ffi::CStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::resource_set::CoreCounts;
use crate::job::App;
use crate::job::mapping::Mapping;

pub const OPTION: &CStr = c"pmix-plan";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    /// Empty unless `mpiexec` has made the job.
    pub apps: Vec<App>,
    pub rules: Option<MpirunRules>,
    /// One for each program.
    pub mappings: Vec<Mapping>,
    /// The cores of the jobs that it descends from, which its own children cannot wait for.
    pub held: CoreCounts,
}

/// With these, as under mpirun, the first rank that fails ends the job.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MpirunRules {
    pub time_limit: Option<Duration>,
    pub report_bindings: bool,
    /// What to print at the time limit.
    pub reports_states: bool,
    pub reports_stacks: bool,
}

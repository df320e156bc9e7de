//! The shell option by which a job of our own making learns what its jobspec cannot say.

use std::ffi::CStr;

use serde::{Deserialize, Serialize};

use super::resource_set::CoreCounts;
use crate::model::{App, Origin, Rules};

pub const OPTION: &CStr = c"pmix-plan";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    pub apps: Vec<App>,
    pub rules: Rules,
    /// For a spawned job.
    pub origin: Option<Origin>,
    /// The cores of the jobs that it descends from, which its own children cannot wait for.
    pub held: CoreCounts,
}

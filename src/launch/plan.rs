//! What a Flux job of our own making is told, in a shell option, of how it was placed.

use std::ffi::CStr;

use serde::{Deserialize, Serialize};

use super::resource_set::CoreCounts;
use crate::job::mapping::Mapping;

pub const OPTION: &CStr = c"pmix-plan";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    /// One for each program.
    pub mappings: Vec<Mapping>,
    /// The cores of the jobs that it descends from, which its own children cannot wait for.
    pub held: CoreCounts,
}

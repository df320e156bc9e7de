//! The programs of a job. PMIx calls each an application, and MPI numbers them in `MPI_APPNUM`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::idset::IdSet;
use super::names::Rank;

/// Environment variables by name.
pub type Variables = BTreeMap<String, String>;

/// One program of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct App {
    pub ranks: IdSet,
    pub argv: Vec<String>,
    pub cwd: String,
    /// What a spawned program gets beyond the job's environment.
    pub variables: Variables,
}

impl App {
    pub(crate) const PSET: &str = "FLUX_PMIX_PSET";

    /// The process set that its ranks form, if any.
    pub(crate) fn pset(&self) -> Option<&String> {
        self.variables.get(Self::PSET)
    }

    /// The rank's program and its number.
    pub fn of(apps: &[Self], rank: Rank) -> Option<(u32, &Self)> {
        (0..).zip(apps).find(|(_, app)| app.ranks.contains(rank))
    }
}

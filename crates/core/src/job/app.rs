//! The programs of a job. PMIx calls each an application, and MPI numbers them in `MPI_APPNUM`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::mapping::Mapping;
use crate::notation::IdSet;

/// Environment variables by name.
pub type Variables = BTreeMap<String, String>;

/// One program of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct App {
    pub ranks: IdSet,
    pub argv: Vec<String>,
    pub cwd: String,
    /// The variables that a spawned program gets in addition to the job's environment.
    pub variables: Variables,
    pub mapping: Mapping,
    /// The process set that its ranks form.
    pub pset: Option<String>,
}

impl App {
    /// Whether the ranks are the brokers of a nested Flux instance.
    pub fn starts_flux(&self) -> bool {
        matches!(&self.argv[..], [program, command, ..]
            if program.rsplit('/').next() == Some("flux") && (command == "broker" || command == "start"))
    }
}

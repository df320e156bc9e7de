//! Which libpmix serves a job's node.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flux_pmix_libpmix::locate::{self, Choice, Reason};
use flux_pmix_libpmix::preload_needs_of;

use crate::model::JobSpec;
use crate::pmix::Library;

pub fn load_for(job: &JobSpec) -> Result<&'static Library> {
    let choice = choose(job);
    preload_needs_of(&choice.path, &job.variables);
    Library::load(choice)
}

fn choose(job: &JobSpec) -> Choice {
    if let Some(path) = job.origin.as_ref().and_then(|origin| origin.library.as_ref()) {
        return Choice { path: path.into(), reason: Reason::Parent };
    }
    // Every node considers all of the programs, so that all choose alike.
    let programs: Vec<PathBuf> = job
        .apps
        .iter()
        .flat_map(|app| locate::programs_in(&app.argv, Path::new(&app.cwd), &job.variables))
        .collect();
    locate::choose_for(&programs, job.options.library.as_deref(), &job.variables)
}

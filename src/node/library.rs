//! Which libpmix serves a job's node.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flux_pmix_libpmix::locate::{self, Choice, Reason};
use flux_pmix_libpmix::preload_needs_of;

use crate::job::Job;
use crate::job::spawn::Origin;
use crate::pmix::Library;

/// The variable of a spawned job's first program that names the libpmix of its parent.
const PARENTS_LIBRARY: &str = "FLUX_PMIX_PARENT_LIBRARY";

pub fn load_for(job: &Job) -> Result<&'static Library> {
    let choice = choose(job);
    preload_needs_of(&choice.path, &job.variables);
    Library::load(choice)
}

fn choose(job: &Job) -> Choice {
    if let Some(path) = job.apps.first().and_then(|app| app.variables.get(PARENTS_LIBRARY)) {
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

/// Has a spawned job use `library` too, whatever its own programs link.
pub fn hand_down(library: &Library, child: &mut Origin) {
    if let Some(app) = child.apps.first_mut() {
        let path = library.choice.path.display().to_string();
        app.variables.insert(PARENTS_LIBRARY.into(), path);
    }
}

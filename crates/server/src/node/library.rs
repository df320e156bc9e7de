//! Which libpmix serves a job's node, and what is known of the MPI that its ranks use.

use std::path::{Path, PathBuf};

use anyhow::Result;
use flux_pmix_core::job::{App, JobSpec, NodeSpec, Variables};
use flux_pmix_libpmix::locate::{self, Choice, Reason};
use flux_pmix_libpmix::preload_needs_of;

use crate::pmix::{Library, with_trusted_environment};
use crate::rank::client::ClientProcess;

/// The start of libmpi's file name in Open MPI 5.0. That is the only MPI that is tested without remote
/// keys, which are the keys about each rank on other nodes.
const LIBMPI_WITHOUT_REMOTE_KEYS: &str = "libmpi.so.40.40.";

/// Chooses and loads the node's libpmix. `client` is the first process that has connected, if the server
/// starts only then.
pub fn load_for(node: &NodeSpec, client: Option<&ClientProcess>) -> Result<&'static Library> {
    let job = &node.job;
    let (choice, variables) = match client.and_then(|client| Some((loaded_by(client)?, client))) {
        // The client's own libpmix is used only if the job does not fix the choice. All nodes must choose
        // alike, but their first clients may be programs that link different series of OpenPMIx.
        Some((choice, client)) if !fixes_library(job) => (choice, client.variables()),
        _ => (choose(job), job.variables.clone()),
    };
    load(node, choice, &variables)
}

/// What the library needs is found through the `LD_LIBRARY_PATH` among `variables`.
pub fn load(node: &NodeSpec, choice: Choice, variables: &Variables) -> Result<&'static Library> {
    with_trusted_environment(node, || {
        preload_needs_of(&choice.path, variables);
        Library::load(choice)
    })
}

fn loaded_by(client: &ClientProcess) -> Option<Choice> {
    let path = client.library("libpmix.so").or_else(|| client.library("libpmix-"))?;
    let choice = || Choice { path: path.to_owned(), reason: Reason::OpenMpi(client.program()) };
    (client.shares(path) && locate::can_serve(path)).then(choice)
}

fn library_of_parent(job: &JobSpec) -> Option<&PathBuf> {
    job.origin.as_ref()?.library.as_ref()
}

fn fixes_library(job: &JobSpec) -> bool {
    let links_libpmix = |app| linked_by(job, app, "libpmix.so").is_some();
    library_of_parent(job).is_some()
        || job.options.library.is_some()
        || job.apps.len() > 1 && job.apps.iter().any(links_libpmix)
}

fn choose(job: &JobSpec) -> Choice {
    if let Some(path) = library_of_parent(job) {
        return Choice { path: path.into(), reason: Reason::Parent };
    }
    let programs: Vec<PathBuf> = job.apps.iter().flat_map(|app| programs_of(job, app)).collect();
    locate::choose_for(&programs, job.options.library.as_deref(), &job.variables)
}

fn programs_of(job: &JobSpec, app: &App) -> Vec<PathBuf> {
    locate::programs_in(&app.argv, Path::new(&app.cwd), &job.variables)
}

fn linked_by(job: &JobSpec, app: &App, name: &str) -> Option<PathBuf> {
    let link = |program: &PathBuf| locate::linked_by(program, name, &job.variables);
    programs_of(job, app).iter().find_map(link)?.canonicalize().ok()
}

/// Whether ranks get no keys about each rank on other nodes. libpmix gives all of a node's ranks the same
/// keys, so the MPI that `client` has loaded decides only in a job of one program.
pub fn omits_remote_keys(job: &JobSpec, client: Option<&ClientProcess>) -> bool {
    let links_it = |app| {
        let libmpi = linked_by(job, app, "libmpi.so").unwrap_or_default();
        libmpi
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .starts_with(LIBMPI_WITHOUT_REMOTE_KEYS)
    };
    job.omits_remote_keys(|| match client {
        Some(client) if job.apps.len() == 1 => client.library(LIBMPI_WITHOUT_REMOTE_KEYS).is_some(),
        _ => job.apps.iter().all(links_it),
    })
}

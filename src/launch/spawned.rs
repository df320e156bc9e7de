//! The programs, directories, variables and hosts of a spawned job.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::environment;
use crate::job::hostfile::{self, HostSlots};
use crate::job::spawn::{Directives, HostFile, Spawn};
use crate::job::{App, Job, Variables};

impl Spawn {
    /// Fills in what the request leaves to its host, as mpirun does.
    pub fn complete(&mut self, job: &Job) -> Result<()> {
        let parent_dir = job.app_of(self.parent.rank).map_or("/", |(_, app)| app.cwd.as_str());
        for app in &mut self.apps {
            let cwd = Path::new(parent_dir).join(&app.cwd);
            ensure!(cwd.is_dir(), "its working directory {} does not exist", cwd.display());
            app.cwd = cwd.components().as_path().display().to_string();
            // Callers often pass their whole environment. The child inherits the job's variables
            // anyway, and must not get those that describe the parent's job or rank.
            app.variables.retain(|name, value| {
                let per_task = ["FLUX_TASK_", "PMI_"].iter().any(|prefix| name.starts_with(prefix));
                let inherited = job.variables.get(name) == Some(value);
                !(per_task || inherited || environment::is_per_job(job, name, value))
            });
            search_directory_too(app, &job.variables);
        }
        for host in self.hosts.iter_mut().filter(|host| *host == "localhost") {
            *host = job.host().to_owned();
        }
        Ok(())
    }
}

/// mpirun also finds a program in its working directory, if it is not on PATH.
pub fn search_directory_too(app: &mut App, inherited: &Variables) {
    let Some(program) = app.argv.first_mut().filter(|program| !program.contains('/')) else {
        return;
    };
    let path = app.variables.get("PATH").or(inherited.get("PATH"));
    let holds_it = |dir: &str| Path::new(dir).join(&program).is_file();
    if !path.is_some_and(|path| path.split(':').any(holds_it)) && holds_it(&app.cwd) {
        program.insert_str(0, "./");
    }
}

impl Directives {
    /// Reads the host files, which are relative to the directory of the rank that spawns.
    pub(crate) fn complete(&mut self, job: &Job, spawn: &Spawn) -> Result<()> {
        let parent_dir = job.app_of(spawn.parent.rank).map_or("/", |(_, app)| app.cwd.as_str());
        for HostFile { program, path, adds } in std::mem::take(&mut self.host_files) {
            let hosts = read_host_file(&Path::new(parent_dir).join(path))?;
            let mapping = self.mappings.get_mut(program).context("a host file has no program")?;
            let list = if adds { &mut mapping.added_hosts } else { &mut mapping.hosts };
            *list = hostfile::merged([std::mem::take(list), hosts].concat());
        }
        for mapping in &mut self.mappings {
            for host in mapping.hosts.iter_mut().chain(&mut mapping.added_hosts) {
                if host.is_localhost() {
                    host.name = job.host().to_owned();
                }
            }
        }
        Ok(())
    }
}

/// Reading a pipe or a huge file would hold up the job's server.
fn read_host_file(path: &Path) -> Result<Vec<HostSlots>> {
    const MAX_BYTES: u64 = 16 << 20;
    let read = || {
        let metadata = fs::metadata(path)?;
        ensure!(
            metadata.is_file() && metadata.len() <= MAX_BYTES,
            "it is no file of at most 16 MiB"
        );
        hostfile::read_file(&String::from_utf8_lossy(&fs::read(path)?))
    };
    read().with_context(|| format!("the host file {}", path.display()))
}

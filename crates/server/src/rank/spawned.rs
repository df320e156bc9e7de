//! The programs, directories, variables and hosts of a spawned job.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flux_pmix_core::job::{App, BindTo, HostFile, HostSlots, JobSpec, Object, Spawn, Variables};
use flux_pmix_core::machine::CoreMap;
use flux_pmix_core::placement::hostfile;

use super::environment;

/// Fills in what a rank of `job` leaves to its host, as mpirun does. Paths are relative to the
/// directory of that rank.
pub fn complete(spawn: &mut Spawn, job: &JobSpec, cores: &CoreMap) -> Result<()> {
    let parent_dir = Path::new(job.app_of(spawn.parent.rank).map_or("/", |(_, app)| &app.cwd));
    for HostFile { program, path, adds } in std::mem::take(&mut spawn.host_files) {
        let hosts = read_host_file(&parent_dir.join(path))?;
        let mapping =
            &mut spawn.apps.get_mut(program).context("a host file has no program")?.mapping;
        let list = if adds { &mut mapping.added_hosts } else { &mut mapping.hosts };
        *list = hostfile::merged([std::mem::take(list), hosts].concat());
    }
    for app in &mut spawn.apps {
        let cwd = parent_dir.join(&app.cwd);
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

        let mapping = &mut app.mapping;
        let hosts = mapping.hosts.iter_mut().chain(&mut mapping.added_hosts);
        hosts.filter(|host| host.is_localhost()).for_each(|host| host.name = job.host().to_owned());
        mapping.count_objects(|kind| cores.count(kind));
        if mapping.cpus_per_rank.is_some() || job.is_bound() {
            mapping.bind_to.get_or_insert(BindTo::Object(Object::Core));
        }
    }
    Ok(())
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

/// Reads only a regular file of limited size, as a pipe or a huge file would hold up the job's server.
fn read_host_file(path: &Path) -> Result<Vec<HostSlots>> {
    const MAX_BYTES: u64 = 16 << 20;
    let read = || {
        let metadata = fs::metadata(path)?;
        ensure!(
            metadata.is_file() && metadata.len() <= MAX_BYTES,
            "it must be a regular file of at most 16 MiB"
        );
        hostfile::read_file(&String::from_utf8_lossy(&fs::read(path)?))
    };
    read().with_context(|| format!("the host file {}", path.display()))
}

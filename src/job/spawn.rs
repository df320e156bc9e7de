//! Jobs that a rank starts.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Address, App, Job, Namespace, Proc, environment};

/// What a rank asks for.
#[derive(Clone, Debug, PartialEq)]
pub struct Spawn {
    pub parent: Proc,
    pub apps: Vec<App>,
    /// Where they may run. Empty for anywhere.
    pub hosts: Vec<String>,
}

/// What a spawned job knows of its making.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub name: Namespace,
    pub parent: Proc,
    /// The parent's node, which waits for the job and takes its output.
    pub spawner: Address,
    pub apps: Vec<App>,
}

/// Why another job ended badly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub status: u8,
    pub note: String,
}

impl Failure {
    /// Of a job whose ranks ended by themselves, the worst with this status.
    pub fn of_status(status: u8) -> Option<Self> {
        (status != 0).then(|| Self { status, note: format!("it ended with status {status}") })
    }
}

impl Origin {
    pub fn size(&self) -> u32 {
        self.apps.iter().map(|app| app.ranks.len()).fold(0, u32::saturating_add)
    }
}

impl Spawn {
    /// Fills in what the request leaves to its host, as mpirun does.
    pub fn complete(&mut self, job: &Job) -> Result<()> {
        let parent_dir = job.app_of(self.parent.rank).map_or("/", |(_, app)| app.cwd.as_str());
        for app in &mut self.apps {
            let cwd = Path::new(parent_dir).join(&app.cwd);
            ensure!(cwd.is_dir(), "its working directory {} does not exist", cwd.display());
            app.cwd = cwd.components().as_path().display().to_string();
            // Callers pass on what is true of their own job alone. Of the variables that it began
            // with, the child inherits the rest anyway.
            app.variables.retain(|name, value| {
                let per_task = ["FLUX_TASK_", "PMI_"].iter().any(|prefix| name.starts_with(prefix));
                let inherited = job.variables.get(name) == Some(value);
                !(per_task || inherited || environment::is_per_job(job, name, value))
            });
            if let Some(program) = app.argv.first_mut().filter(|program| !program.contains('/')) {
                let path = app.variables.get("PATH").or(job.variables.get("PATH"));
                let holds_it = |dir: &Path| dir.join(&program).is_file();
                if !path.is_some_and(|path| path.split(':').map(Path::new).any(holds_it))
                    && holds_it(&cwd)
                {
                    program.insert_str(0, "./");
                }
            }
        }
        for host in self.hosts.iter_mut().filter(|host| *host == "localhost") {
            *host = job.host().to_owned();
        }
        Ok(())
    }

    /// The start of the names by which Open MPI's parent and children find each other.
    pub fn port(&self) -> Option<String> {
        self.apps.first()?.variables.get("OMPI_PARENT_PORT").cloned()
    }
}

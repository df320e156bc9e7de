//! The programs, directories and variables of a spawned job.

use std::path::Path;

use anyhow::{Result, ensure};

use super::environment;
use crate::job::Job;
use crate::job::spawn::Spawn;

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
}

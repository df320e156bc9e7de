//! The warning for a job that probably needs PMIx and has not asked for it.

use std::path::Path;

use anyhow::Result;
use flux_pmix_libpmix::locate;
use serde::Deserialize;

use super::{activation, describe};
use crate::flux::api::Shell;
use crate::flux::output;
use crate::model::{IdSet, Level, Variables};

const CURE: &str = "add -o mpi=openmpi@5, or -o pmi=simple if that is what you want";

/// PMIx stays off, as people also run Open MPI singletons side by side on purpose.
pub fn warn_if_pmix_seems_needed(shell: Shell) -> Result<()> {
    if !activation::is_undecided(&describe::switches(shell)?) {
        return Ok(());
    }
    let info = shell.info()?;
    let tasks = info["ntasks"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0);
    if info["rank"] != 0 || tasks < 2 {
        return Ok(());
    }
    let variables = Variables::deserialize(shell.environment()?)?;
    let apps = describe::apps(&info["jobspec"], IdSet::below(tasks))?;
    let open_mpi_program = apps.iter().find_map(|app| {
        let word = app.argv.first()?;
        let program = locate::executable(word, Path::new(&app.cwd), &variables)?;
        locate::links_open_mpi_5(&program, &variables).then_some(word)
    });
    let evidence = match open_mpi_program {
        Some(program) => format!("{program} links Open MPI 5 or later"),
        None if !shell.option(c"pmix")?.is_null() => "a pmix.* option was given".to_owned(),
        None => return Ok(()),
    };
    let effect = format!("each of the {tasks} tasks will be an MPI job of one rank");
    output::log(Level::Warning, &format!("{evidence}, but PMIx is off, so {effect}; {CURE}"));
    Ok(())
}

//! Flux ends a job 30 s after its first task, even while the others do a healthy job's last work.
//!
//! So unless the user or the site has set `exit-timeout`, Flux's timer is put out of reach, and the
//! leader runs one that a cleanly finalized rank does not start.

use std::ffi::CStr;
use std::time::Duration;

use anyhow::Result;

use crate::flux::api::Shell;
use crate::model::ExitTimeout;
use crate::model::options::duration;

const OPTION: &CStr = c"exit-timeout";

/// Unlike `none`, no user would give this. etc/shell/lua.d/pmix.lua.in knows it too.
const LIFTED: &str = "36500d";

const FLUXS_DEFAULT: Duration = Duration::from_secs(30);

/// For the time of loading, as Flux reads the option before our `shell.init`.
pub fn lift(shell: Shell) -> Result<()> {
    if shell.option(OPTION)?.is_null() {
        shell.set_option(OPTION, &LIFTED.into())?;
    }
    Ok(())
}

/// A child gets the job's timer, be it ours or Flux's. Flux itself refuses a bad value.
pub fn of_job(shell: Shell) -> Result<Option<ExitTimeout>> {
    Ok(match shell.option(OPTION)? {
        value if value == LIFTED => Some(ExitTimeout::AfterUnfinishedRank(FLUXS_DEFAULT)),
        value if value.is_null() => Some(ExitTimeout::AfterAnyRank(FLUXS_DEFAULT)),
        value => duration(&value).map(ExitTimeout::AfterAnyRank),
    })
}

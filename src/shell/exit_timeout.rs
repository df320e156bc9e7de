//! Flux ends a job 30 s after its first task, even while the others do a healthy job's last work.
//!
//! So unless the user or the site has set `exit-timeout`, Flux's timer is put out of reach, and the
//! protocol runs one that a cleanly finalized rank does not start. Flux's cannot be stopped once it is
//! set, so that holds for a job that only may use PMIx too. For such jobs there is `exit_timer`.

use std::ffi::CStr;
use std::time::Duration;

use anyhow::Result;
use flux_pmix_core::job::options::duration;
use flux_pmix_core::job::{ExitTimeout, Rules};
use flux_pmix_flux::api::Shell;

const OPTION: &CStr = c"exit-timeout";

/// Unlike `none`, no user would give this. etc/shell/lua.d/pmix.lua.in knows it too.
const LIFTED: &str = "36500d";

pub const FLUXS_DEFAULT: Duration = Duration::from_secs(30);

/// For the time of loading, as Flux reads the option before our `shell.init`.
pub fn lift(shell: Shell, is_lifted: bool) -> Result<()> {
    match shell.option(OPTION)? {
        value if value.is_null() && is_lifted => shell.set_option(OPTION, Some(&LIFTED.into())),
        value if value == LIFTED && !is_lifted => shell.set_option(OPTION, None),
        _ => Ok(()),
    }
}

pub fn is_lifted(shell: Shell) -> Result<bool> {
    Ok(shell.option(OPTION)? == LIFTED)
}

/// Adds what Flux's options say of exits to the rules of a job's plan. A child gets the job's timer, be it
/// ours or Flux's. Flux itself refuses a bad value.
pub fn rules(shell: Shell, planned: Rules) -> Result<Rules> {
    let value = shell.option(OPTION)?;
    let exit_timeout = match &value {
        value if value == LIFTED => Some(ExitTimeout::AfterUnfinishedRank(FLUXS_DEFAULT)),
        value if value.is_null() => Some(ExitTimeout::AfterAnyRank(FLUXS_DEFAULT)),
        // `none` is the longest of durations, which no jobspec of a child could hold.
        value => duration(value)
            .filter(|time| i64::try_from(time.as_secs()).is_ok())
            .map(ExitTimeout::AfterAnyRank),
    };
    let exit_on_error = shell.option(c"exit-on-error")?.as_i64().is_some_and(|on| on != 0);
    // mpiexec gives `none` only to have its own rules alone.
    let spares_survivors = !(value.is_null() || value == LIFTED || planned.ends_on_any_failure);
    Ok(Rules { exit_timeout, exit_on_error, spares_survivors, ..planned })
}

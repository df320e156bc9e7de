//! Flux ends a job 30 s after its first task has exited, even while the others do a healthy job's last work.
//!
//! So unless the user or the site has set `exit-timeout`, we *lift* Flux's timer, by setting it to
//! 100 years. The protocol runs a timer instead, which a cleanly finalized rank does not start.
//! Flux's timer cannot be stopped once it is set, so it is also lifted for a job that only may use
//! PMIx. For such jobs, `exit_timer` stands in for it.

use std::ffi::CStr;
use std::time::Duration;

use anyhow::Result;
use flux_pmix_core::job::options::duration;
use flux_pmix_core::job::{ExitTimeout, Rules};
use flux_pmix_flux::api::Shell;

const OPTION: &CStr = c"exit-timeout";

/// The value of a lifted timer. Unlike `none`, no user would give it. etc/shell/lua.d/pmix.lua.in has
/// the same value.
const LIFTED: &str = "36500d";

pub const FLUXS_DEFAULT: Duration = Duration::from_secs(30);

/// Lifts Flux's timer, or undoes that. Lifting must happen while the plugin is loaded, as Flux reads
/// the option before our `shell.init`.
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

/// Adds Flux's options `exit-timeout` and `exit-on-error` to the rules of a job's plan. A child gets
/// the job's timer, be it ours or Flux's. Flux itself refuses a bad value.
pub fn rules(shell: Shell, planned: Rules) -> Result<Rules> {
    let value = shell.option(OPTION)?;
    let exit_timeout = match &value {
        value if value == LIFTED => Some(ExitTimeout::AfterUnfinishedRank(FLUXS_DEFAULT)),
        value if value.is_null() => Some(ExitTimeout::AfterAnyRank(FLUXS_DEFAULT)),
        // `none` parses as the longest duration, which a child's jobspec could not hold, so it means
        // no timer.
        value => duration(value)
            .filter(|time| i64::try_from(time.as_secs()).is_ok())
            .map(ExitTimeout::AfterAnyRank),
    };
    let exit_on_error = shell.option(c"exit-on-error")?.as_i64().is_some_and(|on| on != 0);
    // mpiexec sets `exit-timeout=none` only so that its own rules alone apply. That is not the user's choice.
    let spares_survivors = !(value.is_null() || value == LIFTED || planned.ends_on_any_failure);
    Ok(Rules { exit_timeout, exit_on_error, spares_survivors, ..planned })
}

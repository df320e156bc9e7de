//! Flux ends a job 30 s after its first task, even while the others do a healthy job's last work.
//!
//! So unless the user or the site has set `exit-timeout`, Flux's timer is put out of reach, and the
//! leader runs one that a cleanly finalized rank does not start.

use std::ffi::CStr;
use std::time::Duration;

use anyhow::Result;

use super::api::shell::Shell;
use super::describe;

const OPTION: &CStr = c"exit-timeout";

/// Unlike `none`, no user would give this. etc/shell/lua.d/pmix.lua.in knows it too.
const LIFTED: &str = "36500d";

const FLUXS_DEFAULT: Duration = Duration::from_secs(30);

/// For the time of loading, as Flux reads the option before our `shell.init`.
pub fn lift(shell: Shell) -> Result<()> {
    if describe::asks_for_pmix(shell)? && shell.option(OPTION)?.is_null() {
        shell.set_option(OPTION, &LIFTED.into())?;
    }
    Ok(())
}

/// The timeout that is ours to keep, if any.
pub fn taken_over(shell: Shell) -> Result<Option<Duration>> {
    Ok((shell.option(OPTION)? == LIFTED).then_some(FLUXS_DEFAULT))
}

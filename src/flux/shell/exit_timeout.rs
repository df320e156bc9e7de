//! Flux ends a job 30 s after its first task, even while the others do a healthy job's last work.
//!
//! So unless the user or the site has set `exit-timeout`, Flux's timer is put out of reach, and the
//! leader runs one that a cleanly finalized rank does not start. Flux's cannot be stopped once it is set,
//! so that holds for a job that only may use PMIx too. If it does not, ours ends it just as Flux's would.

use std::ffi::CStr;
use std::time::Duration;

use anyhow::Result;

use crate::flux::api::{Shell, log, owned_text};
use crate::model::options::duration;
use crate::model::{Ending, ExitTimeout, JobSpec, Rank};

const OPTION: &CStr = c"exit-timeout";

/// Unlike `none`, no user would give this. etc/shell/lua.d/pmix.lua.in knows it too.
const LIFTED: &str = "36500d";

const FLUXS_DEFAULT: Duration = Duration::from_secs(30);

/// For the time of loading, as Flux reads the option before our `shell.init`.
pub fn lift(shell: Shell, is_lifted: bool) -> Result<()> {
    match shell.option(OPTION)? {
        value if value.is_null() && is_lifted => shell.set_option(OPTION, Some(&LIFTED.into())),
        value if value == LIFTED && !is_lifted => shell.set_option(OPTION, None),
        _ => Ok(()),
    }
}

/// What Flux says when its timer ends a job.
pub struct Expiry {
    note: String,
    ending: Option<Ending>,
}

impl Expiry {
    pub fn new(job: &JobSpec, rank: Rank, ending: Option<Ending>) -> Self {
        let program = job.apps.first().and_then(|app| app.argv.first()?.rsplit('/').next());
        let (program, host) = (program.unwrap_or_default(), job.map.host_of(rank));
        let who = match (ending, job.map.node_of(rank)) {
            (None, Some(node)) => format!("shell rank {}", node.0),
            _ => format!("task rank {rank}"),
        };
        let how = match ending {
            Some(Ending::Code(code)) => format!(" (Exit {code})"),
            Some(Ending::Signal(signal)) => {
                // SAFETY: the call gives a C string for any number, which is copied at once.
                let name = unsafe { owned_text(libc::strsignal(signal.into())) };
                format!(" ({})", name.unwrap_or_default())
            }
            None => String::new(),
        };
        let seconds = FLUXS_DEFAULT.as_secs();
        let note = format!(
            "{program}: {who} on host {host} exited{how} and exit-timeout={seconds}s has expired"
        );
        Self { note, ending }
    }

    pub fn end_shell(self) {
        let wait_status = match self.ending {
            Some(Ending::Code(code)) => i32::from(code) << 8,
            Some(Ending::Signal(signal)) => signal.into(),
            None => -1,
        };
        log::die_as(c"task-exit", wait_status, self.ending.map_or(1, Ending::status), &self.note);
    }
}

/// A child gets the job's timer, be it ours or Flux's. Flux itself refuses a bad value.
pub fn of_job(shell: Shell) -> Result<Option<ExitTimeout>> {
    Ok(match shell.option(OPTION)? {
        value if value == LIFTED => Some(ExitTimeout::AfterUnfinishedRank(FLUXS_DEFAULT)),
        value if value.is_null() => Some(ExitTimeout::AfterAnyRank(FLUXS_DEFAULT)),
        // `none` is the longest of durations, which no jobspec of a child could hold.
        value => duration(&value)
            .filter(|time| i64::try_from(time.as_secs()).is_ok())
            .map(ExitTimeout::AfterAnyRank),
    })
}

//! Ending the shell's job with a fatal exception of ours.

use anyhow::{Error, Result};
use flux_pmix_core::job::{Failure, JobId, Level};
use flux_pmix_flux::api::Shell;
use serde_json::Value;

use crate::output;

pub fn end_job(shell: Shell, job: JobId, Failure { status, note }: Failure) {
    // Flux shows an exception on the terminal, but not in an output file.
    let goes_to_file = |output: Value| {
        ["stdout", "stderr"].iter().any(|stream| output[stream]["path"].is_string())
    };
    if shell.option(c"output").is_ok_and(goes_to_file) {
        output::log(Level::Error, &note);
    }
    if let Err(error) = raise(shell, job, status, &note) {
        log_unraised(&note, &error);
    }
}

/// Keeps the shell running until the exception is posted, or the job might end first, with another status.
fn raise(shell: Shell, job: JobId, status: u8, note: &str) -> Result<()> {
    let own_note = note.to_owned();
    shell.broker()?.raise(job, "pmix", note, Some(status))?.then(None, move |answer| {
        if let Err(error) = answer.get() {
            log_unraised(&own_note, &error);
        }
        remove_completion_ref(shell);
    })?;
    shell.add_completion_ref()
}

fn log_unraised(note: &str, error: &Error) {
    output::log(Level::Error, &format!("{note} (and Flux would not end the job: {error:#})"));
}

/// Drops one of the references that keep the shell running, and logs an error instead of returning it.
pub fn remove_completion_ref(shell: Shell) {
    if let Err(error) = shell.remove_completion_ref() {
        output::log(Level::Error, &format!("{error:#}"));
    }
}

//! What a launcher does about a signal or a failure of its streams, and the status that it then exits with.
//! This is the same whether Flux runs the ranks, or the local host does.

use anyhow::Error;
use flux_pmix_core::job::Failure;
use nix::sys::signal::{Signal, raise};

use super::signals::ENDING;
use crate::launch::output_writer::is_closed_pipe;

/// The command whose exit statuses the user expects.
#[derive(Clone, Copy, PartialEq)]
pub enum Supervisor {
    LikeFluxRun,
    LikeMpirun,
}

impl Supervisor {
    /// Either passes the signal on through `signal_ranks`, or returns the failure that is to end the job.
    pub fn on_signal(self, signal: Signal, signal_ranks: impl FnOnce(Signal)) -> Option<Failure> {
        if ENDING.contains(&signal) {
            // mpirun does not catch SIGQUIT.
            let is_caught = self == Self::LikeMpirun && signal != Signal::SIGQUIT;
            let status = if is_caught { 1 } else { 128 + signal as u8 };
            return Some(Failure { status, note: format!("ending the job on {signal}") });
        }
        if signal == Signal::SIGTSTP {
            signal_ranks(Signal::SIGSTOP);
            // This cannot fail, as a process may always signal itself.
            let _ = raise(Signal::SIGSTOP);
        } else {
            signal_ranks(signal);
        }
        None
    }

    pub fn on_failed_stream(self, error: &Error) -> Failure {
        let dies_of_pipe = self == Self::LikeFluxRun && is_closed_pipe(error);
        let status = if dies_of_pipe { 128 + Signal::SIGPIPE as u8 } else { 1 };
        Failure { status, note: format!("{error:#}") }
    }
}

//! The source line of an abort. The rank waits in `PMIx_Abort` until its node answers, so its stack is
//! still there, be the cause `MPI_Abort`, an MPI error, or a library's error handler.

use std::path::PathBuf;

use anyhow::Result;
use flux_pmix_core::inspection::Frame;

use crate::helper::{Helper, LOOKUP_LIMIT};
use crate::members::{Member, Scanner};
use crate::questions::Question;
use crate::snapshot::pointers_if_asleep;
use crate::target::Target;

/// The innermost frame of the user's own code, in the thread of this rank that aborts.
pub fn place(rank_pid: i32, helper: Result<PathBuf>) -> Option<Frame> {
    let mut helper = Helper::new(helper, LOOKUP_LIMIT);
    let members = Scanner::default().family_of(rank_pid).members;
    members.iter().find_map(|member| place_in(member, &mut helper).ok()?)
}

fn place_in(member: &Member, helper: &mut Helper) -> Result<Option<Frame>> {
    let (mut target, pid) = (Target::open(member, helper, true)?, member.pid);
    let others = target.other_threads().into_iter().map(|(thread, _)| thread);
    let asleep = others.filter(|&thread| matches!(pointers_if_asleep(pid, thread), Ok(Some(_))));
    let threads = [pid].into_iter().chain(asleep).filter_map(|it| target.snapshot(it, None).ok());
    let threads = threads.collect();
    helper.ask(&Question::Abort { threads })
}

//! The source lines of a crash. Open MPI's own handler writes the rank's return addresses to a file that
//! we name, and the helper looks them up.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use flux_pmix_core::inspection::Frame;
use flux_pmix_core::job::{JobSpec, Rank};

use crate::helper::{Helper, LOOKUP_LIMIT};
use crate::questions::Question;

/// A trace has 32 frames at most.
const LONGEST_TRACE: u64 = 64 << 10;

const MOST_CALLERS: usize = 8;

/// Reads and removes the backtrace that Open MPI has written if this rank has crashed. With no `rank`, it
/// takes those of all processes, as a task may run an mpirun of its own, which numbers its ranks itself.
pub fn take_trace(job: &JobSpec, rank: Option<Rank>) -> Option<String> {
    let rank = rank.map(|rank| format!("{rank}.")).unwrap_or_default();
    let (start, mut trace) = (format!("{}.{rank}", job.crash_file().display()), Vec::new());
    for entry in fs::read_dir(job.namespace_dir()).ok()?.flatten() {
        if entry.path().to_string_lossy().starts_with(&start)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
        {
            File::open(entry.path())
                .and_then(|file| file.take(LONGEST_TRACE).read_to_end(&mut trace))
                .ok()?;
            fs::remove_file(entry.path()).ok()?;
        }
    }
    (!trace.is_empty()).then(|| String::from_utf8_lossy(&trace).into_owned())
}

/// A message with the source lines of the crash. `None` if there are none to add to the trace, as for a
/// program that was built without `-g`.
pub fn explain(
    job: &JobSpec,
    rank: Rank,
    trace: String,
    helper: Result<PathBuf>,
) -> Option<String> {
    let (_, app) = job.app_of(rank)?;
    let path = app.variables.get("PATH").or(job.variables.get("PATH")).map_or("", String::as_str);
    let directories =
        [""].into_iter().chain(path.split(':')).map(|dir| Path::new(&app.cwd).join(dir)).collect();
    let question = Question::Crash { trace, directories };
    let frames: Vec<Frame> = Helper::new(helper, LOOKUP_LIMIT).ask(&question).ok()?;
    let mut places = frames
        .iter()
        .filter_map(|frame| Some(format!("{} in {}", frame.source()?, frame.function)));
    let first = format!("flux-pmix: rank {rank} on {} crashed at {}", job.host(), places.next()?);
    Some(
        places
            .take(MOST_CALLERS)
            .fold(first, |text, caller| format!("{text}\n  called from {caller}")),
    )
}

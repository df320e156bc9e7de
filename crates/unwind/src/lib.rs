//! `flux-pmix unwind`: the helper process that reads ranks' stacks and MPI requests for a shell. It answers
//! [`Question`]s on the socket that is its standard input.

mod activity;
mod crash;
mod libdw;
mod memory;
mod process;
mod python;
mod requests;
mod stack;
mod symbols;
mod types;

use std::cell::LazyCell;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Result, anyhow};
use flux_pmix_core::inspection::Frame;
use flux_pmix_inspect::{Counters, Question, Snapshot, frames, next_question};
use serde::Serialize;

use activity::Thread;
use libdw::Libdw;
use memory::Memory;
use process::Process;
use python::Script;
use requests::Readers;
use stack::{Files, Stack};

pub fn serve() -> Result<()> {
    let link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (loaded, mut files, mut readers) = (Libdw::load(), Files::default(), Readers::default());
    while let Ok((question, file)) = next_question(&link) {
        let (libdw, memory) =
            (loaded.as_ref().copied().map_err(|error| anyhow!("{error:#}")), Memory::new(file));
        match question {
            Question::Stacks { pid, threads, full_depth } => answer(&link, || {
                let stacks = stacks(libdw?, &mut files, pid, &threads, &memory)?.into_iter();
                let shown =
                    stacks.map(|read| read.map(|(stack, script)| stack.shown(script, full_depth)));
                Ok(shown
                    .map(|stack| stack.map_err(|error| format!("{error:#}")))
                    .collect::<Vec<_>>())
            }),
            Question::Counters { pid } => answer(&link, || match libdw {
                Ok(libdw) => Ok(readers.read(libdw, pid, &memory)?.counters()),
                Err(_) => Ok(Counters::UnknownLibrary),
            }),
            Question::Sample { pid, threads, size } => answer(&link, || {
                let libdw = libdw?;
                let stacks =
                    stacks(libdw, &mut files, pid, &threads, &memory)?.into_iter().zip(threads);
                let threads = stacks.map(|(read, snapshot)| {
                    read.map(|(stack, script)| Thread {
                        place: stack.place(script),
                        stack,
                        snapshot,
                    })
                });
                activity::sample(
                    &threads.collect::<Result<Vec<_>>>()?,
                    &readers.read(libdw, pid, &memory)?,
                    size,
                )
            }),
            Question::Crash { trace, directories } => {
                answer(&link, || Ok(crash::frames(libdw?, &trace, &directories)))
            }
        }?;
    }
    Ok(())
}

fn answer<T: Serialize>(link: &UnixStream, find: impl FnOnce() -> Result<T>) -> Result<()> {
    frames::write(link, &find().map_err(|error| format!("{error:#}")))
}

/// A thread's stack, with its frames in Python if it has any.
type ThreadStack = Result<(Stack, Vec<Frame>)>;

fn stacks(
    libdw: &'static Libdw,
    files: &mut Files,
    pid: i32,
    threads: &[Snapshot],
    memory: &Memory,
) -> Result<Vec<ThreadStack>> {
    let (process, script) = (Process::new(libdw, pid)?, LazyCell::new(|| Script::of(pid)));
    let stacks = threads.iter().map(|snapshot| {
        let stack = files.stack(libdw, &process, snapshot, memory)?;
        let frames =
            if stack.has_python() { script.frames_of(pid, snapshot.thread) } else { Vec::new() };
        Ok((stack, frames))
    });
    Ok(stacks.collect())
}

//! `flux-pmix unwind`: the helper process that reads ranks' stacks and MPI requests for a shell. It answers
//! [`Question`]s on the socket that is its standard input, for as long as that is open.

mod activity;
mod blocked;
mod call;
mod crash;
mod files;
mod libdw;
mod machine_code;
mod memory;
mod names;
mod owner;
mod process;
mod python;
mod requests;
mod stack;
mod symbols;
mod types;
mod unwinding;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use anyhow::{Context, Result};
use flux_pmix_inspect::processes::numbers_in;
use flux_pmix_inspect::questions::{Counters, Question, VERSION};
use flux_pmix_inspect::{Snapshot, framing, next_question};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::Serialize;

use files::{Files, Target};
use libdw::Libdw;
use memory::Memory;
use python::Interpreter;
use requests::{Followed, Readers};
use stack::Stack;

struct Helper {
    link: UnixStream,
    libdw: &'static Libdw,
    files: Rc<Files>,
    readers: Readers,
    target: Option<Target>,
    interpreter: Option<Interpreter>,
    followed: HashMap<i32, Followed>,
}

pub fn serve() -> Result<()> {
    // A descriptor that has leaked from the shell could keep a task from ever seeing the end of its input.
    for descriptor in numbers_in("/proc/self/fd").into_iter().filter(|&it| it > 2) {
        // SAFETY: nothing in this process has opened a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
    // It holds a descriptor for each rank and each library.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    let (link, libdw) =
        (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), Libdw::load());
    framing::write(&link, &VERSION)?;
    framing::write(&link, &libdw.as_ref().map(drop).map_err(|error| format!("{error:#}")))?;
    let (libdw, (files, followed)) = (libdw?, Default::default());
    let readers = Readers::new(libdw);
    let mut helper =
        Helper { link, libdw, files, readers, target: None, interpreter: None, followed };
    while let Ok((question, file)) = next_question(&helper.link) {
        helper.on_question(question, file)?;
    }
    Ok(())
}

impl Helper {
    fn on_question(&mut self, question: Question, file: Option<File>) -> Result<()> {
        let memory = || Ok(Memory::new(file.context("no descriptor has come")?));
        match question {
            Question::Open { pid } => self.answer(|helper| {
                (helper.target, helper.interpreter) = (None, None);
                let memory: Result<_> = memory();
                helper.target =
                    Some(Target::open(helper.libdw, helper.files.clone(), pid, memory?)?);
                Ok(())
            }),
            Question::FindInterpreter => self.answer(|helper| {
                helper.interpreter = Interpreter::of(helper.target()?.pid);
                Ok(helper.interpreter.is_some())
            }),
            Question::Script { thread } => self.answer(|helper| {
                helper.interpreter.as_mut().context("there is no interpreter")?.frames_of(thread)
            }),
            Question::Stacks { threads, full_depth } => self.answer(|helper| {
                let shown = helper.stacks(&threads)?.map(|stack| match stack {
                    Ok(stack) => Ok(stack.shown(full_depth)),
                    Err(error) => Err(format!("{error:#}")),
                });
                Ok(shown.collect::<Vec<_>>())
            }),
            Question::Sample { threads, identity, with_place } => self.answer(|helper| {
                let (target, stacks) =
                    (helper.target()?, helper.stacks(&threads)?.collect::<Result<Vec<_>>>()?);
                let requests = identity.and_then(|(rank, size)| {
                    Some((helper.readers.read_as(target, rank, size)?, size))
                });
                activity::sample(&stacks, requests, with_place)
            }),
            Question::Abort { threads } => self.answer(|helper| {
                let aborts =
                    |stack: &Stack| stack.calls.iter().any(|call| call.symbol() == "PMIx_Abort");
                Ok(helper.stacks(&threads)?.flatten().find(aborts).and_then(|stack| stack.place()))
            }),
            Question::Follow { pid } => self.answer(|helper| {
                helper.followed.insert(pid, Followed::new(pid, memory()?));
                Ok(())
            }),
            Question::Counters { pids } => self.answer(|helper| Ok(helper.counters(pids))),
            Question::Crash { trace, directories } => {
                self.answer(|helper| Ok(crash::frames(helper.libdw, &trace, &directories)))
            }
        }
    }

    fn answer<T: Serialize>(&mut self, find: impl FnOnce(&mut Self) -> Result<T>) -> Result<()> {
        let answer = find(self).map_err(|error| format!("{error:#}"));
        framing::write(&self.link, &answer)
    }

    fn target(&self) -> Result<&Target> {
        self.target.as_ref().context("no process is open")
    }

    fn stacks<'a>(
        &'a self,
        threads: &'a [Snapshot],
    ) -> Result<impl Iterator<Item = Result<Stack<'a>>>> {
        let target = self.target()?;
        target.memory.renew();
        Ok(threads.iter().map(|snapshot| Stack::of(target, snapshot)))
    }

    fn counters(&mut self, pids: Vec<i32>) -> Vec<Option<Counters>> {
        let mut known = std::mem::take(&mut self.followed);
        let counters = pids.into_iter().map(|pid| {
            let mut process = known.remove(&pid)?;
            let counters = process.counters(&self.readers)?;
            self.followed.insert(pid, process);
            Some(counters)
        });
        counters.collect()
    }
}

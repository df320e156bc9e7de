//! A thread's calls, and where they enter a communication library.

use anyhow::{Result, ensure};
use flux_pmix_core::inspection::Frame;
use flux_pmix_inspect::Snapshot;
use flux_pmix_inspect::maps::is_torch;

use crate::files::{Code, Target};
use crate::owner::{Owner, familiarity};
use crate::process::Step;
use crate::symbols::demangled;
use crate::unwinding::unwind;
use crate::{machine_code, names};

pub struct Call {
    /// `None` for code in no file, as a JIT compiler makes.
    pub code: Option<Code>,
    pub owner: Owner,
}

pub struct Stack<'a> {
    pub target: &'a Target,
    pub snapshot: &'a Snapshot,
    /// These two have one entry for each frame, the innermost first. An index into them is a depth.
    pub steps: Vec<Step>,
    pub calls: Vec<Call>,
    is_whole: bool,
}

impl Call {
    pub fn symbol(&self) -> String {
        self.code.as_ref().and_then(Code::symbol).unwrap_or_default()
    }

    fn frames(&self) -> Vec<Frame> {
        self.code.as_ref().map_or_else(|| vec![Frame::named("(code in no file)")], Code::frames)
    }
}

impl<'a> Stack<'a> {
    pub fn of(target: &'a Target, snapshot: &'a Snapshot) -> Result<Self> {
        let (steps, is_whole) = unwind(target, snapshot);
        ensure!(!steps.is_empty(), "its stack cannot be read");
        let calls = steps.iter().map(|step| {
            let code = target.code_at(step.address);
            Call { owner: code.as_ref().map_or(Owner::Program, Code::owner), code }
        });
        Ok(Self { target, snapshot, calls: calls.collect(), steps, is_whole })
    }

    /// Whether the thread may run the program's code, and is not one that a library keeps for itself.
    pub fn is_of_program(&self) -> bool {
        !self.is_whole || self.calls.iter().any(|call| call.owner.is_of_program())
    }

    /// Whether a frame is the program's own, even if a library has called it. A shared library that we do
    /// not know is taken for a plugin of MPI's, unless it also calls MPI further out.
    fn is_programs_own(&self, depth: usize) -> bool {
        let Call { code, owner } = &self.calls[depth];
        let beyond =
            || self.calls[depth..].iter().skip_while(|it| it.owner != Owner::Communication);
        let is_same_file =
            |other: &Call| other.code.iter().zip(code).any(|(a, b)| a.is_in_file_of(b));
        self.steps[depth].is_signal_frame
            || match owner {
                Owner::Program | Owner::Python | Owner::ProfilingLayer => true,
                Owner::Library | Owner::Package => {
                    beyond().next().is_none() || beyond().any(is_same_file)
                }
                Owner::Communication | Owner::Runtime => false,
            }
    }

    /// The depth of the first frame of a library's call, given that the frames up to `inner` are left out.
    /// `None` if the program's own code comes first.
    fn entry_from(&self, inner: usize) -> Option<usize> {
        let within = (inner..self.calls.len()).take_while(|&depth| !self.is_programs_own(depth));
        within.filter(|&depth| self.calls[depth].owner == Owner::Communication).last()
    }

    /// The depth at which the thread has entered the call that it is in now, and that call has a caller.
    pub fn entry(&self) -> Option<usize> {
        self.entry_from(0).filter(|entry| entry + 1 < self.steps.len())
    }

    /// The depth of the innermost call, though the thread may run the program's own code within that.
    pub fn enclosing_entry(&self) -> Option<usize> {
        self.entry_from(self.calls.iter().position(|call| call.owner == Owner::Communication)?)
    }

    /// The public name of the call at `entry`. The caller's instruction has that even if the library's
    /// symbols do not, as after a jump to an inner function.
    pub fn call_name(&self, entry: usize) -> String {
        let called = self
            .steps
            .get(entry + 1)
            .and_then(|it| machine_code::callee(&self.target.memory, it.return_address()));
        let called = called.and_then(|address| self.target.code_at(address));
        let called = called
            .filter(|code| code.owner() == Owner::Communication)
            .and_then(|code| code.symbol());
        let Call { code, .. } = &self.calls[entry];
        let own = code.as_ref().and_then(Code::symbol);
        if let Some(name) = called.iter().chain(&own).find_map(|symbol| names::public(symbol)) {
            return name;
        }
        let (name, script) = (own.or(called).map(demangled), self.script());
        match (name, code) {
            (Some(name), Some(code)) if is_torch(code.file_name()) => {
                names::in_torch(&script[users_frame(script).map_or(0, |it| it + 1)..], &name)
            }
            (Some(name), _) => name,
            (None, _) => self.calls[entry].frames().swap_remove(0).function,
        }
    }

    fn script(&self) -> &[Frame] {
        self.snapshot.script.as_deref().unwrap_or_default()
    }

    /// The depth of the innermost frame of the interpreter.
    fn interpreter(&self) -> Option<usize> {
        self.calls.iter().position(|call| call.owner == Owner::Python)
    }

    /// The frames to show to the user, the outermost first. A library's call is one frame, and those of a
    /// Python script replace the interpreter's. With `full_depth` nothing is left out.
    pub fn shown(&self, full_depth: bool) -> Vec<Frame> {
        let script = match &self.snapshot.script {
            Some(script) => script.clone(),
            None => vec![Frame::named("(Python frames are missing)")],
        };
        let (mut shown, mut depth, mut is_cut) = (Vec::new(), 0, false);
        while depth < self.calls.len() && !is_cut {
            if Some(depth) == self.interpreter() {
                shown.extend(script.iter().rev().cloned());
                is_cut = !full_depth && !self.script().is_empty();
            }
            match self.entry_from(depth).filter(|_| !full_depth) {
                _ if is_cut => {}
                Some(entry) => {
                    shown.push(Frame::named(self.call_name(entry)));
                    depth = entry;
                }
                None if self.steps[depth].is_signal_frame => shown.push(Frame::named("(signal)")),
                None => shown.extend(self.calls[depth].frames().into_iter().rev()),
            }
            is_cut |= !full_depth && shown.last().is_some_and(|frame| frame.function == "main");
            depth += 1;
        }
        shown
            .extend((!is_cut && !self.is_whole).then(|| Frame::named("(older calls are missing)")));
        shown.reverse();
        shown
    }

    /// The innermost frame of the user's own code that has a source line, or else the innermost without one.
    pub fn place(&self) -> Option<Frame> {
        let inner = self.entry_from(0).unwrap_or(0);
        let outer =
            self.interpreter().filter(|_| !self.script().is_empty()).unwrap_or(self.calls.len());
        let calls = self.calls.get(inner..outer).unwrap_or_default().iter().rev();
        let of = |owners: &[Owner]| {
            let native =
                calls.clone().filter(|call| owners.contains(&call.owner)).flat_map(Call::frames);
            let mut frames: Vec<_> = self.script().iter().cloned().chain(native).collect();
            users_frame(&frames).map(|index| frames.swap_remove(index))
        };
        of(&[Owner::Program, Owner::Library]).or_else(|| of(&[Owner::Package]))
    }
}

/// The index of the frame that the user most likely wants to see. `frames` has the outermost first.
fn users_frame(frames: &[Frame]) -> Option<usize> {
    let merit = |frame: &Frame| {
        frame.file.as_deref().filter(|_| frame.line.is_some()).map_or(1, |it| 2 * familiarity(it))
    };
    (0..frames.len()).max_by_key(|&index| merit(&frames[index]))
}

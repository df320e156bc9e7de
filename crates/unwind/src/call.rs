//! The call of a communication library that a thread is in.

use std::collections::BTreeSet;

use crate::machine_code::{argument, callee};
use crate::memory::words_of;
use crate::process::Step;
use crate::stack::{Call, Stack};
use crate::unwinding::return_slots;

/// How many words below its return address a function may use to save its caller's registers.
const SAVED_REGISTERS: usize = 6;

/// The collectives that have a root, each with the index of that argument.
const ROOTED: [(&str, usize); 6] = [
    ("MPI_Bcast", 3),
    ("MPI_Reduce", 5),
    ("MPI_Gather", 6),
    ("MPI_Scatter", 6),
    ("MPI_Gatherv", 7),
    ("MPI_Scatterv", 7),
];

pub struct ActiveCall<'a> {
    pub stack: &'a Stack<'a>,
    pub name: String,
    /// The depth of the library's outermost frame.
    entry: usize,
    /// The words in the library's frames and in the registers, which may hold handles of requests.
    pub words_within: BTreeSet<u64>,
    /// The words in the callers' frames, and their saved registers.
    pub words_of_callers: Vec<u64>,
}

impl<'a> ActiveCall<'a> {
    pub fn of(stack: &'a Stack) -> Option<Self> {
        let (entry, words) = (stack.entry()?, words_of(&stack.snapshot.stack));
        let slots = return_slots(stack.snapshot, &stack.steps);
        // If a return address is not in the copy of the stack, the frames below it fill the rest of the copy.
        let slot = |depth: usize| slots[depth].unwrap_or(words.len());
        let (boundary, end) = (slot(entry + 1), slot(slots.len() - 1));
        // On AArch64 a function's variables lie above its return address, up to its caller's stack pointer.
        let size = stack.steps[entry + 1].stack_pointer().filter(|_| cfg!(target_arch = "aarch64"));
        let size = size.and_then(|it| it.checked_sub(stack.snapshot.registers.stack_pointer));
        let words_within = words.iter().take(size.map_or(boundary, |bytes| bytes as usize / 8));
        let words_within = words_within.chain(&stack.snapshot.registers.all).copied().collect();
        let words_of_callers =
            words.get(boundary.saturating_sub(SAVED_REGISTERS)..end).unwrap_or_default().to_vec();
        Some(Self { stack, name: stack.call_name(entry), entry, words_within, words_of_callers })
    }

    /// The frames of the call, the innermost first.
    pub fn frames(&self) -> &[Call] {
        &self.stack.calls[..=self.entry]
    }

    /// The frames that have led to the call, of which there is at least one.
    pub fn callers(&self) -> &[Step] {
        &self.stack.steps[self.entry + 1..]
    }

    /// The root that the program has given to a collective. No library keeps it, so it is taken from the
    /// instructions that have passed it to the C function. Open MPI passes it on in the same place.
    pub fn root(&self) -> Option<u32> {
        let &(_, index) = ROOTED.iter().find(|(name, _)| *name == self.name)?;
        let Stack { target, steps, calls, .. } = self.stack;
        let is_c_function = |symbol: String| symbol.trim_start_matches('P') == self.name;
        let passed_by = |depth: usize| {
            argument(&target.memory, calls[depth].code.as_ref()?.extent()?, &steps[depth], index)
        };
        let calls_it = |&depth: &usize| {
            let called = callee(&target.memory, steps[depth].return_address())
                .and_then(|it| target.code_at(it));
            called.and_then(|code| code.symbol()).is_some_and(is_c_function)
        };
        let passes_on = |&depth: &usize| {
            is_c_function(calls[depth].symbol())
                && callee(&target.memory, steps[depth].return_address()).is_none()
                && target.maps.find("libopen-pal").is_some()
        };
        let given = (1..=self.entry + 1).find(calls_it).and_then(passed_by);
        given.or_else(|| (1..=self.entry).find(passes_on).and_then(passed_by))?.try_into().ok()
    }
}

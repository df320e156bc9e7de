//! From a snapshot to its callers, and only to those that it did have at that moment.

use flux_pmix_inspect::{Snapshot, without_signature};

use crate::files::Target;
use crate::machine_code::{callee, frame_size, return_addresses};
use crate::memory::words_of;
use crate::owner::Owner;
use crate::process::{Guess, MAX_DEPTH, Step};

/// How many guesses at a register of a sleeping thread are tried.
const MOST_GUESSES: usize = 64;

/// The C library's wrappers of system calls have no symbols once it is stripped, and are shorter than this.
const LONGEST_WRAPPER: u64 = 512;

/// The steps with the innermost first, and whether they reach the thread's beginning.
pub fn unwind(target: &Target, snapshot: &Snapshot) -> (Vec<Step>, bool) {
    let steps = walk(target, snapshot, Guess::default());
    let steps = match snapshot.is_asleep() && steps.len() < MAX_DEPTH && !is_whole(target, &steps) {
        true => with_link_register(target, snapshot, &steps)
            .or_else(|| with_frame_pointer(target, snapshot, &steps))
            .unwrap_or(steps),
        false => steps,
    };
    let is_whole = is_whole(target, &steps);
    (steps, is_whole)
}

/// Frames beyond the snapshot's copy of the stack are read from the process, which has run on. They count
/// only if it is still within the outermost call that the copy has.
fn walk(target: &Target, snapshot: &Snapshot, guess: Guess) -> Vec<Step> {
    let (mut steps, copied) = target.process.walk(snapshot, &target.memory, guess);
    if copied < steps.len() {
        let outermost = return_slots(snapshot, &steps[..copied]).pop().flatten();
        let is_still_there = outermost.map_or(snapshot.is_asleep(), |slot| {
            let word = target.memory.word(snapshot.registers.stack_pointer + 8 * slot as u64);
            word.is_ok_and(|word| without_signature(word) == steps[copied - 1].return_address())
        });
        steps.truncate(if is_still_there { steps.len() } else { copied });
    }
    steps
}

fn addresses_on_stack(snapshot: &Snapshot) -> Vec<u64> {
    words_of(&snapshot.stack).into_iter().map(without_signature).collect()
}

/// For each step, the index of the word in the copy of the stack that holds its return address. The
/// innermost step has none.
pub fn return_slots(snapshot: &Snapshot, steps: &[Step]) -> Vec<Option<usize>> {
    let (words, mut next) = (addresses_on_stack(snapshot), 0);
    let slot = |(depth, step): (usize, &Step)| {
        // A frame's stack pointer is just above the slot, and a search could find a stale copy.
        let pointer = step.stack_pointer().filter(|_| cfg!(target_arch = "x86_64"));
        let known = pointer.and_then(|it| it.checked_sub(snapshot.registers.stack_pointer + 8));
        let from = known.map_or(next, |offset| offset as usize / 8);
        let found = words
            .get(from..)
            .filter(|_| depth > 0)?
            .iter()
            .position(|&it| it == step.return_address())?;
        next = from + found + 1;
        Some(from + found)
    };
    steps.iter().enumerate().map(slot).collect()
}

/// Every thread begins in the C library, which in the main thread is called from the program's entry point.
fn is_whole(target: &Target, steps: &[Step]) -> bool {
    let is_of_libc = |step: &Step| {
        let starts = ["libc.", "libc-", "libpthread"];
        target
            .code_at(step.address)
            .is_some_and(|code| starts.iter().any(|it| code.file_name().starts_with(it)))
    };
    match steps {
        [calls @ .., outer, _] => {
            is_of_libc(outer)
                && !calls.iter().all(is_of_libc)
                && steps.iter().all(|step| target.code_at(step.address).is_some())
        }
        _ => false,
    }
}

/// On AArch64, a function that calls no other keeps its return address in the link register, and the snapshot
/// of a sleeping thread lacks that. But the function's caller has saved its own return address on the stack.
/// That follows a call of the caller, whose code in turn has the call of the sleeping function.
fn with_link_register(target: &Target, snapshot: &Snapshot, known: &[Step]) -> Option<Vec<Step>> {
    let ([sleeping], true) = (known, cfg!(target_arch = "aarch64")) else { return None };
    let extent_at = |address| target.code_at(address)?.extent();
    let is_call_of_sleeper = |&end: &u64| {
        callee(&target.memory, end).is_some_and(|called| match extent_at(sleeping.address) {
            Some(code) => called == code.start,
            None => sleeping.address.wrapping_sub(called) < LONGEST_WRAPPER,
        })
    };
    let words = addresses_on_stack(snapshot);
    let slots = (1..words.len()).filter(|&slot| target.process.module_at(words[slot]).is_some());
    slots.take(MOST_GUESSES).find_map(|slot| {
        let caller = callee(&target.memory, words[slot])?;
        let code = extent_at(caller).unwrap_or(caller..caller.saturating_add(LONGEST_WRAPPER));
        let mut calls =
            return_addresses(&target.memory, code).into_iter().filter(is_call_of_sleeper);
        let link_register = Some(calls.next()?);
        // Of two such calls in the program's own code, we could show the wrong line.
        if target.code_at(caller)?.owner() != Owner::Runtime && calls.next().is_some() {
            return None;
        }
        // A function saves the frame pointer just below the return address, and then points it there.
        let frame_pointer = Some(snapshot.registers.stack_pointer + 8 * (slot as u64 - 1));
        let steps = walk(target, snapshot, Guess { frame_pointer, link_register });
        let is_complete = steps.len() == MAX_DEPTH || is_whole(target, &steps);
        (is_complete && return_slots(snapshot, &steps).get(2) == Some(&Some(slot))).then_some(steps)
    })
}

/// Code that keeps a frame pointer, as at -O0, cannot be unwound without it, and the snapshot of a sleeping
/// thread lacks it. So slots of the stack are tried, from the lowest up. A function's variables may still
/// hold the frames of calls that have long returned, so a guess must also agree with the machine code.
fn with_frame_pointer(target: &Target, snapshot: &Snapshot, known: &[Step]) -> Option<Vec<Step>> {
    let (words, depth) = (addresses_on_stack(snapshot), known.len().checked_sub(1)?);
    let bottom = if depth == 0 { 0 } else { return_slots(snapshot, known).pop()?? + 1 };
    let address_of = |slot: usize| snapshot.registers.stack_pointer + 8 * slot as u64;
    let stuck = target.code_at(known[depth].address)?;
    let by_prologue = |start| Some(address_of(bottom) + frame_size(&target.memory, start)?);
    let expected = stuck.extent().and_then(|code| by_prologue(code.start));
    let slots = (bottom..words.len().saturating_sub(1))
        .filter(|&slot| target.process.module_at(words[slot + 1]).is_some());
    let guesses = expected.into_iter().chain(slots.map(address_of).take(MOST_GUESSES));
    guesses.into_iter().find_map(|guess| {
        let steps =
            walk(target, snapshot, Guess { frame_pointer: Some(guess), ..Guess::default() });
        let called = |depth: usize| callee(&target.memory, steps.get(depth + 1)?.return_address());
        let start_of =
            |depth: usize| Some(target.code_at(steps.get(depth)?.address)?.extent()?.start);
        let agrees = match (called(depth), start_of(depth)) {
            // The functions of a runtime often have no symbols, and jump to each other.
            (called, _) if stuck.owner() == Owner::Runtime => called
                .is_none_or(|it| target.code_at(it).is_some_and(|it| it.is_in_file_of(&stuck))),
            (Some(called), Some(start)) if called == start => {
                Some(guess) == expected || called_by_next(&steps, depth, target)
            }
            (Some(called), None) => {
                called <= known[depth].address && by_prologue(called) == Some(guess)
            }
            (Some(_), Some(_)) | (None, _) => Some(guess) == expected,
        };
        let is_complete = steps.len() == MAX_DEPTH || is_whole(target, &steps);
        (agrees && steps.len() > known.len() && is_complete).then_some(steps)
    })
}

/// Whether the caller of the frame at `depth` may itself have been called by the frame beyond it.
fn called_by_next(steps: &[Step], depth: usize, target: &Target) -> bool {
    let Some([caller, next, ..]) = steps.get(depth + 1..) else { return false };
    let start =
        target.code_at(caller.address).and_then(|code| code.extent()).map(|code| code.start);
    callee(&target.memory, next.return_address()).is_none_or(|called| Some(called) == start)
}

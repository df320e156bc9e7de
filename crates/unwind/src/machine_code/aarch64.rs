//! The instructions of AArch64.

use std::ops::Range;

use super::LONGEST_FUNCTION;
use crate::memory::Memory;
use crate::process::Step;

fn is_direct_call(instruction: i32) -> bool {
    instruction as u32 >> 26 == 0b100101
}

/// The function that the call before `end` has called, or `None` if it did so through a pointer. That function
/// may since have jumped to another, and left no frame of its own.
pub fn callee(memory: &Memory, end: u64) -> Option<u64> {
    const BTI_C: i32 = 0xd503_245f_u32 as i32;
    let at = end.checked_sub(4)?;
    let call = memory.int(at).ok().filter(|&it| is_direct_call(it))?;
    let target = at.wrapping_add_signed(i64::from(call << 6 >> 4));
    // An entry of the procedure linkage table is `adrp x16, PAGE`, then `ldr x17, [x16, OFFSET]`.
    let entry = target + if memory.int(target).ok()? == BTI_C { 4 } else { 0 };
    let (page, load) = (memory.int(entry).ok()?, memory.int(entry + 4).ok()? as u32);
    if page as u32 & 0x9f00_001f != 0x9000_0010 || load & 0xffc0_03ff != 0xf940_0211 {
        return Some(target);
    }
    let pages = i64::from(page << 8 >> 13 << 2 | page >> 29 & 3);
    let slot =
        (entry & !0xfff).wrapping_add_signed(pages << 12) + 8 * u64::from(load >> 10 & 0xfff);
    memory.word(slot).ok()
}

/// What each direct call within `code` leaves in the link register.
pub fn return_addresses(memory: &Memory, code: Range<u64>) -> Vec<u64> {
    let length = code.end.saturating_sub(code.start).min(LONGEST_FUNCTION);
    let Ok(block) = memory.block(code.start, length) else { return Vec::new() };
    let calls = (0..length).step_by(4).filter(|&at| block.int(at).is_ok_and(is_direct_call));
    calls.map(|at| code.start + at + 4).collect()
}

/// Prologues are decoded on x86-64 only. Here few functions need their frame pointer to be unwound.
pub fn frame_size(_: &Memory, _: u64) -> Option<u64> {
    None
}

/// Arguments are traced on x86-64 only.
pub fn argument(_: &Memory, _: Range<u64>, _: &Step, _: usize) -> Option<i32> {
    None
}

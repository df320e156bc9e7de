//! The instructions of x86-64.

use std::ops::Range;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};

use super::LONGEST_FUNCTION;
use crate::memory::Memory;
use crate::process::Step;

const LONGEST_PROLOGUE: u64 = 192;

/// The registers of a call's first arguments on x86-64. The others are on the stack.
const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// The registers that a call leaves as they were, with their numbers in DWARF.
const PRESERVED: [(Register, usize); 7] = [
    (Register::RBX, 3),
    (Register::RBP, 6),
    (Register::RSP, 7),
    (Register::R12, 12),
    (Register::R13, 13),
    (Register::R14, 14),
    (Register::R15, 15),
];

/// Nothing on other processors than x86-64.
fn instructions(memory: &Memory, code: Range<u64>) -> Option<Vec<Instruction>> {
    let length = code
        .end
        .checked_sub(code.start)
        .filter(|&it| it <= LONGEST_FUNCTION && cfg!(target_arch = "x86_64"))?;
    let bytes = memory.block(code.start, length).ok()?;
    Some(Decoder::with_ip(64, &bytes.0, code.start, DecoderOptions::NONE).into_iter().collect())
}

/// The function that the call before `end` has called, or `None` if it did so through a pointer. That function
/// may since have jumped to another, and left no frame of its own.
pub fn callee(memory: &Memory, end: u64) -> Option<u64> {
    let ending_here = |length| {
        let first = *instructions(memory, end.checked_sub(length)?..end)?.first()?;
        (first.mnemonic() == Mnemonic::Call && first.next_ip() == end).then_some(first)
    };
    let from_table = |it: Instruction| {
        it.is_ip_rel_memory_operand()
            .then(|| memory.word(it.ip_rel_memory_address()).ok())
            .flatten()
    };
    let Some(direct) = ending_here(5).filter(Instruction::is_call_near) else {
        return from_table(ending_here(6)?);
    };
    // An entry of the procedure linkage table only jumps to an address from the global offset table.
    let target = direct.near_branch_target();
    let mut entry = instructions(memory, target..target.saturating_add(16))?.into_iter();
    let jump = entry
        .find(|it| it.mnemonic() != Mnemonic::Endbr64)
        .filter(Instruction::is_jmp_near_indirect);
    Some(jump.and_then(from_table).unwrap_or(target))
}

/// Nothing, as x86-64 has no link register: each return address is on the stack.
pub fn return_addresses(_: &Memory, _: Range<u64>) -> Vec<u64> {
    Vec::new()
}

/// How far above its stack pointer the frame pointer of the function at `start` is, after its prologue.
pub fn frame_size(memory: &Memory, start: u64) -> Option<u64> {
    let code = instructions(memory, start..start.saturating_add(LONGEST_PROLOGUE))?.into_iter();
    let sets_pointer = |it: &Instruction| {
        (it.mnemonic(), it.op0_register(), it.op1_register())
            == (Mnemonic::Mov, Register::RBP, Register::RSP)
    };
    let mut prologue = code
        .skip_while(|it| !sets_pointer(it))
        .take_while(|it| it.flow_control() == FlowControl::Next);
    prologue.next()?;
    prologue.try_fold(0u64, |size, it| match (it.mnemonic(), it.op0_register()) {
        (Mnemonic::Push, _) => size.checked_add(8),
        (Mnemonic::Sub, Register::RSP) => size.checked_add(it.try_immediate(1).ok()?),
        (Mnemonic::Add, Register::RSP) => {
            size.checked_add(it.try_immediate(1).ok()?.wrapping_neg())
        }
        (_, Register::RSP) => None,
        _ => Some(size),
    })
}

/// The `int` that `caller`, a frame of the `function` at these addresses, has passed as an argument. The
/// instructions before the call are followed back to a constant, or to a register or a variable that has not
/// changed since. In any doubt the result is `None`.
pub fn argument(memory: &Memory, function: Range<u64>, caller: &Step, index: usize) -> Option<i32> {
    let code = instructions(memory, function)?;
    let preserved = |register: Register, changed: &[Register]| {
        let &(_, number) =
            PRESERVED.iter().find(|(it, _)| *it == register && !changed.contains(it))?;
        caller.registers[number]
    };
    let Some(mut wanted) = ARGUMENTS.get(index).copied() else {
        return memory
            .int(preserved(Register::RSP, &[])? + 8 * (index - ARGUMENTS.len()) as u64)
            .ok();
    };
    let call = code.iter().position(|it| it.next_ip() == caller.return_address())?;
    let (mut factory, mut changed, mut has_stored) =
        (InstructionInfoFactory::new(), Vec::new(), false);
    let writes = |access| {
        !matches!(
            access,
            OpAccess::None | OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
        )
    };
    for it in code[..call].iter().rev() {
        if it.flow_control() != FlowControl::Next
            || code.iter().any(|jump| jump.near_branch_target() == it.next_ip())
        {
            return None;
        }
        let info = factory.info(it);
        let written = info.used_registers().iter().filter(|used| writes(used.access()));
        let written: Vec<_> = written.map(|used| used.register().full_register()).collect();
        changed.extend(&written);
        has_stored |= it.mnemonic() != Mnemonic::Push
            && info.used_memory().iter().any(|used| writes(used.access()));
        if !written.contains(&wanted) {
            continue;
        }
        let source = it.op1_register().full_register();
        match (it.mnemonic(), it.op1_kind()) {
            _ if it.op0_register().size() < 4 => return None,
            (Mnemonic::Xor, OpKind::Register) if source == wanted => return Some(0),
            (Mnemonic::Mov, OpKind::Register) => match preserved(source, &changed) {
                Some(value) => return Some(value as i32),
                None => wanted = source,
            },
            (Mnemonic::Mov, OpKind::Memory) if !has_stored && !it.has_segment_prefix() => {
                let value_of = |register: Register, _, _| {
                    if register.is_segment_register() {
                        Some(0)
                    } else {
                        preserved(register, &changed)
                    }
                };
                return memory.int(it.virtual_address(1, 0, value_of)?).ok();
            }
            (Mnemonic::Mov, _) => return it.try_immediate(1).ok().map(|value| value as i32),
            _ => return None,
        }
    }
    None
}

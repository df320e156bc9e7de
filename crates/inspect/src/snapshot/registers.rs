//! A thread's registers, from the orders in which the kernel gives them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Registers {
    pub program_counter: u64,
    pub stack_pointer: u64,
    /// In DWARF's order. Empty for a thread that sleeps, of which the kernel shows only the two above.
    pub all: Vec<u64>,
}

/// Indexes into one of the kernel's arrays of registers.
#[derive(Clone, Copy)]
pub struct Order {
    pub program_counter: usize,
    pub stack_pointer: usize,
    /// Of each register, in DWARF's order.
    pub dwarf: &'static [usize],
}

impl Order {
    /// On AArch64, ptrace and perf have the same order. `None` on other processors.
    #[cfg(not(target_arch = "x86_64"))]
    #[rustfmt::skip]
    pub const OF_AARCH64: Option<Self> = match cfg!(target_arch = "aarch64") {
        true => Some(Self { program_counter: 32, stack_pointer: 31, dwarf: &[
            0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
            16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
        ] }),
        false => None,
    };

    pub fn read(&self, values: &[u64]) -> Registers {
        let value = |index: usize| values.get(index).copied().unwrap_or(0);
        Registers {
            program_counter: value(self.program_counter),
            stack_pointer: value(self.stack_pointer),
            all: self.dwarf.iter().copied().map(value).collect(),
        }
    }
}

/// With AArch64's pointer authentication, a saved return address has a signature in its upper bits.
#[cfg(target_arch = "aarch64")]
pub fn without_signature(mut word: u64) -> u64 {
    // SAFETY: this is `xpaclri`, which changes the link register alone. Older processors skip it.
    unsafe {
        std::arch::asm!("hint #7", inout("lr") word, options(pure, nomem, nostack, preserves_flags))
    };
    word
}

#[cfg(not(target_arch = "aarch64"))]
pub fn without_signature(word: u64) -> u64 {
    word
}

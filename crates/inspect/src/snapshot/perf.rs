//! Has the kernel copy a running thread's registers and stack at a tick of its clock, as a profiler does.
//! The thread is not stopped and gets no signal, so none of its system calls is disturbed.

use std::ffi::c_void;
use std::fs::File;
use std::num::NonZero;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::unistd::{SysconfVar, sysconf};
use perf_event_open_sys::bindings::*;

use super::registers::{Order, Registers};
use crate::perf_event;

const TICK_NANOSECONDS: u64 = 50_000;

/// The ring holds one record, which has this much of the stack and little else.
const STACK_BYTES: u32 = 60 << 10;
const RING_BYTES: usize = 64 << 10;

/// The registers that are asked for, by perf's numbers, and their order in a record.
#[cfg(target_arch = "x86_64")]
const REGISTERS: (u64, Option<Order>) = (
    0xff_01ff,
    Some(Order {
        program_counter: 8,
        stack_pointer: 7,
        dwarf: &[0, 3, 2, 1, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16, 8],
    }),
);
#[cfg(not(target_arch = "x86_64"))]
const REGISTERS: (u64, Option<Order>) = ((1 << 33) - 1, Order::OF_AARCH64);

/// A request for one sample, which comes once the thread has run outside the kernel for a moment.
pub struct PendingSample {
    event: File,
    /// A page that describes the ring, and then the ring.
    mapping: NonNull<c_void>,
    page: usize,
}

impl PendingSample {
    /// `None` if the kernel refuses.
    pub fn of(thread: i32) -> Option<Self> {
        let mut attributes = perf_event_attr {
            type_: PERF_TYPE_SOFTWARE,
            config: PERF_COUNT_SW_CPU_CLOCK.into(),
            sample_type: (PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER).into(),
            sample_regs_user: REGISTERS.1.and(Some(REGISTERS.0))?,
            sample_stack_user: STACK_BYTES,
            ..perf_event_attr::default()
        };
        attributes.__bindgen_anon_2.wakeup_events = 1;
        let event = perf_event::open(attributes, TICK_NANOSECONDS, thread).ok()?;
        let page = usize::try_from(sysconf(SysconfVar::PAGE_SIZE).ok()??).ok()?;
        // In a ring that we may write to, the kernel overwrites no record.
        let (length, access) =
            (NonZero::new(page + RING_BYTES)?, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        // SAFETY: the kernel chooses the address, so no other mapping is replaced.
        let mapping =
            unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, &event, 0) }.ok()?;
        let sample = Self { event, mapping, page };
        perf_event::enable_once(&sample.event).ok().and(Some(sample))
    }

    /// Waits a few milliseconds at most for the registers and the top of the stack.
    pub fn take(&self) -> Option<(Registers, Bytes)> {
        poll(&mut [PollFd::new(self.event.as_fd(), PollFlags::POLLIN)], 5u8).ok()?;
        // SAFETY: the mapping begins with this structure, whose head the kernel writes atomically. The
        // ring before the head is complete, and stays as it is, since we never move the tail.
        let mut ring = unsafe {
            let header = self.mapping.cast::<perf_event_mmap_page>().as_ptr();
            let head = AtomicU64::from_ptr(&raw mut (*header).data_head).load(Ordering::Acquire);
            let start = self.mapping.cast::<u8>().add(self.page).as_ptr();
            std::slice::from_raw_parts(start, RING_BYTES.min(head as usize))
        };
        // A record begins with four bytes of its kind, two of flags, and two of its length.
        while let Some((&[a, b, c, d, _, _, low, high], body)) = ring.split_first_chunk() {
            if u32::from_ne_bytes([a, b, c, d]) == PERF_RECORD_SAMPLE {
                return read_record(body);
            }
            ring = ring.get(usize::from(u16::from_ne_bytes([low, high])).max(8)..)?;
        }
        None
    }
}

/// A record has the kind of the registers, the registers, the room for the stack, that room, and how much of
/// it is filled.
fn read_record(body: &[u8]) -> Option<(Registers, Bytes)> {
    let count = REGISTERS.0.count_ones() as usize;
    let (words, rest) = body.split_at_checked(8 * (count + 2))?;
    let words: Vec<_> = words.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
    let (room, rest) = rest.split_at_checked(*words.last()? as usize)?;
    let stack = room.get(..u64::from_ne_bytes(*rest.first_chunk()?) as usize)?;
    let is_complete = words[0] == u64::from(PERF_SAMPLE_REGS_ABI_64);
    is_complete.then_some((REGISTERS.1?.read(&words[1..]), Bytes::copy_from_slice(stack)))
}

impl Drop for PendingSample {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours and has this length, and nothing borrows it.
        let _ = unsafe { munmap(self.mapping, self.page + RING_BYTES) };
    }
}

//! What a process's instructions say where its stack and its symbols say too little.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(not(target_arch = "aarch64"), path = "x86_64.rs")]
mod processor;

pub use processor::{argument, callee, frame_size, return_addresses};

const LONGEST_FUNCTION: u64 = 1 << 20;

//! A rank's memory. It is untrusted input: any address may be wrong, and any list may be a loop.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

/// How many bytes may be read to answer one question. Each read counts as a page at least, so that a walk
/// along a looping list ends soon.
const BUDGET: u64 = 256 << 20;
const PAGE: u64 = 4096;

const LONGEST_TEXT: usize = 80;

pub struct Memory {
    file: File,
    left: Cell<u64>,
}

/// A copy of a structure, or of several in a row.
pub struct Block(pub Vec<u8>);

impl Memory {
    pub fn new(file: File) -> Self {
        Self { file, left: BUDGET.into() }
    }

    /// Begins the budget of the next question.
    pub fn renew(&self) -> &Self {
        self.left.set(BUDGET);
        self
    }

    /// Whether the process has ended, or runs another program. The kernel then gives no bytes for any
    /// address, and before that an error for one that is not mapped.
    pub fn is_gone(&self) -> bool {
        matches!(self.file.read_at(&mut [0], 0), Ok(0))
    }

    pub fn block(&self, address: u64, length: u64) -> Result<Block> {
        self.left
            .set(self.left.get().checked_sub(length.max(PAGE)).context("it has too much to read")?);
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, address)?;
        Ok(Block(bytes))
    }

    pub fn word(&self, address: u64) -> Result<u64> {
        self.block(address, 8)?.word(0)
    }

    pub fn int(&self, address: u64) -> Result<i32> {
        self.block(address, 4)?.int(0)
    }

    pub fn text(&self, address: u64) -> Result<String> {
        let mut bytes = [0; LONGEST_TEXT];
        let length = self.file.read_at(&mut bytes, address)?;
        Ok(printable(&String::from_utf8_lossy(
            bytes[..length].split(|&byte| byte == 0).next().unwrap_or_default(),
        )))
    }
}

pub fn words_of(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()
}

/// Shortens text from a rank and replaces its control characters, so that it cannot start a line of its own
/// in a report, nor steer a terminal.
pub fn printable(text: &str) -> String {
    text.chars().take(4 * LONGEST_TEXT).map(|c| if c.is_control() { '?' } else { c }).collect()
}

impl Block {
    fn at<const N: usize>(&self, offset: u64) -> Result<[u8; N]> {
        self.0
            .get(offset as usize..)
            .and_then(<[u8]>::first_chunk)
            .copied()
            .context("a structure is too short")
    }

    pub fn word(&self, offset: u64) -> Result<u64> {
        self.at(offset).map(u64::from_ne_bytes)
    }

    pub fn int(&self, offset: u64) -> Result<i32> {
        self.at(offset).map(i32::from_ne_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_ends_and_text_stays_text() {
        let (memory, name) = (Memory::new(File::open("/proc/self/mem").unwrap()), c"a\n\x1b[2J%s");
        assert_eq!(memory.text(name.as_ptr() as u64).unwrap(), "a??[2J%s");
        let link = Cell::new(0u64);
        link.set(link.as_ptr() as u64);
        let walk = std::iter::successors(Some(link.get()), |&next| memory.word(next).ok());
        assert_eq!(walk.take(1 << 20).count() as u64, BUDGET / PAGE + 1);
        assert!(Memory::new(File::open("/proc/self/mem").unwrap()).block(0, u64::MAX).is_err());
    }
}

//! A rank's output on its way to the launcher that the user has started.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;

use bytes::{Bytes, BytesMut};
use flux_pmix_core::job::{Rank, Stream};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::{Deserialize, Serialize};

/// Output without a newline is passed on in pieces of this size.
const LONGEST_LINE: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frame {
    pub rank: Rank,
    pub stream: Stream,
    pub bytes: Bytes,
}

/// Reads a rank's pipe or terminal to its end. Unless `is_raw`, each piece ends with a newline, so that the
/// lines of different ranks do not mix. Nothing is read while `deliver` blocks, which holds the rank up.
pub fn pump(mut source: File, is_raw: bool, mut deliver: impl FnMut(Bytes)) {
    let (mut held, mut buffer) = (BytesMut::new(), [0; 1 << 14]);
    loop {
        match source.read(&mut buffer) {
            Ok(length @ 1..) => held.extend_from_slice(&buffer[..length]),
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            // A pseudo-terminal reports its end as an error.
            Ok(0) | Err(_) => break,
        }
        // A terminal gives 4 KiB at a time, which is too little for one message, so read on.
        if held.len() < LONGEST_LINE && has_more(&source) {
            continue;
        }
        let length = match memchr::memrchr(b'\n', &held) {
            Some(newline) if !is_raw => newline + 1,
            None if !is_raw && held.len() < LONGEST_LINE => continue,
            _ => held.len(),
        };
        deliver(held.split_to(length).freeze());
    }
    if !held.is_empty() {
        deliver(held.freeze());
    }
}

fn has_more(source: &File) -> bool {
    poll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
}

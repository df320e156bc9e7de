//! Reads just enough of what clients send to know who they are and what they wait for.
//!
//! These formats hold from PMIx 4 on, as clients and servers of different versions must meet.
//! Anything else, such as the self-describing buffers of a debug build, is passed over.
#![forbid(unsafe_code)]

use std::ops::Range;

use crate::job::{Awaited, Collective, Kind, Members, Proc};
use crate::pmix::sys::RANK_WILDCARD;
use flux_pmix_libpmix::{Version, parse_version};

/// Three 32-bit numbers, padded to a multiple of the word size.
pub const HEADER_BYTES: usize = 12usize.next_multiple_of(size_of::<usize>());

/// A request starts with a count of one, then its command.
pub const COMMAND_BYTES: usize = 2;

const FENCE: u8 = 3;
const GET: u8 = 4;
const FINALIZE: u8 = 5;
const CONNECT: u8 = 10;
const DISCONNECT: u8 = 11;
const GROUP_CONSTRUCT: u8 = 24;

/// The tag that the reply will carry, and the length of the body.
pub fn header(bytes: &[u8]) -> Option<(u32, usize)> {
    let (words, _) = bytes.get(..HEADER_BYTES)?.as_chunks();
    Some((u32::from_be_bytes(words[1]), u32::from_be_bytes(words[2]) as usize))
}

/// The first message of a rank.
pub struct Greeting {
    pub proc: Proc,
    pub version: Option<Version>,
    /// Where the user and group that the rank claims to be are.
    pub credential: Range<usize>,
}

/// `None` for a tool.
pub fn greeting(bytes: &[u8]) -> Option<Greeting> {
    let mut reader = Reader(bytes);
    let native = reader.c_string()? == "native";
    let length = reader.word()? as usize;
    let start = bytes.len() - reader.0.len();
    reader.take(length)?;
    reader.take(1).filter(|role| role == &[0])?;
    let job = reader.c_string()?.parse().ok()?;
    let proc = Proc { job, rank: reader.word()? };
    let version = parse_version(reader.c_string()?);
    Some(Greeting { proc, version, credential: start..start + if native { length } else { 0 } })
}

/// Whether a request that starts so can make a rank wait for others.
pub fn may_block(start: &[u8]) -> bool {
    matches!(start, [2, FENCE | GET | CONNECT | DISCONNECT | GROUP_CONSTRUCT, ..])
}

pub fn is_finalize(start: &[u8]) -> bool {
    matches!(start, [2, FINALIZE, ..])
}

pub fn awaited(body: &[u8]) -> Option<Awaited> {
    let mut reader = Reader(body.get(COMMAND_BYTES..)?);
    let kind = match body[1] {
        FENCE => Kind::Fence,
        CONNECT => Kind::Connect,
        DISCONNECT => Kind::Disconnect,
        GROUP_CONSTRUCT => Kind::Group(reader.one()?.string()?.to_owned()),
        GET => {
            let job = reader.one()?.string()?.parse().ok()?;
            return Some(Awaited::Get(Proc { job, rank: reader.one()?.number()? }));
        }
        _ => return None,
    };
    let count = reader.one()?.number()?;
    reader.number().filter(|&again| Some(again) == count.checked_mul(2))?;
    let mut members = Members::default();
    for _ in 0..count {
        let (job, rank) = (reader.string()?.parse().ok()?, reader.number()?);
        members.add(job, (rank != RANK_WILDCARD).then_some(rank));
    }
    Some(Awaited::Collective(Collective { kind, members }))
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn word(&mut self) -> Option<u32> {
        self.take(4)?.try_into().ok().map(u32::from_be_bytes)
    }

    fn c_string(&mut self) -> Option<&'a str> {
        let bytes = self.take(memchr::memchr(0, self.0)? + 1)?;
        str::from_utf8(&bytes[..bytes.len() - 1]).ok()
    }

    /// Seven bits to a byte, as in postcard. Counts and lengths are signed, and so come doubled.
    fn number(&mut self) -> Option<u32> {
        let (number, rest) = postcard::take_from_bytes(self.0).ok()?;
        self.0 = rest;
        Some(number)
    }

    /// Passes the count before a single value.
    fn one(&mut self) -> Option<&mut Self> {
        (self.number()? == 2).then_some(self)
    }

    fn string(&mut self) -> Option<&'a str> {
        let length = self.number()? / 2;
        Reader(self.take(length as usize)?).c_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FENCE_OF_ALL: &[u8] = b"\x02\x03\x02\x01\x02\x16flux-7-0@0\0\xfe\xff\xff\xff\x0f\x02\0";
    const GREETING: &[u8] = b"native\0\0\0\0\x08UUUUGGGG\0flux-7-0@0\0\0\0\0\x035.0.8\0v41\0";

    #[test]
    fn reads_a_greeting_and_a_fence() {
        let greeting = greeting(GREETING).unwrap();
        assert_eq!(greeting.proc.to_string(), "flux-7-0@0.3");
        assert_eq!(&GREETING[greeting.credential], b"UUUUGGGG");
        assert_eq!(greeting.version, Some((5, 0, 8)));
        let mut members = Members::default();
        members.add(greeting.proc.job, None);
        assert_eq!(
            awaited(FENCE_OF_ALL),
            Some(Awaited::Collective(Collective { kind: Kind::Fence, members }))
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn survives_damage(at in 0..40usize, byte: u8, length in 0..50usize) {
            for sample in [FENCE_OF_ALL, GREETING] {
                let mut bytes = sample.to_vec();
                bytes[at % sample.len()] = byte;
                bytes.truncate(length);
                awaited(&bytes);
                prop_assert!(greeting(&bytes).is_none_or(|read| read.credential.end <= bytes.len()));
            }
        }
    }
}

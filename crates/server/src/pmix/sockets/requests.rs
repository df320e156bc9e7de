//! Reads just enough of what clients send to know who they are and what they wait for.
//!
//! These formats hold from PMIx 4 on, as clients and servers of different versions must meet.
#![forbid(unsafe_code)]

use std::ops::Range;

use flux_pmix_core::exchange::{Awaited, Collective, Kind, Members};
use flux_pmix_core::job::Proc;
use flux_pmix_libpmix::sys::RANK_WILDCARD;
use flux_pmix_libpmix::{Version, parse_version};

/// Three 32-bit numbers, padded to a multiple of the word size.
pub const HEADER_BYTES: usize = 12usize.next_multiple_of(size_of::<usize>());

/// The `pmix_bfrop_buffer_type_t` of a debug build.
const FULLY_DESCRIBED: u8 = 2;

/// How a client packs: each array of values follows its count, and in a debug build's format, the
/// count and the values each follow their type.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Format {
    #[default]
    Bare,
    Described,
}

/// The `pmix_cmd_t`s that matter here.
#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Fence,
    Get,
    Finalize,
    Connect,
    Disconnect,
    RegisterEvents,
    GroupConstruct,
    GroupDestruct,
    /// `PMIx_Query_info`, `PMIx_Resolve_peers` or `PMIx_Resolve_nodes`.
    Query,
}

impl Command {
    /// Whether it can make a rank wait for others.
    pub fn may_block(self) -> bool {
        !matches!(self, Self::Finalize | Self::RegisterEvents | Self::Query)
    }
}

/// A request that can make a rank wait for others.
#[derive(Debug, PartialEq)]
pub struct Blocking {
    /// `None` if the request names a group, or a job that we did not start.
    pub awaited: Option<Awaited>,
    pub fence: Option<Fence>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fence {
    /// A fence of one whole job, with directives.
    Directed,
    /// A fence of one whole job, without directives.
    Plain,
    /// A fence of listed ranks, or of several jobs.
    OfSome,
}

/// The tag that the reply will carry, and the length of the body.
pub fn header(bytes: &[u8]) -> Option<(u32, usize)> {
    let (words, _) = bytes.get(..HEADER_BYTES)?.as_chunks();
    Some((u32::from_be_bytes(words[1]), u32::from_be_bytes(words[2]) as usize))
}

/// Unlike a request's, the header of a greeting is in the machine's byte order.
pub fn greeting_length(header: &[u8; HEADER_BYTES]) -> usize {
    u32::from_ne_bytes(header.as_chunks().0[2]) as usize
}

/// The first message of a rank.
pub struct Greeting {
    pub proc: Proc,
    pub version: Option<Version>,
    pub format: Format,
    /// The bytes of the greeting that hold the user and group ids that the rank claims.
    pub credential: Range<usize>,
}

/// Reads the body of a greeting. `None` for a tool.
pub fn greeting(bytes: &[u8]) -> Option<Greeting> {
    let mut reader = Reader(bytes, Format::Bare);
    let native = reader.c_string()? == "native";
    let length = reader.word()? as usize;
    let start = bytes.len() - reader.0.len();
    let credential = start..start + if native { length } else { 0 };
    reader.take(length)?;
    reader.take(1).filter(|role| role == &[0])?;
    let job = reader.c_string()?.parse().ok()?;
    let proc = Proc { job, rank: reader.word()? };
    let version = parse_version(reader.c_string()?);
    let _bfrops_component = reader.c_string()?;
    let format =
        if reader.take(1)? == [FULLY_DESCRIBED] { Format::Described } else { Format::Bare };
    Some(Greeting { proc, version, format, credential })
}

impl Format {
    /// How much of a request's body tells its command.
    pub fn command_bytes(self) -> usize {
        if self == Self::Described { 4 } else { 2 }
    }

    pub fn command(self, body: &[u8]) -> Option<Command> {
        Reader(body, self).command()
    }

    /// A reply starts with its status.
    pub fn is_success(self, reply: &[u8]) -> bool {
        Reader(reply, self).one().and_then(Reader::number) == Some(0)
    }

    /// Overwrites a reply's status of success with `error`, in place. Success takes one byte, and so does
    /// each error down to -64, which covers all errors of a fence.
    pub fn replace_success(self, reply: &mut [u8], error: i32) {
        let rest = Reader(reply, self).one().map(|reader| reader.0.len());
        if let (Some(rest), true, -64..0) = (rest, self.is_success(reply), error) {
            reply[reply.len() - rest] = (-2 * error - 1) as u8;
        }
    }

    pub fn blocking(self, body: &[u8]) -> Option<Blocking> {
        let mut reader = Reader(body, self);
        let kind = match reader.command()? {
            Command::Fence => Kind::Fence,
            Command::Connect => Kind::Connect,
            Command::Disconnect => Kind::Disconnect,
            Command::GroupConstruct => Kind::Group(reader.one()?.string()?.to_owned()),
            Command::GroupDestruct => return Some(Blocking { awaited: None, fence: None }),
            Command::Get => {
                let (job, rank) = (reader.one()?.string()?.parse(), reader.one()?.number()?);
                // libpmix holds no get from an unknown job, so nobody waits for one.
                let awaited = Some(Awaited::Get(Proc { job: job.ok()?, rank }));
                return Some(Blocking { awaited, fence: None });
            }
            Command::Finalize | Command::RegisterEvents | Command::Query => return None,
        };
        let count = reader.one()?.number()?;
        reader.array_of(count)?;
        let (mut members, mut all_known, mut whole_job) = (Members::default(), true, count == 1);
        for _ in 0..count {
            let (job, rank) = (reader.string()?.parse(), reader.number()?);
            whole_job &= rank == RANK_WILDCARD;
            match job {
                Ok(job) => members.add(job, (rank != RANK_WILDCARD).then_some(rank)),
                Err(_) => all_known = false,
            }
        }
        let fence = match kind {
            Kind::Fence if !whole_job => Some(Fence::OfSome),
            Kind::Fence if reader.one()?.number()? == 0 => Some(Fence::Plain),
            Kind::Fence => Some(Fence::Directed),
            _ => None,
        };
        let awaited = all_known.then_some(Awaited::Collective(Collective { kind, members }));
        Some(Blocking { awaited, fence })
    }
}

struct Reader<'a>(&'a [u8], Format);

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

    /// Reads a varint: seven bits to a byte, as in postcard. Counts and lengths are signed, and so come
    /// doubled.
    fn number(&mut self) -> Option<u32> {
        let (number, rest) = postcard::take_from_bytes(self.0).ok()?;
        self.0 = rest;
        Some(number)
    }

    fn pass_type(&mut self) -> Option<()> {
        if self.1 == Format::Described { self.number().map(drop) } else { Some(()) }
    }

    /// Skips the count, and any types, that precede `count` values.
    fn array_of(&mut self, count: u32) -> Option<&mut Self> {
        self.pass_type()?;
        self.number().filter(|&doubled| Some(doubled) == count.checked_mul(2))?;
        self.pass_type()?;
        Some(self)
    }

    fn one(&mut self) -> Option<&mut Self> {
        self.array_of(1)
    }

    fn string(&mut self) -> Option<&'a str> {
        let length = self.number()? / 2;
        Reader(self.take(length as usize)?, self.1).c_string()
    }

    fn command(&mut self) -> Option<Command> {
        Some(match self.one()?.take(1)? {
            [3] => Command::Fence,
            [4] => Command::Get,
            [5] => Command::Finalize,
            [10] => Command::Connect,
            [11] => Command::Disconnect,
            [13] => Command::RegisterEvents,
            [15 | 37 | 38] => Command::Query,
            [24] => Command::GroupConstruct,
            [28] => Command::GroupDestruct,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const FENCE_OF_ALL: &[u8] = b"\x02\x03\x02\x01\x02\x16flux-7-0@0\0\xfe\xff\xff\xff\x0f\x02\0";
    const GREETING: &[u8] = b"native\0\0\0\0\x08UUUUGGGG\0flux-7-0@0\0\0\0\0\x035.0.8\0v41\0\x02";
    const DESCRIBED_FENCE: &[u8] = b"\x09\x02\x22\x03\x09\x02\x04\x01\x09\x02\x16\x16flux-7-0@0\0\
        \xfe\xff\xff\xff\x0f\x09\x02\x04\0";

    #[test]
    fn reads_a_greeting_and_a_fence() {
        let greeting = greeting(GREETING).unwrap();
        assert_eq!(greeting.proc.to_string(), "flux-7-0@0.3");
        assert_eq!(&GREETING[greeting.credential], b"UUUUGGGG");
        assert_eq!(greeting.version, Some((5, 0, 8)));
        let mut members = Members::default();
        members.add(greeting.proc.job, None);
        let awaited = Some(Awaited::Collective(Collective { kind: Kind::Fence, members }));
        let fence = Some(Blocking { awaited, fence: Some(Fence::Plain) });
        assert_eq!(Format::Bare.blocking(FENCE_OF_ALL), fence);
        assert_eq!(greeting.format.blocking(DESCRIBED_FENCE), fence);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn survives_damage(at in 0..40usize, byte: u8, length in 0..50usize) {
            for sample in [FENCE_OF_ALL, DESCRIBED_FENCE, GREETING] {
                let mut bytes = sample.to_vec();
                bytes[at % sample.len()] = byte;
                bytes.truncate(length);
                Format::Bare.blocking(&bytes);
                Format::Described.blocking(&bytes);
                prop_assert!(greeting(&bytes).is_none_or(|read| read.credential.end <= bytes.len()));
            }
        }
    }
}

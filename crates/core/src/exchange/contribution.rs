//! A node's data for a fence, in the forms that libpmix 4.2 to 6.1 give it.
//!
//! The data is one PMIx byte object. That holds a byte of flags, perhaps a table of keys, and a byte object
//! for each rank, which holds the rank's number and its keys and values. A count goes before each item.
//! Numbers are LEB128, and signed ones, such as counts and the lengths of strings, are doubled.
//!
//! libpmix 6 has no table of keys, and puts the namespace before a rank's number. It wraps the data in one
//! more byte object, after a byte that tells whether zlib has compressed it.

use std::borrow::Cow;
use std::io::Read;

use bytes::Bytes;

use crate::job::Rank;

const NOT_COLLECTED: u8 = 0;
const COLLECTED: u8 = 1;
const COLLECTED_WITH_KEY_TABLE: u8 = 3;

/// A count of 1 as libpmix encodes it: signed, and so doubled.
const ONE: u8 = 2;

/// The major version of libpmix that wraps its data. The data of later versions is not parsed, as they may
/// give the same bytes another meaning.
const WRAPPING_SERIES: u8 = 6;

pub struct Contribution<'a> {
    series: u8,
    /// The flags and the table of keys, as libpmix has encoded them.
    head: &'a [u8],
    pub collects: bool,
    pub ranks: Vec<RankData<'a>>,
}

pub struct RankData<'a> {
    pub rank: Rank,
    rank_as_given: &'a [u8],
    pub pairs: Vec<Pair<'a>>,
}

/// A key and its value. Both compare equal whether libpmix has sent the key by name or as an index into the
/// table of keys.
pub struct Pair<'a> {
    /// `None` if the rank has a value of a type that is not known here, so that its data cannot be split.
    /// This one pair then stands for all of its keys, and `value` is the `head` and the rank's bytes.
    pub key: Option<&'a [u8]>,
    pub value: Cow<'a, [u8]>,
    /// The pair as libpmix has encoded it, to be written back unchanged.
    as_given: &'a [u8],
}

#[derive(Clone, Copy)]
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..length.try_into().ok()?)
    }

    /// Reads a LEB128 number of up to eight bytes. libpmix encodes longer ones differently.
    fn number(&mut self) -> Option<u64> {
        let number;
        (number, self.0) = postcard::take_from_bytes(self.0).ok()?;
        (number < 1 << 56).then_some(number)
    }

    /// Skips the count that goes before an item, and fails unless it equals `count`.
    fn item(&mut self, count: u64) -> Option<&mut Self> {
        (self.number()? == 2 * count).then_some(self)
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let doubled = self.number().filter(|length| length % 2 == 0)?;
        self.bytes(doubled / 2)
    }

    fn byte_object(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?;
        self.bytes(length)
    }

    /// What has been read since `start`.
    fn since(&self, start: Self) -> &'a [u8] {
        &start.0[..start.0.len() - self.0.len()]
    }

    /// Reads a value, and returns its bytes with the `pmix_data_type_t` that goes before them.
    fn value(&mut self) -> Option<&'a [u8]> {
        let start = *self;
        match self.number()? {
            // PMIX_BOOL, PMIX_BYTE, PMIX_INT8 and PMIX_UINT8.
            1 | 2 | 7 | 12 => _ = self.bytes(1)?,
            3 => _ = self.string()?,
            // PMIX_SIZE, the integers of 16 to 64 bits, and PMIX_PROC_RANK.
            4 | 8..=10 | 13..=15 | 40 => _ = self.number()?,
            // PMIX_BYTE_OBJECT, and the compressed string and byte object.
            27 | 42 | 59 => _ = self.byte_object()?,
            _ => return None,
        }
        Some(self.since(start))
    }

    /// Reads the flags, and the table of keys if they announce one.
    fn flags(&mut self) -> Option<(u8, Option<Vec<&'a [u8]>>)> {
        match *self.item(1)?.bytes(1)? {
            [flags @ (NOT_COLLECTED | COLLECTED)] => Some((flags, None)),
            [COLLECTED_WITH_KEY_TABLE] => {
                let count = self.item(1)?.number()?;
                self.item(count)?;
                Some((COLLECTED, Some((0..count).map(|_| self.string()).collect::<Option<_>>()?)))
            }
            _ => None,
        }
    }

    /// Reads the remaining bytes as keys and values.
    fn pairs(mut self, table: Option<&[&'a [u8]]>) -> Option<Vec<Pair<'a>>> {
        let mut pairs = Vec::new();
        while !self.0.is_empty() {
            let start = self;
            let (key, value) = match table {
                Some(table) => {
                    (*table.get(self.item(1)?.number()? as usize)?, self.item(1)?.value()?)
                }
                None => (self.item(1)?.string()?, self.value()?),
            };
            pairs.push(Pair { key: Some(key), value: value.into(), as_given: self.since(start) });
        }
        Some(pairs)
    }

    /// Reads a byte object, and fails if anything follows it.
    fn last_object(mut self) -> Option<&'a [u8]> {
        self.item(1)?.byte_object().filter(|_| self.0.is_empty())
    }
}

fn as_byte_object(parts: &[&[u8]]) -> Option<Vec<u8>> {
    let length: usize = parts.iter().map(|part| part.len()).sum();
    let start = postcard::to_stdvec(&(ONE, length)).ok()?;
    Some([&[&start[..]], parts].concat().concat())
}

impl<'a> Contribution<'a> {
    /// Strips the outer byte objects and any compression from the data that libpmix of major version
    /// `series` gives, to make the input of [`Self::read`].
    pub fn unwrapped(data: &[u8], series: u8) -> Option<Cow<'_, [u8]>> {
        let mut reader = Reader(Reader(data).last_object()?);
        if series != WRAPPING_SERIES {
            return (series < WRAPPING_SERIES).then_some(reader.0.into());
        }
        match (reader.item(1)?.bytes(1)?, reader.last_object()?) {
            ([0], plain) => Some(plain.into()),
            ([1], compressed) => {
                let (length, stream) = compressed.split_first_chunk()?;
                let (length, mut plain) = (u64::from(u32::from_ne_bytes(*length)), Vec::new());
                let mut decoder = flate2::read::ZlibDecoder::new(stream).take(length + 1);
                (decoder.read_to_end(&mut plain).ok()? as u64 == length).then_some(plain.into())
            }
            _ => None,
        }
    }

    pub fn read(unwrapped: &'a [u8], series: u8) -> Option<Self> {
        let mut reader = Reader(unwrapped);
        let (flags, table) = reader.flags()?;
        let (head, mut ranks) = (reader.since(Reader(unwrapped)), Vec::new());
        while !reader.0.is_empty() {
            let start = Reader(reader.item(1)?.byte_object()?);
            let mut own = start;
            own.item(1)?;
            if series == WRAPPING_SERIES {
                own.string()?;
            }
            let rank = own.number()?.try_into().ok()?;
            let as_one =
                || Pair { key: None, value: [head, own.0].concat().into(), as_given: own.0 };
            let pairs = own.pairs(table.as_deref()).unwrap_or_else(|| vec![as_one()]);
            ranks.push(RankData { rank, rank_as_given: own.since(start), pairs });
        }
        Some(Self { series, head, collects: flags == COLLECTED, ranks })
    }

    /// Encodes the pairs that the caller has not removed. If there are none, the result is empty, which
    /// libpmix accepts in any fence.
    pub fn write(&self) -> Option<Bytes> {
        let ranks = self.ranks.iter().filter(|rank| !rank.pairs.is_empty()).map(|rank| {
            let pairs = rank.pairs.iter().map(|pair| pair.as_given);
            as_byte_object(&[rank.rank_as_given].into_iter().chain(pairs).collect::<Vec<_>>())
        });
        let ranks = ranks.collect::<Option<Vec<_>>>()?.concat();
        if ranks.is_empty() {
            return Some(Bytes::new());
        }
        let mut object = as_byte_object(&[self.head, &ranks])?;
        if self.series == WRAPPING_SERIES {
            object = as_byte_object(&[&[ONE, 0], &object])?;
        }
        Some(object.into())
    }
}

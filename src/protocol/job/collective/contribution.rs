//! A node's data for a fence, in the form that libpmix 4.2 and 5.0 give it.
//!
//! It is one byte object. That holds a byte of flags, perhaps a table of keys, and a byte object for each
//! rank, which holds the rank's number and its keys and values. A count goes before each item. Numbers
//! are LEB128, and signed ones, such as counts and the lengths of strings, are doubled.

use bytes::Bytes;

use crate::model::Rank;

const COLLECTED: u8 = 1;
const COLLECTED_WITH_KEY_TABLE: u8 = 3;

pub struct Contribution<'a> {
    /// The flags and the table.
    head: &'a [u8],
    pub ranks: Vec<RankData<'a>>,
}

pub struct RankData<'a> {
    pub rank: Rank,
    pub content: Content,
    as_given: &'a [u8],
}

/// Equal only for equal keys and values.
#[derive(PartialEq)]
pub enum Content {
    /// Keys may come in any order, and by name or by their place in the table.
    Pairs(Vec<[Vec<u8>; 2]>),
    /// With a value of a type that is not known here, only the same bytes after the same table are equal.
    Opaque(Vec<u8>),
}

impl Content {
    pub fn size(&self) -> usize {
        match self {
            Self::Pairs(pairs) => pairs.iter().flatten().map(|it| size_of_val(it) + it.len()).sum(),
            Self::Opaque(bytes) => bytes.len(),
        }
    }
}

#[derive(Clone, Copy)]
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..length.try_into().ok()?)
    }

    /// Beyond eight bytes libpmix departs from LEB128.
    fn number(&mut self) -> Option<u64> {
        let number;
        (number, self.0) = postcard::take_from_bytes(self.0).ok()?;
        (number < 1 << 56).then_some(number)
    }

    /// Passes the count before an item.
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

    /// With its `pmix_data_type_t`.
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

    /// The rest, in the order of the keys.
    fn keys_and_values(mut self, table: Option<&[&'a [u8]]>) -> Option<Vec<[&'a [u8]; 2]>> {
        let mut pairs = Vec::new();
        while !self.0.is_empty() {
            pairs.push(match table {
                Some(table) => {
                    [*table.get(self.item(1)?.number()? as usize)?, self.item(1)?.value()?]
                }
                None => [self.item(1)?.string()?, self.value()?],
            });
        }
        pairs.sort_by_key(|&[key, _]| key);
        Some(pairs)
    }
}

impl<'a> Contribution<'a> {
    pub fn read(data: &'a [u8]) -> Option<Self> {
        let mut whole = Reader(data);
        let start = Reader(whole.item(1)?.byte_object().filter(|_| whole.0.is_empty())?);
        let mut reader = start;
        let table = match reader.item(1)?.bytes(1)? {
            [COLLECTED] => None,
            [COLLECTED_WITH_KEY_TABLE] => {
                let count = reader.item(1)?.number()?;
                reader.item(count)?;
                Some((0..count).map(|_| reader.string()).collect::<Option<Vec<_>>>()?)
            }
            _ => return None,
        };
        let (head, mut ranks) = (reader.since(start), Vec::new());
        while !reader.0.is_empty() {
            let start = reader;
            let mut own = Reader(reader.item(1)?.byte_object()?);
            let rank = own.item(1)?.number()?.try_into().ok()?;
            let content = match own.keys_and_values(table.as_deref()) {
                Some(pairs) => {
                    Content::Pairs(pairs.iter().map(|pair| pair.map(<[u8]>::to_vec)).collect())
                }
                None => Content::Opaque([head, own.0].concat()),
            };
            ranks.push(RankData { rank, content, as_given: reader.since(start) });
        }
        Some(Self { head, ranks })
    }

    /// With the ranks that are left. Without any it is empty, as for a fence that collects nothing.
    pub fn write(&self) -> Option<Bytes> {
        let parts: Vec<_> = self.ranks.iter().map(|rank| rank.as_given).collect();
        if parts.is_empty() {
            return Some(Bytes::new());
        }
        let length = self.head.len() + parts.iter().map(|part| part.len()).sum::<usize>();
        let start = postcard::to_stdvec(&(2u8, length)).ok()?;
        Some([&[&start[..], self.head][..], &parts].concat().concat().into())
    }
}

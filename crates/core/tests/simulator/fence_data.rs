//! A node's data for a fence, as libpmix 5.0 writes and reads it.

use std::collections::BTreeMap;

use super::Rank;

const KEYS: [&[u8; 8]; 2] = [b"address\0", b"another\0"];

/// The count of one item, and `PMIX_BYTE_OBJECT`.
const ONE: u8 = 2;
const BYTE_OBJECT: u8 = 27;

/// This value is given a type that the plugin cannot read.
pub const STRANGE: &[u8] = b"strange";
const STRANGE_TYPE: u8 = 99;

/// postcard writes numbers, and slices with their lengths, as libpmix does.
fn written(items: impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(&items).unwrap()
}

fn byte_object(parts: &[&[u8]]) -> Vec<u8> {
    let bytes = parts.concat();
    [written((ONE, bytes.len())), bytes].concat()
}

fn key(index: usize) -> Vec<u8> {
    [&[2 * KEYS[index].len() as u8], &KEYS[index][..]].concat()
}

/// With a value for the first key, or for both.
pub fn of_rank(rank: Rank, values: &[Vec<u8>], has_key_table: bool) -> Vec<u8> {
    let pairs = values.iter().enumerate().map(|(index, value)| {
        let key = if has_key_table { vec![index as u8, ONE] } else { key(index) };
        let kind = if value == STRANGE { STRANGE_TYPE } else { BYTE_OBJECT };
        [&[ONE], &key[..], &written((kind, value.len())), value].concat()
    });
    byte_object(&[&written((ONE, rank)), &pairs.collect::<Vec<_>>().concat()])
}

fn head(has_key_table: bool) -> Vec<u8> {
    match has_key_table {
        true => [vec![ONE, 3, ONE, 2, 2 * ONE], key(0), key(1)].concat(),
        false => vec![ONE, 1],
    }
}

pub fn of_node(ranks: &[u8], has_key_table: bool) -> Vec<u8> {
    byte_object(&[&head(has_key_table), ranks])
}

/// The values in the data of any number of nodes, by their ranks and the places of their keys.
pub fn values(mut data: &[u8]) -> BTreeMap<(Rank, usize), Vec<u8>> {
    fn next<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
        let ((_, object), rest): ((u8, _), _) = postcard::take_from_bytes(data).ok()?;
        *data = rest;
        Some(object)
    }
    let mut values = BTreeMap::new();
    while let Some(node) = next(&mut data) {
        let has_key_table = node[1] == 3;
        let mut ranks = node.strip_prefix(&head(has_key_table)[..]).unwrap();
        while let Some(own) = next(&mut ranks) {
            let ((_, rank), mut pairs): ((u8, Rank), _) = postcard::take_from_bytes(own).unwrap();
            while !pairs.is_empty() {
                let (index, length) = match has_key_table {
                    true => (pairs[1].into(), 2),
                    false => (pairs[1..].starts_with(&key(1)).into(), key(0).len()),
                };
                pairs = &pairs[1 + length..];
                values.insert((rank, index), next(&mut pairs).unwrap().to_vec());
            }
        }
    }
    assert!(data.is_empty());
    values
}

/// Bytes that do not compress. They repeat, but further apart than LZ4 looks.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut period = vec![0; length.min(1 << 17)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(length.div_ceil(period.len().max(1)));
    bytes.truncate(length);
    bytes
}

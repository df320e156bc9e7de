//! A node's data for a fence, as libpmix 5.0 writes and reads it, with one key for each rank.

use std::collections::BTreeMap;

use super::Rank;

const KEY: &[u8] = b"address\0";

/// The count of one item, and `PMIX_BYTE_OBJECT`.
const ONE: u8 = 2;
const BYTE_OBJECT: u8 = 27;

/// postcard writes numbers, and slices with their lengths, as libpmix does.
fn written(items: impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(&items).unwrap()
}

fn byte_object(parts: &[&[u8]]) -> Vec<u8> {
    let bytes = parts.concat();
    [written((ONE, bytes.len())), bytes].concat()
}

pub fn of_rank(rank: Rank, value: &[u8], has_key_table: bool) -> Vec<u8> {
    let key = if has_key_table { vec![0, ONE] } else { [&[2 * KEY.len() as u8], KEY].concat() };
    byte_object(&[&written((ONE, rank, ONE)), &key, &written((BYTE_OBJECT, value.len())), value])
}

pub fn of_node(ranks: &[u8], has_key_table: bool) -> Vec<u8> {
    match has_key_table {
        true => byte_object(&[&[ONE, 3, ONE, 1, ONE, 2 * KEY.len() as u8], KEY, ranks]),
        false => byte_object(&[&[ONE, 1], ranks]),
    }
}

/// The values in the data of any number of nodes.
pub fn values(mut data: &[u8]) -> BTreeMap<Rank, Vec<u8>> {
    fn next<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
        let ((_, object), rest): ((u8, _), _) = postcard::take_from_bytes(data).ok()?;
        *data = rest;
        Some(object)
    }
    let mut values = BTreeMap::new();
    while let Some(node) = next(&mut data) {
        let (head, key) = if node[1] == 3 { (6 + KEY.len(), 3) } else { (2, 2 + KEY.len()) };
        let mut ranks = &node[head..];
        while let Some(own) = next(&mut ranks) {
            let ((_, rank), rest): ((u8, Rank), _) = postcard::take_from_bytes(own).unwrap();
            values.insert(rank, next(&mut &rest[key..]).unwrap().to_vec());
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

//! A collective's data as it travels between nodes: a list of blocks, each compressed if that makes it
//! smaller.
//!
//! A block begins with its stored length and its expanded length, in three bytes each. Then comes the
//! content in LZ4, or uncompressed if the two lengths are equal. Two lists of blocks can be joined by
//! appending one to the other, without decoding either.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};

const LENGTH_BYTES: usize = 3;

/// The most bytes that a block may expand to.
const LARGEST_CONTENT: usize = 1 << 20;
/// LZ4 cannot expand one byte to more than this many.
const BEST_RATIO: usize = 255;

/// Blocks up to this size gain from being compressed together, as addresses repeat between nodes.
const SMALL_CONTENT: usize = 32 << 10;

/// The most bytes of its children's data that a node expands and compresses again. All nodes wait while it
/// does so.
const LARGEST_RECOMPRESSED: usize = 4 << 20;

/// A list of blocks, in the pieces in which it has arrived. A block may span several pieces.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packed(pub Vec<Bytes>);

struct Block {
    stored: Bytes,
    length: usize,
}

fn pack(content: &[u8], list: &mut Vec<u8>) {
    for content in content.chunks(LARGEST_CONTENT) {
        let compressed = lz4_flex::block::compress(content);
        let stored = if compressed.len() < content.len() { &compressed } else { content };
        list.put_uint(stored.len() as u64, LENGTH_BYTES);
        list.put_uint(content.len() as u64, LENGTH_BYTES);
        list.extend_from_slice(stored);
    }
}

/// Removes the first `length` bytes from `pieces`. They are copied only if they span several pieces.
fn take(pieces: &mut VecDeque<Bytes>, length: usize) -> Result<Bytes> {
    let mut taken = BytesMut::new();
    loop {
        let first = pieces.front_mut().context("it is cut short")?;
        let part = first.split_to(first.len().min(length - taken.len()));
        if first.is_empty() {
            pieces.pop_front();
        }
        if part.len() == length {
            return Ok(part);
        }
        taken.extend_from_slice(&part);
        if taken.len() == length {
            return Ok(taken.freeze());
        }
    }
}

impl Packed {
    /// Makes one list of blocks from a node's `own` raw data and the lists that its children have sent.
    pub fn merge(own: &[u8], children: &Self) -> Bytes {
        let mut list = Vec::new();
        if let Some(theirs) = children.expand_if_small() {
            pack(&[own, &theirs].concat(), &mut list);
        } else {
            pack(own, &mut list);
            list.reserve_exact(children.size());
            children.0.iter().for_each(|piece| list.extend_from_slice(piece));
        }
        list.into()
    }

    pub fn size(&self) -> usize {
        self.0.iter().map(Bytes::len).sum()
    }

    fn blocks(&self) -> impl Iterator<Item = Result<Block>> {
        let mut pieces: VecDeque<_> = self.0.iter().filter(|it| !it.is_empty()).cloned().collect();
        let next = |pieces: &mut _| {
            let mut head = take(pieces, 2 * LENGTH_BYTES)?;
            let [size, length] = [(); 2].map(|()| head.get_uint(LENGTH_BYTES) as usize);
            let most = LARGEST_CONTENT.min(size * BEST_RATIO);
            ensure!(
                (1..=most).contains(&length),
                "a block of {size} bytes claims to hold {length}"
            );
            Ok(Block { stored: take(pieces, size)?, length })
        };
        std::iter::from_fn(move || (!pieces.is_empty()).then(|| next(&mut pieces)))
    }

    fn expand_if_small(&self) -> Option<Bytes> {
        let mut total = 0;
        for block in self.blocks() {
            total += block.ok().map(|block| block.length).filter(|&it| it <= SMALL_CONTENT)?;
            if total > LARGEST_RECOMPRESSED {
                return None;
            }
        }
        self.expand().ok()
    }

    pub fn expand(&self) -> Result<Bytes> {
        let (blocks, mut all) = (self.blocks().collect::<Result<Vec<_>>>()?, Vec::new());
        all.try_reserve_exact(blocks.iter().map(|block| block.length).sum())?;
        for Block { stored, length } in blocks {
            if stored.len() == length {
                all.extend_from_slice(&stored);
            } else {
                let start = all.len();
                all.resize(start + length, 0);
                let written = lz4_flex::block::decompress_into(&stored, &mut all[start..])?;
                ensure!(written == length, "a block holds less than it claims to");
            }
        }
        Ok(all.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise(length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        bytes
    }

    fn list(content: &[u8]) -> Bytes {
        Packed::merge(content, &Packed::default())
    }

    #[test]
    fn a_list_comes_back_whole_however_it_is_cut() {
        let contents = [vec![7; LARGEST_CONTENT + 9], noise(40_000), vec![], vec![1]];
        let all = Packed::merge(b"own", &Packed(contents.iter().map(|it| list(it)).collect()));
        for size in [1, 5, 4096, all.len()] {
            let pieces = Packed(all.chunks(size).map(|piece| all.slice_ref(piece)).collect());
            assert_eq!(pieces.expand().unwrap(), [b"own", &contents.concat()[..]].concat());
        }
    }

    #[test]
    fn what_repeats_between_nodes_is_sent_once_and_noise_hardly_grows() {
        let address = noise(500);
        assert!(Packed::merge(&address, &Packed(vec![list(&address); 32])).len() < 700);
        assert_eq!([0, 500, 3 << 20].map(|length| list(&noise(length)).len() - length), [0, 6, 18]);
    }

    #[test]
    fn a_block_that_is_damaged_or_would_expand_too_far_is_refused() {
        let error =
            |list: &[u8]| Packed(vec![list.to_vec().into()]).expand().unwrap_err().to_string();
        assert_eq!(error(&[0, 0, 1, 0, 1, 0, 9]), "a block of 1 bytes claims to hold 256");
        assert_eq!(error(&[255; 6]), "a block of 16777215 bytes claims to hold 16777215");
        let mut zeros = list(&[0; 1000]).to_vec();
        assert_eq!(error(&zeros[..zeros.len() - 1]), "it is cut short");
        zeros[5] += 1;
        assert_eq!(error(&zeros), "a block holds less than it claims to");
    }
}

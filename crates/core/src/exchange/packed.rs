//! A collective's data as it travels between nodes: a row of blocks, each compressed where that pays.
//!
//! A block is its own length and that of its content, in three bytes each, and then LZ4's form of the
//! content, or the content itself if the two lengths are equal. Two rows in a row are a row.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};

const LENGTH_BYTES: usize = 3;

/// The most that a block may expand to. LZ4 cannot make more than 255 bytes of one.
const LARGEST_CONTENT: usize = 1 << 20;
const BEST_RATIO: usize = 255;

/// Blocks up to this size gain from being compressed together, as addresses repeat between nodes.
const SMALL_CONTENT: usize = 32 << 10;

/// The most that a node compresses anew for its branch, as all nodes wait meanwhile.
const LARGEST_MERGER: usize = 4 << 20;

/// A row, in the pieces in which it has arrived.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Packed(pub Vec<Bytes>);

struct Block {
    stored: Bytes,
    length: usize,
}

fn pack(content: &[u8], row: &mut Vec<u8>) {
    for content in content.chunks(LARGEST_CONTENT) {
        let compressed = lz4_flex::block::compress(content);
        let stored = if compressed.len() < content.len() { &compressed } else { content };
        row.put_uint(stored.len() as u64, LENGTH_BYTES);
        row.put_uint(content.len() as u64, LENGTH_BYTES);
        row.extend_from_slice(stored);
    }
}

/// It copies only what lies across two pieces.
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
    /// One row of a node's `own` data and its children's rows.
    pub fn merge(own: &[u8], children: &Self) -> Bytes {
        let mut row = Vec::new();
        if let Some(theirs) = children.expand_if_small() {
            pack(&[own, &theirs].concat(), &mut row);
        } else {
            pack(own, &mut row);
            row.reserve_exact(children.size());
            children.0.iter().for_each(|piece| row.extend_from_slice(piece));
        }
        row.into()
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
            if total > LARGEST_MERGER {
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

    fn row(content: &[u8]) -> Bytes {
        Packed::merge(content, &Packed::default())
    }

    #[test]
    fn a_row_comes_back_whole_however_it_is_cut() {
        let contents = [vec![7; LARGEST_CONTENT + 9], noise(40_000), vec![], vec![1]];
        let all = Packed::merge(b"own", &Packed(contents.iter().map(|it| row(it)).collect()));
        for size in [1, 5, 4096, all.len()] {
            let pieces = Packed(all.chunks(size).map(|piece| all.slice_ref(piece)).collect());
            assert_eq!(pieces.expand().unwrap(), [b"own", &contents.concat()[..]].concat());
        }
    }

    #[test]
    fn what_repeats_between_nodes_is_sent_once_and_noise_hardly_grows() {
        let address = noise(500);
        assert!(Packed::merge(&address, &Packed(vec![row(&address); 32])).len() < 700);
        assert_eq!([0, 500, 3 << 20].map(|length| row(&noise(length)).len() - length), [0, 6, 18]);
    }

    #[test]
    fn a_block_that_is_damaged_or_would_expand_too_far_is_refused() {
        let error =
            |row: &[u8]| Packed(vec![row.to_vec().into()]).expand().unwrap_err().to_string();
        assert_eq!(error(&[0, 0, 1, 0, 1, 0, 9]), "a block of 1 bytes claims to hold 256");
        assert_eq!(error(&[255; 6]), "a block of 16777215 bytes claims to hold 16777215");
        let mut zeros = row(&[0; 1000]).to_vec();
        assert_eq!(error(&zeros[..zeros.len() - 1]), "it is cut short");
        zeros[5] += 1;
        assert_eq!(error(&zeros), "a block holds less than it claims to");
    }
}

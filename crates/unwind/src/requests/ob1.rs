//! The requests of ob1, Open MPI's own PML. Every request that it has allocated, in use or not, lies in the
//! chunks of two free lists.

use anyhow::{Result, ensure};

use super::layout::Layout;
use super::open_mpi::Library;
use super::pending::{Envelope, MpiRequest, MpiRequests};
use crate::memory::{Block, Memory};

const REQUEST_ACTIVE: i32 = 2;
/// `req_complete` is 0 or this, or else the address of what a waiting call sleeps on.
const REQUEST_COMPLETED: u64 = 1;
const ANY: i32 = -1;

/// Fails unless the layout finds a pool whose items can hold requests.
pub fn check(library: &Library) -> Result<()> {
    let (pool, layout) = (library.variable("mca_pml_base_recv_requests")?, &library.layout);
    let size = library.memory.word(pool + layout.pool_item_size)?;
    let alignment = library.memory.word(pool + layout.pool_item_alignment)?;
    ensure!(
        size >= library.size_of("mca_pml_base_request_t_class")? && alignment.is_power_of_two(),
        "its pools differ"
    );
    Ok(())
}

/// Reads the pending requests. A hash of all requests' bytes serves as the message counters: each receive
/// gets the next sequence number of its communicator, and a long message counts its bytes in its requests.
pub fn read(library: &Library, requests: &mut MpiRequests) -> Result<()> {
    let (layout, size) = (&library.layout, library.size_of("mca_pml_base_request_t_class")?);
    for (list, is_send) in
        [("mca_pml_base_recv_requests", false), ("mca_pml_base_send_requests", true)]
    {
        for (start, stride, items) in chunks(library.memory, layout, library.variable(list)?)? {
            requests.digest.update(&items.0);
            for item in (0..items.0.len() as u64).step_by(stride as usize) {
                let completion = items.word(item + layout.request_completion)?;
                if items.int(item + layout.request_state)? != REQUEST_ACTIVE
                    || completion == REQUEST_COMPLETED
                {
                    continue;
                }
                if !is_send && items.int(item + layout.request_matched_tag)? != ANY {
                    requests.is_transferring = true;
                    continue;
                }
                let envelope = Some(Envelope {
                    communicator: items.word(item + layout.request_communicator)?,
                    peer: items
                        .int((item + size).wrapping_sub(layout.request_peer))?
                        .try_into()
                        .ok(),
                    tag: Some(items.int((item + size).wrapping_sub(layout.request_tag))?)
                        .filter(|&tag| tag != ANY),
                });
                requests.pending.push(MpiRequest {
                    handle: start + item,
                    is_send,
                    envelope,
                    is_awaited: completion != 0,
                    is_of_blocking_call: false,
                });
            }
        }
    }
    Ok(())
}

/// The chunks of a free list: for each the address of its first item, the distance between items, and a
/// copy of the items.
fn chunks(memory: &Memory, layout: &Layout, list: u64) -> Result<Vec<(u64, u64, Block)>> {
    let (size, alignment) = (
        memory.word(list + layout.pool_item_size)?,
        memory.word(list + layout.pool_item_alignment)?,
    );
    ensure!(
        (1..1 << 20).contains(&size) && (1..1 << 20).contains(&alignment),
        "the list has not been made"
    );
    let (head, mut starts) = (list + layout.pool_chunks, Vec::new());
    let mut chunk = memory.word(head + layout.list_next)?;
    while chunk != head {
        ensure!(chunk < 1 << 62, "the list is broken");
        starts.push((chunk + layout.chunk_header_size).next_multiple_of(alignment));
        chunk = memory.word(chunk + layout.list_next)?;
    }
    // All chunks but the first have one size.
    let (each, total) = (
        memory.word(list + layout.pool_items_per_chunk)?,
        memory.word(list + layout.pool_item_count)?,
    );
    let in_later = each.saturating_mul(starts.len().saturating_sub(1) as u64);
    ensure!(in_later <= total, "the list is growing");
    let (counts, stride) = (
        [total - in_later].into_iter().chain(std::iter::repeat(each)),
        size.next_multiple_of(alignment),
    );
    let read = |(start, count): (u64, u64)| {
        Ok((start, stride, memory.block(start, count.saturating_mul(stride))?))
    };
    starts.into_iter().zip(counts).map(read).collect()
}

//! The requests of ob1, Open MPI's own PML. Every request that it has allocated, in use or not, lies in the
//! chunks of two free lists.

use anyhow::{Result, ensure};

use super::open_mpi::Library;
use super::pending::{Envelope, MpiRequest, MpiRequests};
use crate::libdw::Libdw;
use crate::memory::{Block, Memory};
use crate::process::Module;
use crate::types::Structure;

const REQUEST_ACTIVE: i32 = 2;
/// `req_complete` is 0 or this, or else the address of what a waiting call sleeps on.
const REQUEST_COMPLETED: u64 = 1;
const ANY: i32 = -1;

pub struct Offsets {
    item_size: u64,
    item_alignment: u64,
    item_count: u64,
    items_per_chunk: u64,
    /// The offset of the head of the list of chunks.
    chunks: u64,
    /// The offset of the link in that head and in each chunk.
    next: u64,
    /// The size of a chunk's header.
    chunk_header: u64,
    state: u64,
    matched_tag: u64,
    communicator: u64,
    peer: u64,
    tag: u64,
}

impl Offsets {
    pub fn of(libdw: &Libdw, module: &Module) -> Result<Self> {
        let structure = |name| Structure::named(libdw, module, name);
        let (list, request) =
            (structure("opal_free_list_t")?, structure("mca_pml_base_request_t")?);
        Ok(Self {
            item_size: list.offset("fl_frag_size")?,
            item_alignment: list.offset("fl_frag_alignment")?,
            item_count: list.offset("fl_num_allocated")?,
            items_per_chunk: list.offset("fl_num_per_alloc")?,
            chunks: list.offset("fl_allocations.opal_list_sentinel")?,
            next: structure("opal_list_item_t")?.offset("opal_list_next")?,
            chunk_header: structure("opal_free_list_item_t")?.size(),
            state: request.offset("req_ompi.req_state")?,
            matched_tag: request.offset("req_ompi.req_status.MPI_TAG")?,
            communicator: request.offset("req_comm")?,
            peer: request.offset("req_peer")?,
            tag: request.offset("req_tag")?,
        })
    }
}

/// Reads the pending requests. A hash of all requests' bytes serves as the message counters: each receive
/// gets the next sequence number of its communicator, and a long message counts its bytes in its requests.
pub fn read(library: &Library, offsets: &Offsets, requests: &mut MpiRequests) -> Result<()> {
    for (list, is_send) in
        [("mca_pml_base_recv_requests", false), ("mca_pml_base_send_requests", true)]
    {
        for (start, stride, items) in chunks(library.memory, offsets, library.variable(list)?)? {
            requests.digest.update(&items.0);
            for item in (0..items.0.len() as u64).step_by(stride as usize) {
                let completion = items.word(item + library.offsets.request_completion)?;
                if items.int(item + offsets.state)? != REQUEST_ACTIVE
                    || completion == REQUEST_COMPLETED
                {
                    continue;
                }
                if !is_send && items.int(item + offsets.matched_tag)? != ANY {
                    requests.is_transferring = true;
                    continue;
                }
                let envelope = Some(Envelope {
                    communicator: items.word(item + offsets.communicator)?,
                    peer: items.int(item + offsets.peer)?.try_into().ok(),
                    tag: Some(items.int(item + offsets.tag)?).filter(|&tag| tag != ANY),
                });
                requests.pending.push(MpiRequest {
                    handle: start + item,
                    is_send,
                    envelope,
                    is_awaited: completion != 0,
                });
            }
        }
    }
    Ok(())
}

/// The chunks of a free list: for each the address of its first item, the distance between items, and a
/// copy of the items.
fn chunks(memory: &Memory, offsets: &Offsets, list: u64) -> Result<Vec<(u64, u64, Block)>> {
    let (size, alignment) =
        (memory.word(list + offsets.item_size)?, memory.word(list + offsets.item_alignment)?);
    ensure!(
        (1..1 << 20).contains(&size) && (1..1 << 20).contains(&alignment),
        "the list has not been made"
    );
    let (head, mut starts) = (list + offsets.chunks, Vec::new());
    let mut chunk = memory.word(head + offsets.next)?;
    while chunk != head {
        ensure!(chunk < 1 << 62, "the list is broken");
        starts.push((chunk + offsets.chunk_header).next_multiple_of(alignment));
        chunk = memory.word(chunk + offsets.next)?;
    }
    // All chunks but the first have one size.
    let (each, total) =
        (memory.word(list + offsets.items_per_chunk)?, memory.word(list + offsets.item_count)?);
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

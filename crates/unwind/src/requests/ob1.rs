//! The requests of Open MPI's own PML. All that it has ever made lie in the chunks of two free lists.

use anyhow::{Result, ensure};

use super::open_mpi::Library;
use super::pending::{Envelope, Request, Requests};
use crate::libdw::Libdw;
use crate::memory::{Block, Memory};
use crate::process::Module;
use crate::types::Structure;

const REQUEST_ACTIVE: i32 = 2;
/// `req_complete` is 0 or this, or else the address of what a waiting call sleeps on.
const REQUEST_COMPLETED: u64 = 1;
const ANY: i32 = -1;

pub struct Layout {
    item_size: u64,
    item_alignment: u64,
    item_count: u64,
    items_per_chunk: u64,
    /// The head of the list of chunks, the link within that and each chunk, and a chunk's header.
    chunks: u64,
    next: u64,
    chunk_header: u64,
    state: u64,
    matched_tag: u64,
    communicator: u64,
    peer: u64,
    tag: u64,
}

impl Layout {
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

/// Each receive gets the next number of its communicator, and a long message counts its bytes in its
/// requests. So the requests' bytes as a whole are the counters.
pub fn read(library: &Library, layout: &Layout, requests: &mut Requests) -> Result<()> {
    for (list, is_send) in
        [("mca_pml_base_recv_requests", false), ("mca_pml_base_send_requests", true)]
    {
        for (start, stride, items) in chunks(library.memory, layout, library.variable(list)?)? {
            requests.digest.update(&items.0);
            for item in (0..items.0.len() as u64).step_by(stride as usize) {
                let completion = items.word(item + library.layout.request_completion)?;
                if items.int(item + layout.state)? != REQUEST_ACTIVE
                    || completion == REQUEST_COMPLETED
                {
                    continue;
                }
                if !is_send && items.int(item + layout.matched_tag)? != ANY {
                    requests.is_transferring = true;
                    continue;
                }
                let envelope = Some(Envelope {
                    communicator: items.word(item + layout.communicator)?,
                    peer: items.int(item + layout.peer)?.try_into().ok(),
                    tag: Some(items.int(item + layout.tag)?).filter(|&tag| tag != ANY),
                });
                requests.pending.push(Request {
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

/// Each with the address of its first item, and the distance between two.
fn chunks(memory: &Memory, layout: &Layout, list: u64) -> Result<Vec<(u64, u64, Block)>> {
    let (size, alignment) =
        (memory.word(list + layout.item_size)?, memory.word(list + layout.item_alignment)?);
    ensure!(
        (1..1 << 20).contains(&size) && (1..1 << 20).contains(&alignment),
        "the list has not been made"
    );
    let (head, mut starts) = (list + layout.chunks, Vec::new());
    let mut chunk = memory.word(head + layout.next)?;
    while chunk != head {
        ensure!(chunk < 1 << 62, "the list is broken");
        starts.push((chunk + layout.chunk_header).next_multiple_of(alignment));
        chunk = memory.word(chunk + layout.next)?;
    }
    // All chunks but the first have one size.
    let (each, total) =
        (memory.word(list + layout.items_per_chunk)?, memory.word(list + layout.item_count)?);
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

//! The requests of Open MPI's PML for UCX, in libucp's own structures, which need its debugging data.
//!
//! A receive that no message has matched is in one of the worker's queues, wherever it lies. Other
//! requests are found in the worker's pool. Those of blocking calls lie on the stack instead.

use anyhow::{Result, ensure};

use super::open_mpi::Library;
use super::pending::{Envelope, Request, Requests};
use crate::libdw::Libdw;
use crate::process::Module;
use crate::types::Structure;

/// It begins like any PML's module, and goes on with UCX's context and worker.
pub const PML_MODULE: &str = "ompi_pml_ucx";

/// `UCP_TAG_MATCH_HASH_SIZE`.
const QUEUES: u64 = 1021;
const FLAG_COMPLETED: i32 = 1;

/// A tag of UCX holds 24 bits of MPI's tag, and then 20 of the source and 20 of the communicator.
const FIELD: u64 = 0xfffff;
const TAG_MASK: u64 = 0x7fffff << 40;

pub struct Layout {
    receive_count: u64,
    wildcard_queue: u64,
    queues: u64,
    queue_size: u64,
    pool_data: u64,
    pool: u64,
    element_size: u64,
    element_alignment: u64,
    chunks: u64,
    chunk_elements: u64,
    chunk_length: u64,
    request_size: u64,
    flags: u64,
    link: u64,
    receiving_worker: u64,
    tag: u64,
    tag_mask: u64,
}

impl Layout {
    pub fn of(libdw: &Libdw, module: &Module) -> Result<Self> {
        let structure = |name| Structure::named(libdw, module, name);
        let (worker, request) = (structure("ucp_worker")?, structure("ucp_request")?);
        let (pool, chunk) = (structure("ucs_mpool_data")?, structure("ucs_mpool_chunk")?);
        let (wildcard_queue, queue) = worker.member("tm.expected.wildcard")?;
        ensure!(
            (queue.offset("queue.head")?, queue.offset("queue.ptail")?, chunk.offset("next")?)
                == (0, 8, 0),
            "its lists are of another kind"
        );
        Ok(Self {
            receive_count: worker.offset("tm.expected.sn")?,
            wildcard_queue,
            queues: worker.offset("tm.expected.hash")?,
            queue_size: queue.size(),
            pool: worker.offset("req_mp")?,
            pool_data: worker.offset("req_mp.data")?,
            element_size: pool.offset("elem_size")?,
            element_alignment: pool.offset("alignment")?,
            chunks: pool.offset("chunks")?,
            chunk_elements: chunk.offset("elems")?,
            chunk_length: chunk.offset("num_elems")?,
            request_size: request.size(),
            flags: request.offset("flags")?,
            link: request.offset("recv.queue")?,
            receiving_worker: request.offset("recv.worker")?,
            tag: request.offset("recv.tag.tag")?,
            tag_mask: request.offset("recv.tag.tag_mask")?,
        })
    }
}

/// `module` is the address of [`PML_MODULE`].
pub fn read(
    library: &Library,
    layout: &Layout,
    module: u64,
    requests: &mut Requests,
) -> Result<()> {
    let memory = library.memory;
    let worker = memory.word(module + library.layout.symbols.size("mca_pml")? + 8)?;
    ensure!((1..1 << 62).contains(&worker), "there is no worker");
    requests.digest.update(&memory.block(worker + layout.receive_count, 8)?.0);
    requests.hides_sends = true;
    let mut pooled = pooled(library, layout, worker, requests)?;
    for address in queued(library, layout, worker)? {
        let request = memory.block(address, layout.request_size)?;
        ensure!(request.word(layout.receiving_worker)? == worker, "a queue is changing");
        let (tag, mask) = (request.word(layout.tag)?, request.word(layout.tag_mask)?);
        let envelope = Some(Envelope {
            communicator: library.communicator_at(tag & FIELD)?,
            peer: (mask >> 20 & FIELD != 0).then_some((tag >> 20 & FIELD) as u32),
            tag: (mask & TAG_MASK != 0).then_some((tag as i64 >> 40) as i32),
        });
        let handle = address + layout.request_size;
        let in_pool = pooled.extract_if(.., |other| other.handle == handle).next();
        requests.digest.update(&tag.to_ne_bytes());
        requests.pending.push(Request {
            handle,
            is_send: false,
            envelope,
            is_awaited: in_pool.is_some_and(|it| it.is_awaited),
        });
    }
    requests.is_transferring = pooled.iter().any(|request| !request.is_send);
    requests.pending.extend(pooled);
    Ok(())
}

/// The addresses of the receives that wait for a message.
fn queued(Library { memory, .. }: &Library, layout: &Layout, worker: u64) -> Result<Vec<u64>> {
    let (mut addresses, by_tag) = (Vec::new(), memory.word(worker + layout.queues)?);
    for (first, count) in [(worker + layout.wildcard_queue, 1), (by_tag, QUEUES)] {
        let queues = memory.block(first, count * layout.queue_size)?;
        for offset in (0..count).map(|index| index * layout.queue_size) {
            // A queue's tail points to the last link in it, or to its own head if it is empty.
            let (mut link, tail) = (first + offset, queues.word(offset + 8)?);
            while link != tail {
                link = memory.word(link)?;
                addresses.push(link.wrapping_sub(layout.link));
            }
        }
    }
    Ok(addresses)
}

/// The requests of the pool that are in use and have not completed.
fn pooled(
    library: &Library,
    layout: &Layout,
    worker: u64,
    requests: &mut Requests,
) -> Result<Vec<Request>> {
    let (memory, mut found) = (library.memory, Vec::new());
    let data = memory.word(worker + layout.pool_data)?;
    let field = |offset| memory.word(data.wrapping_add(offset));
    let (size, alignment, mut chunk) =
        (field(layout.element_size)?, field(layout.element_alignment)?, field(layout.chunks)?);
    ensure!(
        (1..1 << 20).contains(&size) && (1..1 << 20).contains(&alignment),
        "the pool has not been made"
    );
    let stride = size.next_multiple_of(alignment);
    while chunk != 0 {
        let start = memory.word(chunk.wrapping_add(layout.chunk_elements))?;
        let length = u64::try_from(memory.int(chunk.wrapping_add(layout.chunk_length))?)?;
        let elements = memory.block(start, length * stride)?;
        for element in (0..length).map(|index| index * stride) {
            // An element begins with the address of its pool while it is in use. Open MPI's request follows UCX's.
            let request = element + 8;
            if elements.word(element)? == worker + layout.pool
                && elements.int(request + layout.flags)? & FLAG_COMPLETED == 0
            {
                requests.digest.update(&elements.0[element as usize..(element + stride) as usize]);
                let completion = elements
                    .word(request + layout.request_size + library.layout.request_completion)?;
                let is_send = elements.word(request + layout.receiving_worker)? != worker;
                found.push(Request {
                    handle: start + request + layout.request_size,
                    is_send,
                    envelope: None,
                    is_awaited: completion > 1,
                });
            }
        }
        chunk = memory.word(chunk)?;
    }
    Ok(found)
}

//! The requests of Open MPI's PML for UCX, in libucp's own structures, which need its debugging data.
//!
//! A receive that no message has matched is found through the worker's queues, wherever it was allocated.
//! Other requests are found in the worker's pool. Those of blocking calls lie on the stack, and not in the
//! pool.

use anyhow::{Result, ensure};

use super::open_mpi::Library;
use super::pending::{Envelope, MpiRequest, MpiRequests};
use crate::libdw::Libdw;
use crate::process::Module;
use crate::types::Structure;

/// The symbol of the PML's module. That structure begins like any PML's module, and goes on with UCX's
/// context and worker.
pub const PML_MODULE: &str = "ompi_pml_ucx";

/// A tag's queue is the XOR of two remainders modulo 1021, which can be as high as 1023.
const QUEUES: u64 = 1024;
const FLAG_COMPLETED: i32 = 1;

/// A tag of UCX holds 24 bits of MPI's tag, and then 20 of the source and 20 of the communicator.
const FIELD: u64 = 0xfffff;
const TAG_MASK: u64 = 0x7fffff << 40;

pub struct Offsets {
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

impl Offsets {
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
    offsets: &Offsets,
    module: u64,
    requests: &mut MpiRequests,
) -> Result<()> {
    let memory = library.memory;
    let worker = memory.word(module + library.symbols.size("mca_pml")? + 8)?;
    ensure!((1..1 << 62).contains(&worker), "there is no worker");
    requests.digest.update(&memory.block(worker + offsets.receive_count, 8)?.0);
    requests.hides_sends = true;
    let mut pooled = pooled(library, offsets, worker, requests)?;
    for address in queued(library, offsets, worker)? {
        let request = memory.block(address, offsets.request_size)?;
        ensure!(request.word(offsets.receiving_worker)? == worker, "a queue is changing");
        let (tag, mask) = (request.word(offsets.tag)?, request.word(offsets.tag_mask)?);
        let envelope = Some(Envelope {
            communicator: library.communicator_at(tag & FIELD)?,
            peer: (mask >> 20 & FIELD != 0).then_some((tag >> 20 & FIELD) as u32),
            tag: (mask & TAG_MASK != 0).then_some((tag as i64 >> 40) as i32),
        });
        let handle = address + offsets.request_size;
        let in_pool = pooled.extract_if(.., |other| other.handle == handle).next();
        requests.digest.update(&tag.to_ne_bytes());
        requests.pending.push(MpiRequest {
            handle,
            is_send: false,
            envelope,
            is_awaited: in_pool.is_some_and(|it| it.is_awaited),
            is_of_blocking_call: in_pool.is_none(),
        });
    }
    requests.is_transferring = pooled.iter().any(|request| !request.is_send);
    requests.pending.extend(pooled);
    Ok(())
}

/// The addresses of the receives that wait for a message.
fn queued(Library { memory, .. }: &Library, offsets: &Offsets, worker: u64) -> Result<Vec<u64>> {
    let (mut addresses, by_tag) = (Vec::new(), memory.word(worker + offsets.queues)?);
    for (first, count) in [(worker + offsets.wildcard_queue, 1), (by_tag, QUEUES)] {
        let queues = memory.block(first, count * offsets.queue_size)?;
        for offset in (0..count).map(|index| index * offsets.queue_size) {
            // A queue's tail points to the last link in it, or to its own head if it is empty.
            let (mut link, tail) = (first + offset, queues.word(offset + 8)?);
            while link != tail {
                link = memory.word(link)?;
                addresses.push(link.wrapping_sub(offsets.link));
            }
        }
    }
    Ok(addresses)
}

/// The requests of the pool that are in use and have not completed.
fn pooled(
    library: &Library,
    offsets: &Offsets,
    worker: u64,
    requests: &mut MpiRequests,
) -> Result<Vec<MpiRequest>> {
    let (memory, mut found) = (library.memory, Vec::new());
    let data = memory.word(worker + offsets.pool_data)?;
    let field = |offset| memory.word(data.wrapping_add(offset));
    let (size, alignment, mut chunk) =
        (field(offsets.element_size)?, field(offsets.element_alignment)?, field(offsets.chunks)?);
    ensure!(
        (1..1 << 20).contains(&size) && (1..1 << 20).contains(&alignment),
        "the pool has not been made"
    );
    let stride = size.next_multiple_of(alignment);
    while chunk != 0 {
        let start = memory.word(chunk.wrapping_add(offsets.chunk_elements))?;
        let length = u64::try_from(memory.int(chunk.wrapping_add(offsets.chunk_length))?)?;
        let elements = memory.block(start, length * stride)?;
        for element in (0..length).map(|index| index * stride) {
            // An element begins with the address of its pool while it is in use. Open MPI's request follows
            // UCX's.
            let request = element + 8;
            if elements.word(element)? == worker + offsets.pool
                && elements.int(request + offsets.flags)? & FLAG_COMPLETED == 0
            {
                requests.digest.update(&elements.0[element as usize..(element + stride) as usize]);
                let completion = elements
                    .word(request + offsets.request_size + library.layout.request_completion)?;
                let is_send = elements.word(request + offsets.receiving_worker)? != worker;
                found.push(MpiRequest {
                    handle: start + request + offsets.request_size,
                    is_send,
                    envelope: None,
                    is_awaited: completion > 1,
                    is_of_blocking_call: false,
                });
            }
        }
        chunk = memory.word(chunk)?;
    }
    Ok(found)
}

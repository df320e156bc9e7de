//! What a rank is doing, from one sample of its threads and its requests.
//!
//! A rank counts as blocked only if we understand its call, the messages that the call waits for, and their
//! peers. In any doubt it is `InMpi`, which means that it may yet release others.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use flux_pmix_core::inspection::Frame;
use flux_pmix_core::inspection::hang::{Activity, Direction, Doing, Message};
use flux_pmix_core::notation::IdSet;
use flux_pmix_inspect::{Sample, Snapshot};
use xxhash_rust::xxh3::Xxh3;

use crate::process::words_of;
use crate::requests::{Library, MpiRequest, MpiRequests, Reading};
use crate::stack::{Owner, Stack, c_name};

const MOST_MESSAGES: usize = 3;

/// How many words below its return address a function may use to save its caller's registers.
const SAVED_REGISTERS: usize = 6;

pub struct Thread {
    pub snapshot: Snapshot,
    pub stack: Stack,
    pub place: Option<Frame>,
}

#[derive(Clone, Copy, PartialEq)]
enum BlockingCall {
    Send,
    Receive,
    SendAndReceive,
    Probe,
    /// `MPI_Wait` or `MPI_Waitall`.
    WaitAll,
    /// `MPI_Waitany` or `MPI_Waitsome`.
    WaitAny,
    Collective,
    Finalize,
}

impl BlockingCall {
    /// `None` for a function that does not wait, or waits for more than messages, as `MPI_Comm_accept`
    /// does.
    #[rustfmt::skip]
    fn named(function: &str) -> Option<Self> {
        Some(match function.strip_prefix("MPI_")?.trim_start_matches("Neighbor_").to_lowercase().as_str() {
            "send" | "ssend" | "rsend" => Self::Send,
            "recv" => Self::Receive,
            "sendrecv" | "sendrecv_replace" => Self::SendAndReceive,
            "probe" | "mprobe" => Self::Probe,
            "wait" | "waitall" => Self::WaitAll,
            "waitany" | "waitsome" => Self::WaitAny,
            "barrier" | "bcast" | "gather" | "gatherv" | "scatter" | "scatterv" | "allgather" | "allgatherv"
            | "alltoall" | "alltoallv" | "alltoallw" | "reduce" | "allreduce" | "reduce_scatter"
            | "reduce_scatter_block" | "scan" | "exscan" | "comm_dup" | "comm_split" | "comm_split_type"
            | "comm_create" | "cart_create" | "cart_sub" | "graph_create" | "dist_graph_create_adjacent"
            | "win_create" | "win_allocate" | "win_allocate_shared" | "win_free" => Self::Collective,
            "finalize" => Self::Finalize,
            _ => return None,
        })
    }
}

impl Thread {
    /// Whether the thread runs the program's code, and is not one that a library keeps for itself.
    fn runs_program(&self) -> bool {
        self.stack.calls.iter().any(|call| matches!(call.owner, Owner::Program | Owner::Python))
    }

    /// The thread's innermost MPI call, as a tool or a callback may call MPI from within MPI.
    fn call(&self) -> Option<BlockingCall> {
        BlockingCall::named(
            self.stack.calls.iter().rev().find_map(|call| c_name(&call.frame.function))?,
        )
    }

    /// Splits the stack where the thread has entered MPI. Returns the words in MPI's frames and the
    /// registers, which may hold request handles, and the words in the program's frames.
    fn words(&self) -> Option<(BTreeSet<u64>, Vec<u64>)> {
        let (words, entry) =
            (words_of(&self.snapshot.stack), self.stack.calls[self.stack.entry()?].depth);
        let (mut slot, mut return_slots) = (0, Vec::new());
        for address in self.stack.addresses.iter().skip(1) {
            let found = words[slot..].iter().position(|&word| word == address + 1);
            slot += found.map_or(0, |found| found + 1);
            return_slots.push(found.map(|_| slot));
        }
        let boundary = (*return_slots.get(entry)?)?;
        let of_mpi = words[..boundary].iter().chain(&self.snapshot.registers).copied().collect();
        // If the outermost return address is not in the copy of the stack, the program's frames fill the
        // rest of the copy.
        let end = return_slots.last().copied().flatten().unwrap_or(words.len());
        Some((of_mpi, words[boundary.saturating_sub(1 + SAVED_REGISTERS)..end].to_vec()))
    }
}

/// What a rank is doing, given its `threads` with the main one first, and the `size` of its job.
pub fn sample(threads: &[Thread], reading: &Reading, size: u32) -> Result<Sample> {
    let (main, others) = threads.split_first().context("it has no thread")?;
    let own: Vec<_> =
        [main].into_iter().chain(others.iter().filter(|thread| thread.runs_program())).collect();
    let (inside, outside): (Vec<&Thread>, Vec<_>) =
        own.into_iter().partition(|thread| thread.stack.entry().is_some());
    let shown = inside.first().unwrap_or(&main);
    let doing = if inside.is_empty() { Doing::OutsideMpi } else { Doing::InMpi };
    let activity = Activity {
        doing,
        call: shown.stack.entry_name().map(str::to_owned),
        place: shown.place.clone(),
        messages: Vec::new(),
    };
    let unblocked = Sample { activity, needs: IdSet::default(), stack_digest: 0 };
    match reading {
        // With `MPI_THREAD_MULTIPLE`, a thread outside MPI may yet send what the others wait for.
        Reading::Read(library, requests)
            if !inside.is_empty() && (outside.is_empty() || !library.is_thread_multiple()) =>
        {
            Ok(blocked(&inside, library, requests, size, &unblocked.activity).unwrap_or(unblocked))
        }
        _ => Ok(unblocked),
    }
}

/// The sample of a rank whose `threads` are all blocked. It fails if any may not be.
fn blocked(
    threads: &[&Thread],
    library: &Library,
    requests: &MpiRequests,
    size: u32,
    seen: &Activity,
) -> Result<Sample> {
    ensure!(!requests.is_transferring && !library.has_file_requests(), "it moves data");
    if let ([thread], false) = (threads, requests.pending.iter().any(|request| request.is_send))
        && thread.call() == Some(BlockingCall::Finalize)
        // `MPI_Finalize` may run the program's callbacks before it waits for the other ranks.
        && thread.stack.calls.iter().skip_while(|call| call.owner != Owner::Mpi).all(|call| matches!(call.owner, Owner::Mpi | Owner::Runtime))
    {
        return Ok(Sample {
            activity: Activity { doing: Doing::Finalizing, ..seen.clone() },
            needs: IdSet::default(),
            stack_digest: 0,
        });
    }
    let (mut messages, mut needs, mut digest) = (BTreeSet::new(), IdSet::default(), Xxh3::new());
    for thread in threads {
        let (call, (of_mpi, of_program)) =
            thread.call().zip(thread.words()).context("it need not wait")?;
        of_program.iter().for_each(|word| digest.update(&word.to_ne_bytes()));
        let mut awaited: Vec<_> = awaited(call, requests, &of_mpi)?
            .into_iter()
            .map(|request| request.envelope.zip(Some(request.is_send)))
            .collect();
        if call == BlockingCall::Probe || call == BlockingCall::Send && requests.hides_sends {
            awaited.push(None);
        }
        ensure!(!awaited.is_empty(), "it waits for no message");
        for known in awaited {
            let Some((envelope, is_send)) = known else {
                ensure!(!library.knows_other_jobs(), "it may wait for another job");
                needs = IdSet::below(size);
                messages.insert(Message {
                    direction: Direction::Unknown,
                    tag: None,
                    communicator: None,
                });
                continue;
            };
            let communicator = library.communicator(envelope.communicator)?;
            needs.insert_all(&library.world_ranks(&communicator, envelope.peer)?);
            let (direction, tag) = match envelope.tag {
                Some(..0) => (Direction::Collective, None),
                tag if is_send => (Direction::To, tag),
                tag if envelope.peer.is_some() => (Direction::From, tag),
                tag => (Direction::FromAny, tag),
            };
            let name = name_for_user(library, thread, &of_mpi, communicator.name);
            messages.insert(Message {
                direction,
                tag,
                communicator: Some(name).filter(|name| !name.is_empty()),
            });
        }
    }
    let messages = messages.into_iter().take(MOST_MESSAGES).collect();
    Ok(Sample {
        activity: Activity { doing: Doing::Blocked, messages, ..seen.clone() },
        needs,
        stack_digest: digest.digest(),
    })
}

/// The requests that a call may be waiting for. It has marked them (`is_awaited`), or else has their
/// handles among `of_mpi`, the words in its frames and registers.
fn awaited<'a>(
    call: BlockingCall,
    requests: &'a MpiRequests,
    of_mpi: &BTreeSet<u64>,
) -> Result<Vec<&'a MpiRequest>> {
    // With UCX, a large send that is under way looks like one that nobody receives.
    ensure!(
        call != BlockingCall::WaitAny
            || !requests.hides_sends
            || requests.pending.iter().all(|it| !it.is_send),
        "a send may end it"
    );
    let is_collective = |request: &MpiRequest| {
        request.envelope.is_some_and(|envelope| envelope.tag.is_some_and(|tag| tag < 0))
    };
    let is_held = |request: &MpiRequest| request.is_awaited || of_mpi.contains(&request.handle);
    let possible = requests.pending.iter().filter(|request| match call {
        BlockingCall::Send => request.is_send && !is_collective(request) && !requests.hides_sends,
        BlockingCall::Receive => !request.is_send && !is_collective(request),
        BlockingCall::SendAndReceive => !is_collective(request),
        BlockingCall::WaitAll | BlockingCall::WaitAny => is_held(request) || is_collective(request),
        BlockingCall::Collective => is_collective(request),
        BlockingCall::Probe | BlockingCall::Finalize => false,
    });
    let (held, others): (Vec<&MpiRequest>, Vec<_>) = possible.partition(|request| is_held(request));
    // A frame may hold a stale handle from an earlier call, so only a request that is marked as awaited
    // rules out the others.
    let is_sure = held.iter().any(|request| request.is_awaited)
        && !others.iter().any(|request| is_collective(request));
    Ok(if is_sure { held } else { [held, others].concat() })
}

/// The name of the communicator as the user knows it. Open MPI's `han` component runs a collective on
/// communicators of its own, named `... FROM INDEX` after the index of the program's.
fn name_for_user(
    library: &Library,
    thread: &Thread,
    of_mpi: &BTreeSet<u64>,
    name: String,
) -> String {
    let is_in_han =
        thread.stack.calls.iter().any(|call| call.frame.function.starts_with("mca_coll_han_"));
    let parent = || library.communicator_at(name.rsplit_once(" FROM ")?.1.parse().ok()?).ok();
    let parent = is_in_han.then(parent).flatten().filter(|parent: &u64| of_mpi.contains(parent));
    parent.and_then(|parent| library.communicator(parent).ok()).map_or(name, |parent| parent.name)
}

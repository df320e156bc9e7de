//! Whether the calls of an Open MPI rank can end only by a message, and by whose.
//!
//! A rank counts as blocked only if we understand its calls, the messages that they wait for, and their
//! peers. In any doubt it may yet release others.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use flux_pmix_core::inspection::evidence::{Direction, Doing, Message};
use flux_pmix_core::notation::IdSet;

use crate::call::ActiveCall;
use crate::owner::Owner;
use crate::requests::{Envelope, Library, MpiRequest, MpiRequests};

const MOST_MESSAGES: usize = 3;

/// A call that waits for a message is in one of these. Elsewhere it computes, as with a reduction's
/// operator, or it has called code of the program's that has left no frame.
const WAITING_IN: [&str; 3] = ["opal_progress", "ucp_worker_progress", "ompi_sync_wait_mt"];

pub struct Wait {
    /// `Blocked` or `Finalizing`.
    pub doing: Doing,
    pub messages: Vec<Message>,
    pub needs: IdSet,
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

/// What the `calls` of all of a rank's threads wait for, in a job of `size` ranks. It fails if any may end by
/// other means.
pub fn wait_of(
    calls: &[ActiveCall],
    library: &Library,
    requests: &MpiRequests,
    size: u32,
) -> Result<Wait> {
    ensure!(!requests.is_transferring && !library.has_file_requests(), "it moves data");
    let mut frames = calls.iter().flat_map(ActiveCall::frames);
    ensure!(
        frames.all(|it| matches!(it.owner, Owner::Communication | Owner::Runtime)),
        "it runs unknown code"
    );
    if let [call] = calls
        && BlockingCall::named(&call.name) == Some(BlockingCall::Finalize)
    {
        ensure!(
            library.has_run_last_callbacks()
                && requests.pending.iter().all(|it| !it.is_send && !is_collective(it)),
            "it may still send"
        );
        return Ok(Wait {
            doing: Doing::Finalizing,
            messages: Vec::new(),
            needs: IdSet::default(),
        });
    }
    let (mut messages, mut needs) = (BTreeSet::new(), IdSet::default());
    for call in calls {
        let kind = BlockingCall::named(&call.name).context("it need not wait")?;
        ensure!(
            call.frames().iter().any(|it| WAITING_IN.contains(&it.symbol().as_str())),
            "it does not wait now"
        );
        let awaited = awaited(kind, library, requests, &call.words_within)?;
        let mut shown: Vec<_> =
            awaited.iter().map(|request| request.envelope.zip(Some(request.is_send))).collect();
        let may_send = matches!(kind, BlockingCall::Send | BlockingCall::SendAndReceive);
        let is_held = |request: &&MpiRequest| is_held(request, &call.words_within);
        if kind == BlockingCall::Probe
            || requests.hides_sends && may_send && !awaited.iter().any(is_held)
        {
            shown.push(None);
        }
        ensure!(!shown.is_empty(), "it waits for no message");
        // A nonblocking collective goes on within any call, and sends more once its peers have answered.
        let is_awaited =
            |request: &MpiRequest| awaited.iter().any(|it| it.handle == request.handle);
        let in_background =
            requests.pending.iter().filter(|it| is_collective(it) && !is_awaited(it));
        let mut has_more_peers = false;
        for Envelope { communicator, peer, .. } in in_background.filter_map(|it| it.envelope) {
            needs.insert_all(&library.world_ranks(&library.communicator(communicator)?, peer)?);
            has_more_peers = true;
        }
        for known in shown {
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
                tag if has_more_peers => (Direction::Unknown, tag),
                tag if is_send => (Direction::To, tag),
                tag if envelope.peer.is_some() => (Direction::From, tag),
                tag => (Direction::FromAny, tag),
            };
            let name = name_for_user(library, call, communicator.name);
            messages.insert(Message {
                direction,
                tag,
                communicator: Some(name).filter(|name| !name.is_empty()),
            });
        }
    }
    Ok(Wait {
        doing: Doing::Blocked,
        messages: messages.into_iter().take(MOST_MESSAGES).collect(),
        needs,
    })
}

fn is_collective(request: &MpiRequest) -> bool {
    request.envelope.is_some_and(|envelope| envelope.tag.is_some_and(|tag| tag < 0))
}

/// Whether a call has marked a request as awaited, or has its handle among the `words` of its frames.
fn is_held(request: &MpiRequest, words: &BTreeSet<u64>) -> bool {
    request.is_awaited || words.contains(&request.handle)
}

/// The requests that a call may be waiting for. `words` are those of its frames and registers.
fn awaited<'a>(
    call: BlockingCall,
    library: &Library,
    requests: &'a MpiRequests,
    words: &BTreeSet<u64>,
) -> Result<Vec<&'a MpiRequest>> {
    // With UCX, a large send that is under way looks like one that nobody receives.
    ensure!(
        call != BlockingCall::WaitAny
            || !requests.hides_sends
            || requests.pending.iter().all(|it| !it.is_send),
        "a send may end it"
    );
    let possible = requests.pending.iter().filter(|request| match call {
        BlockingCall::Send => request.is_send && !is_collective(request) && !requests.hides_sends,
        // With UCX, a receive that has been matched is in no queue, and must not be taken for another.
        BlockingCall::Receive if requests.hides_sends => {
            request.is_of_blocking_call && !is_collective(request)
        }
        BlockingCall::Receive => !request.is_send && !is_collective(request),
        BlockingCall::SendAndReceive => !is_collective(request),
        BlockingCall::WaitAll | BlockingCall::WaitAny => {
            is_held(request, words) || is_collective(request)
        }
        BlockingCall::Collective => is_collective(request),
        BlockingCall::Probe | BlockingCall::Finalize => false,
    });
    let (held, others): (Vec<&MpiRequest>, Vec<_>) = possible.partition(|it| is_held(it, words));
    // A frame may hold a stale handle from an earlier call, so only a request that is marked as awaited is
    // sure to be the call's.
    let has_marked = held.iter().any(|request| request.is_awaited);
    let may_end_otherwise = match call {
        BlockingCall::WaitAny => library.may_have_other_requests(),
        BlockingCall::WaitAll => library.may_have_other_requests() && !has_marked,
        BlockingCall::Collective => library.offloads_collectives && held.is_empty(),
        _ => false,
    };
    ensure!(!may_end_otherwise, "it may wait for a request that is no message");
    let is_sure = has_marked && !others.iter().any(|request| is_collective(request));
    Ok(if is_sure { held } else { [held, others].concat() })
}

/// The name of the communicator as the user knows it. Open MPI's `han` component runs a collective on
/// communicators of its own, named `... FROM INDEX` after the index of the program's.
fn name_for_user(library: &Library, call: &ActiveCall, name: String) -> String {
    let is_in_han = call.frames().iter().any(|it| it.symbol().starts_with("mca_coll_han_"));
    let parent = || library.communicator_at(name.rsplit_once(" FROM ")?.1.parse().ok()?).ok();
    let parent =
        is_in_han.then(parent).flatten().filter(|parent| call.words_within.contains(parent));
    parent.and_then(|parent| library.communicator(parent).ok()).map_or(name, |parent| parent.name)
}

//! A rank's requests, in terms that hold for every PML.

use xxhash_rust::xxh3::Xxh3;

#[derive(Clone, Copy)]
pub struct MpiRequest {
    /// What the program's `MPI_Request` would hold.
    pub handle: u64,
    pub is_send: bool,
    /// `None` if the PML does not let us read it.
    pub envelope: Option<Envelope>,
    /// Whether a waiting call, such as `MPI_Wait`, has marked the request as one that it waits for.
    pub is_awaited: bool,
    /// Whether the request is known to be that of a call such as `MPI_Recv`.
    pub is_of_blocking_call: bool,
}

#[derive(Clone, Copy)]
pub struct Envelope {
    /// The address of the communicator.
    pub communicator: u64,
    /// A rank in that communicator, or `None` for any source.
    pub peer: Option<u32>,
    /// `None` for any tag. The tags of collectives are negative.
    pub tag: Option<i32>,
}

#[derive(Default)]
pub struct MpiRequests {
    /// The receives that no message has matched, and the sends that have not completed.
    pub pending: Vec<MpiRequest>,
    /// Whether a receive has been matched, and only waits for the data.
    pub is_transferring: bool,
    /// Whether a blocking send has no request that we can find.
    pub hides_sends: bool,
    /// A hash of all state that changes when a message moves.
    pub(super) digest: Xxh3,
}

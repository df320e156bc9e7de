//! A rank's requests, in terms that hold for every PML.

use xxhash_rust::xxh3::Xxh3;

#[derive(Clone, Copy)]
pub struct Request {
    /// What the program's `MPI_Request` would hold.
    pub handle: u64,
    pub is_send: bool,
    /// `None` where the PML keeps that from us.
    pub envelope: Option<Envelope>,
    /// Whether a call that waits has marked it as its own.
    pub is_awaited: bool,
}

#[derive(Clone, Copy)]
pub struct Envelope {
    /// The address of its communicator, and a rank in that or `None` for any.
    pub communicator: u64,
    pub peer: Option<u32>,
    /// `None` for any. Those of collectives are negative.
    pub tag: Option<i32>,
}

#[derive(Default)]
pub struct Requests {
    /// The receives that no message has matched, and the sends that have not completed.
    pub pending: Vec<Request>,
    /// Whether a receive has its message, and only lacks the data.
    pub is_transferring: bool,
    /// Whether a blocking send has no request that we can find.
    pub hides_sends: bool,
    /// Of all that changes when a message moves.
    pub(super) digest: Xxh3,
}

//! A message as bytes: a version byte, then in postcard's format the sender, the series of its
//! libpmix, and the message. The ranks' data comes last, as it is, so that reading it copies nothing.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

use super::message::Message;
use crate::job::Address;

/// Every version starts a message with this number and the sender.
#[doc(hidden)]
pub const VERSION: u8 = 2;

/// The most that one message may hold. A full exchange among a million Open MPI ranks, at a few
/// hundred bytes each, needs under half of it.
pub const MAX_BYTES: usize = 1 << 30;

pub(super) fn encode(from: Address, series: u8, mut message: Message) -> Result<Bytes> {
    let payload = message.payload().map(std::mem::take).unwrap_or_default();
    let mut bytes = postcard::to_stdvec(&(VERSION, from, series, message))?;
    check_size(bytes.len() + payload.len())?;
    bytes.extend_from_slice(&payload);
    Ok(bytes.into())
}

pub(super) fn decode(bytes: &Bytes) -> Result<(Address, u8, Message)> {
    check_size(bytes.len())?;
    let (&version, body) = bytes.split_first().context("it is empty")?;
    ensure!(
        version == VERSION,
        "its format is {version}, not {VERSION}: do all nodes run one flux-pmix?"
    );
    let ((from, series, mut message), rest): ((_, _, Message), _) =
        postcard::take_from_bytes(body).context("it is malformed")?;
    match message.payload() {
        Some(payload) => *payload = bytes.slice_ref(rest),
        None => ensure!(rest.is_empty(), "it is malformed: {} bytes are left over", rest.len()),
    }
    Ok((from, series, message))
}

/// The sender and format of a message that another version of flux-pmix has written.
pub(super) fn other_version(bytes: &[u8]) -> Option<(Address, u8)> {
    let ((version, sender), _) = postcard::take_from_bytes(bytes).ok()?;
    (version != VERSION).then_some((sender, version))
}

pub fn check_size(size: usize) -> Result<()> {
    ensure!(
        size <= MAX_BYTES,
        "a message of {size} bytes between nodes is over the limit of 1 GiB"
    );
    Ok(())
}

/// The same on every node for equal values.
pub(super) fn digest(value: &impl Serialize) -> u128 {
    // Writing plain data to a vector cannot fail.
    xxh3_128(&postcard::to_stdvec(value).unwrap_or_default())
}

//! A message as bytes: a version byte, then in postcard's format the sender, the series of its
//! libpmix, and the message.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use postcard::experimental::serialized_size;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

use super::message::Message;
use crate::job::Address;

const VERSION: u8 = 1;

/// The most that one message may hold. A full exchange among a million Open MPI ranks, at a few
/// hundred bytes each, needs under half of it.
pub const MAX_BYTES: usize = 1 << 30;

pub(super) fn encode(from: Address, series: u8, message: &Message) -> Result<Bytes> {
    let envelope = (VERSION, from, series, message);
    let size = serialized_size(&envelope)?;
    check_size(size)?;
    Ok(postcard::to_extend(&envelope, Vec::with_capacity(size))?.into())
}

pub(super) fn decode(bytes: &[u8]) -> Result<(Address, u8, Message)> {
    check_size(bytes.len())?;
    let (&version, body) = bytes.split_first().context("it is empty")?;
    ensure!(
        version == VERSION,
        "its format is {version}, not {VERSION}: do all nodes run one flux-pmix?"
    );
    let (envelope, rest) = postcard::take_from_bytes(body).context("it is malformed")?;
    ensure!(rest.is_empty(), "it is malformed: {} bytes are left over", rest.len());
    Ok(envelope)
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

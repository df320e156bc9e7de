//! A message as bytes.
//!
//! | Field | Form |
//! |---|---|
//! | [`VERSION`] and the sender | postcard. Every version starts with these two. |
//! | the indexes of the sender's and the receiver's namespace | postcard |
//! | the series of the sender's libpmix, whether to relay, the feature's number | a byte each |
//! | the message's number within its feature, and its fields | postcard |
//! | the ranks' data, if any | as it is, so that reading it copies nothing |

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_128;

use crate::job::{Address, Endpoint};

/// The version of the wire format. Raise it with any change to a released message.
pub const VERSION: u8 = 4;

/// The most that one message may hold. A collective's data has no limit, as it goes in pieces.
pub const MAX_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Feature {
    Collective = 1,
    Modex = 2,
    Events = 3,
    Health = 4,
    NameAnswers = 5,
    RemoteJobs = 6,
    Query = 7,
    Signals = 8,
    Children = 9,
    Lifecycle = 10,
    Allocation = 11,
    Names = 12,
    Inspect = 13,
}

impl Feature {
    fn numbered(number: u8) -> Option<Self> {
        use Feature::*;
        let of_jobs = [Collective, Modex, Events, Health, NameAnswers, RemoteJobs, Query, Signals];
        let mut all = of_jobs.into_iter().chain([Children, Lifecycle, Allocation, Names, Inspect]);
        all.find(|&own| own as u8 == number)
    }

    /// Whether its messages are for the node as a whole, and not for one of its jobs.
    pub fn is_of_allocation(self) -> bool {
        matches!(self, Self::Allocation | Self::Names | Self::Inspect)
    }
}

/// The messages of one feature, as `messages!` declares them.
pub(crate) trait Message: Sized {
    const FEATURE: Feature;

    /// Appends the message's number and fields to `bytes`. Returns those, and the payload separately.
    fn write(self, bytes: Vec<u8>) -> Result<(Vec<u8>, Bytes)>;

    fn read(body: &Bytes) -> Result<Self>;
}

/// Declares a feature's messages, each with its number on the wire. A field after `+` is the payload.
macro_rules! messages {
    (
        $(#[$doc:meta])*
        $name:ident of $feature:ident {$(
            $(#[$variant_doc:meta])*
            $number:literal => $variant:ident { $($field:ident: $type:ty),* $(,)? } $(+ $payload:ident)?,
        )*}
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub enum $name {
            $($(#[$variant_doc])* $variant { $($field: $type,)* $($payload: bytes::Bytes)? },)*
        }

        impl $crate::protocol::engine::wire::Message for $name {
            const FEATURE: $crate::protocol::engine::wire::Feature =
                $crate::protocol::engine::wire::Feature::$feature;

            fn write(self, bytes: Vec<u8>) -> anyhow::Result<(Vec<u8>, bytes::Bytes)> {
                match self {$(
                    Self::$variant { $($field,)* $($payload)? } => {
                        let bytes = postcard::to_extend(&($number as u8, $($field),*), bytes)?;
                        Ok((bytes, None$(.or(Some($payload)))?.unwrap_or_default()))
                    }
                )*}
            }

            #[deny(unreachable_patterns)]
            fn read(body: &bytes::Bytes) -> anyhow::Result<Self> {
                match body.split_first() {
                    $(Some(($number, fields)) => {
                        let (($($field,)*), rest): (($($type,)*), _) = postcard::take_from_bytes(fields)?;
                        $(let ($payload, rest) = (body.slice_ref(rest), &rest[..0]);)?
                        anyhow::ensure!(rest.is_empty(), "{} bytes are left over", rest.len());
                        Ok(Self::$variant { $($field,)* $($payload)? })
                    })*
                    _ => anyhow::bail!("its number is unknown"),
                }
            }
        }
    };
}
pub(crate) use messages;

#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub from: Endpoint,
    /// The index of the namespace that it is for, among those of the receiving node.
    pub to: u16,
    pub series: u8,
    /// Whether the receiver passes the message on along its job's tree.
    pub relay: bool,
}

/// A message that has been received, and whose body its feature has yet to read.
pub(crate) struct Envelope {
    pub header: Header,
    pub feature: Feature,
    body: Bytes,
    /// The whole message as it was received, with its header.
    pub whole: Bytes,
}

impl Header {
    fn start(self, feature: Feature) -> Result<Vec<u8>> {
        let Self { from, to, series, relay } = self;
        let sender = (from.address(), from.job.index);
        Ok(postcard::to_stdvec(&(VERSION, sender, to, series, relay, feature as u8))?)
    }

    pub fn encode<M: Message>(self, message: M) -> Result<Bytes> {
        let (mut bytes, payload) = message.write(self.start(M::FEATURE)?)?;
        check_size(bytes.len() + payload.len())?;
        bytes.extend_from_slice(&payload);
        Ok(bytes.into())
    }
}

impl Envelope {
    pub fn open(bytes: &Bytes) -> Result<Self> {
        check_size(bytes.len())?;
        let (&version, rest) = bytes.split_first().context("it is empty")?;
        ensure!(
            version == VERSION,
            "its format is {version}, not {VERSION}: do all nodes run one flux-pmix?"
        );
        let (((address, index), to, series, relay, feature), body) =
            postcard::take_from_bytes(rest).context("it is malformed")?;
        let feature =
            Feature::numbered(feature).context("it is malformed: its feature is unknown")?;
        let header = Header { from: Endpoint::at(address, index), to, series, relay };
        Ok(Self { header, feature, body: bytes.slice_ref(body), whole: bytes.clone() })
    }

    pub fn read<M: Message>(&self) -> Result<M> {
        M::read(&self.body).context("it is malformed")
    }

    /// The same message under another header.
    pub fn forward(&self, header: Header) -> Result<Bytes> {
        Ok([&header.start(self.feature)?[..], &self.body].concat().into())
    }
}

/// The sender and format of a message that another version of flux-pmix has written.
pub(crate) fn other_version(bytes: &[u8]) -> Option<(Address, u8)> {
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

/// A hash that is the same on every node for equal values.
pub(crate) fn digest(value: &impl Serialize) -> u128 {
    // Writing plain data to a vector cannot fail.
    xxh3_128(&postcard::to_stdvec(value).unwrap_or_default())
}

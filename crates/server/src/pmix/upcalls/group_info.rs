//! `PMIX_GROUP_INFO`: what each member shares through `PMIx_Group_construct`.
//!
//! Open MPI 6 sends its number for the new communicator this way, without which UCX cannot address
//! a rank. See `Quirk::HidesGroupInfo` for older servers.

use anyhow::{Context, Result};
use bytes::Bytes;
use flux_pmix_libpmix::sys::*;

use crate::pmix::library::Library;
use crate::pmix::quirks::Quirk;
use crate::pmix::values::infos::Infos;
use crate::pmix::values::view::{Unpacked, View};

pub fn is_served() -> bool {
    Library::loaded().is_some_and(|library| !Quirk::HidesGroupInfo.affects(library.version))
}

/// This node's part of the collective's data: each local member's attribute, after its length.
pub fn pack(directives: View) -> Result<Bytes> {
    let mut data = Vec::new();
    for (_, info) in directives.each().filter(|(_, info)| info.has(PMIX_GROUP_INFO)) {
        data = postcard::to_extend(&info.pack()?[..], data)?;
    }
    Ok(data.into())
}

/// Adds the attributes in all nodes' parts to the results.
pub fn unpack(mut data: &[u8], results: &mut Infos) -> Result<()> {
    let library = Library::loaded().context("no libpmix is loaded")?;
    while !data.is_empty() {
        let (packed, rest) = postcard::take_from_bytes(data)?;
        results.append(Unpacked::new(library, packed)?);
        data = rest;
    }
    Ok(())
}

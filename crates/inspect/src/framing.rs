//! Framing for sockets between our own processes: each value is sent after its length.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn write(mut link: &UnixStream, frame: &impl Serialize) -> Result<()> {
    let mut bytes = postcard::to_extend(frame, vec![0; 4])?;
    let length = u32::try_from(bytes.len() - 4)?;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    Ok(link.write_all(&bytes)?)
}

pub fn read<T: DeserializeOwned>(link: &mut impl Read) -> Result<T> {
    let mut length = [0; 4];
    link.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
    link.read_exact(&mut bytes)?;
    Ok(postcard::from_bytes(&bytes)?)
}

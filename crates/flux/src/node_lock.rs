//! Locks among one user's processes on a machine. Each is an abstract socket, so it has no file, and
//! is released when its process ends.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::thread;
use std::time::Duration;

use nix::unistd::getuid;
use xxhash_rust::xxh3::xxh3_64;

/// How soon a lock is tried again, and how often before its holder is taken to be stuck.
pub const PAUSE: Duration = Duration::from_millis(5);
pub const ATTEMPTS: u32 = 2000;

pub struct NodeLock(
    #[expect(dead_code, reason = "it holds the name while it is open")] UnixDatagram,
);

impl NodeLock {
    /// `None` if another process has it.
    pub fn try_take(name: &str) -> io::Result<Option<Self>> {
        let name = format!("flux-pmix-{}-{:x}", getuid(), xxh3_64(name.as_bytes()));
        match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
            socket => Ok(Some(Self(socket?))),
        }
    }

    /// Blocks. `None` if the holder seems stuck.
    pub fn take(name: &str) -> io::Result<Option<Self>> {
        for _ in 0..ATTEMPTS {
            if let Some(lock) = Self::try_take(name)? {
                return Ok(Some(lock));
            }
            thread::sleep(PAUSE);
        }
        Ok(None)
    }
}

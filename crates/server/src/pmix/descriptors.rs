//! Running out of file descriptors.

use anyhow::{Result, anyhow};
use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};

/// Fails unless some descriptors are free. libpmix and libevent may exit or crash when they run out of
/// descriptors while starting.
pub fn check_descriptors() -> Result<()> {
    const NEEDED: usize = 16;
    let spare: nix::Result<Vec<_>> =
        (0..NEEDED).map(|_| EventFd::from_flags(EfdFlags::EFD_CLOEXEC)).collect();
    spare.map(drop).map_err(|error| anyhow!(shortage(error)))
}

pub fn failure_to_accept(error: Errno) -> String {
    format!("cannot accept a rank's connection: {}", shortage(error))
}

/// Says what has run out, and for descriptors what to do about it.
fn shortage(error: Errno) -> String {
    match (error, getrlimit(Resource::RLIMIT_NOFILE)) {
        (Errno::EMFILE, Ok((limit, _))) => {
            format!(
                "out of file descriptors; raise the limit of {limit} (ulimit -Hn), or run fewer ranks on a node"
            )
        }
        _ => error.desc().to_owned(),
    }
}

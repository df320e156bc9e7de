//! libpmix made safe: its values, its upcalls, and the server's life.

mod completion;
mod components;
#[path = "values/infos.rs"]
mod infos;
mod library;
#[path = "keys.rs"]
mod registration;
mod server;
mod sockets;
mod topology;
mod upcalls;
#[path = "values/view.rs"]
mod view;

use flux_pmix_libpmix::sys;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};

pub use completion::Completion;
pub use library::Library;
pub use server::Server;
pub use upcalls::{Upcall, Waker};

/// Says what has run out, and for descriptors what to do about it.
fn shortage(error: Errno) -> String {
    match (error, getrlimit(Resource::RLIMIT_NOFILE)) {
        (Errno::EMFILE, Ok((limit, _))) => {
            format!(
                "out of file descriptors; raise the limit of {limit} (ulimit -n), or run fewer ranks on a node"
            )
        }
        _ => error.desc().to_owned(),
    }
}

//! libpmix made safe: its values, its upcalls, and the server's life.

mod completion;
mod components;
mod descriptors;
mod guard;
mod inbox;
mod init;
mod keys;
mod library;
mod notify;
mod port;
mod quirks;
mod server;
mod sockets;
mod topology;
mod upcalls;
mod values;

pub use completion::Completion;
pub use guard::Waker;
pub use inbox::{Upcall, collect as collect_upcalls, open as open_inbox, post};
pub use init::with_trusted_environment;
pub use library::Library;
pub use port::{Connection, Port};
pub use server::Server;
pub use topology::Topology;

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
mod quirks;
mod server;
mod sockets;
mod topology;
mod upcalls;
mod values;

pub use completion::Completion;
pub use guard::Waker;
pub use inbox::{Upcall, post};
pub use library::Library;
pub use server::Server;

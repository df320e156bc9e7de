//! libpmix made safe: finding and loading it, its values, its upcalls, and the server's life.

mod completion;
mod infos;
mod library;
pub mod locate;
mod registration;
mod server;
mod sys;
mod topology;
mod upcalls;
mod view;

pub use completion::Completion;
pub use library::Library;
pub use server::Server;
pub use upcalls::{Upcall, Waker};

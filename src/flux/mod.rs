//! All that knows Flux. The plugin (`shell`) and the command share `api` and `formats`.

pub mod api;
pub mod formats;
pub mod jobs;
mod mailbox;
mod output;
pub mod shell;

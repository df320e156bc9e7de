//! Thin, safe wrappers of the Flux functions in include/flux_abi.h. They know nothing of PMIx.

pub mod broker;
mod call;
mod library;
pub mod log;
pub mod reactor;
pub mod security;
pub mod shell;
mod spare;
pub mod subprocess;
pub mod sys;
pub mod task;

pub use broker::{ANY_BROKER, Broker, KeptRequest, Request};
pub use reactor::{Timer, Watcher};
pub use shell::{Arguments, Load, Shell};
pub use spare::SpareBroker;
pub use sys::flux_plugin_t as Plugin;
pub use task::Task;

//! Thin, safe wrappers of the Flux functions in include/flux_abi.h. They know nothing of PMIx.

pub mod broker;
mod call;
pub mod log;
pub mod reactor;
pub mod shell;
pub mod subprocess;
mod sys;
pub mod task;

pub use sys::flux_plugin_t as Plugin;

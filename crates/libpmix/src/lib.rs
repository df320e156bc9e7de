//! Finding, loading and calling libpmix. The shell plugin, the PMI client plugin and the command share
//! this.

mod boundary;
pub mod client;
mod library;
mod links;
pub mod locate;
pub mod sys;

pub use boundary::{
    catch_panic, fixed, is_outer_contact, owned_text, with_variables, without_signals,
};
pub use library::{Handle, Loaded, Version, parse_version, serves_groups, version_text};
pub use links::preload_needs_of;

//! What Flux writes and reads: resource sets, jobspecs, eventlogs, and the names of services.
#![forbid(unsafe_code)]

pub mod bypass;
pub mod events;
pub mod forwarding;
pub mod multi_prog;
pub mod plan;
pub mod resource_request;
pub mod resource_set;
pub mod service;

//! Flux's ABI, from include/flux_abi.h.
#![allow(warnings, clippy::all, clippy::restriction)]

include!(concat!(env!("BINDINGS"), "/flux.rs"));
include!(concat!(env!("BINDINGS"), "/flux_core.rs"));

//! Flux's ABI, from include/flux_abi.h.
#![allow(warnings, clippy::all, clippy::restriction)]

include!(concat!(env!("OUT_DIR"), "/flux.rs"));
include!(concat!(env!("OUT_DIR"), "/flux_core.rs"));

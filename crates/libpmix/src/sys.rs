//! PMIx's types and constants. Those that we use agree in OpenPMIx 4.2, 5 and 6.
#![allow(warnings, clippy::all, clippy::restriction)]

include!(concat!(env!("BINDINGS"), "/pmix.rs"));

pub const SUCCESS: pmix_status_t = PMIX_SUCCESS as pmix_status_t;

/// PMIx writes this as `UINT32_MAX-1`, which bindgen cannot evaluate.
pub const RANK_WILDCARD: pmix_rank_t = u32::MAX - 1;

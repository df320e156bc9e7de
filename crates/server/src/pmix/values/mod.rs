//! PMIx's typed values, on their way into libpmix and out of it.

pub mod infos;
pub mod view;

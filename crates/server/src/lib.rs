//! One node of a job, for any host: libpmix's server, the protocol beside it, and the start of its ranks.

pub mod node;
pub mod pmix;
pub mod rank;

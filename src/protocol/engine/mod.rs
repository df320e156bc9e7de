//! What the features stand on. Nothing here imports one of them.

pub mod context;
pub mod deadlines;
pub mod gather;
pub mod io;
pub mod overlay;
pub mod wire;

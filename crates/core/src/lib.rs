//! Jobs, their placement, and the protocol between their nodes. Nothing here does I/O or reads a clock.
//!
//! The public items of this and the other crates are for the project's own use, and change freely.
#![forbid(unsafe_code)]

pub mod exchange;
pub mod input;
pub mod inspection;
pub mod job;
pub mod machine;
pub mod notation;
pub mod placement;
pub mod protocol;
pub mod requests;

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}

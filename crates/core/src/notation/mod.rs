//! Sets of numbers and lists of hosts, written as Flux writes them.

pub mod hostlist;
mod idset;

pub use idset::IdSet;

/// Like `str::parse`, with an error that names the text.
fn whole_number<T: std::str::FromStr>(text: &str) -> anyhow::Result<T> {
    text.parse().map_err(|_| anyhow::anyhow!("{text:?} is not a number, or is too large"))
}

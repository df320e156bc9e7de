//! The numbers within an idset or a hostlist.

use std::str::FromStr;

use anyhow::{Result, anyhow};

/// Like `str::parse`, with an error that names the text.
pub fn whole_number<T: FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| anyhow!("{text:?} is not a number, or is too large"))
}

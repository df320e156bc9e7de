//! The `pmix.*` shell options.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub library: Option<PathBuf>,
}

impl Options {
    /// Reads the value of the shell option `pmix`.
    pub fn parse(pmix: &Value) -> Result<Self> {
        let library =
            pmix.get("library").map(|path| path.as_str().context("pmix.library must be a path"));
        Ok(Self { library: library.transpose()?.map(PathBuf::from) })
    }
}

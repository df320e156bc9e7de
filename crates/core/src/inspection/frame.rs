//! One call on a rank's stack.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Frame {
    /// The function's name. If there is no symbol, the name of the program or library and an offset into
    /// it.
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Frame {
    pub fn named(function: impl Into<String>) -> Self {
        Self { function: function.into(), file: None, line: None }
    }

    /// As in `halo.c:31`.
    pub fn source(&self) -> Option<String> {
        Some(format!("{}:{}", self.file.as_ref()?.rsplit('/').next()?, self.line?))
    }

    /// As in `halo.c:31 in exchange`, or `in exchange` for a program that was built without `-g`.
    pub fn as_place(&self) -> String {
        let source = self.source().map(|source| source + " ").unwrap_or_default();
        format!("{source}in {}", self.function)
    }
}

//! The names of `PMIx_Publish` and `PMIx_Lookup`.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::job::{Proc, Rank};

/// Who may see a name, or whose names a lookup considers. Narrowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scope {
    Process,
    Node,
    Job,
    /// All of the user's jobs.
    User,
}

/// How long a published name lasts. No name outlives its job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Persistence {
    FirstRead,
    Process,
    Job,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Published {
    pub key: String,
    /// The key and its value, packed by libpmix.
    pub packed: Bytes,
    /// The value if it is a string, as an MPI port is.
    pub text: Option<String>,
    pub publisher: Proc,
    pub scope: Scope,
    pub persistence: Persistence,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NameRequest {
    Publish(Vec<Published>),
    Lookup(Lookup),
    /// If `keys` is empty, all names that the process has published are removed.
    Unpublish {
        publisher: Proc,
        keys: Vec<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lookup {
    pub asker: Proc,
    pub keys: Vec<String>,
    pub scope: Scope,
    /// How many of the keys to wait for. With 0, the lookup returns at once with those that are published.
    pub wait_for: usize,
    pub timeout: Option<Duration>,
}

impl NameRequest {
    /// The rank that asks.
    pub fn rank(&self) -> Rank {
        match self {
            Self::Publish(names) => names.first().map_or(0, |name| name.publisher.rank),
            Self::Lookup(Lookup { asker: proc, .. }) | Self::Unpublish { publisher: proc, .. } => {
                proc.rank
            }
        }
    }
}

//! Whether a job gets PMIx, and for what reason.

/// The host chooses the value that a job starts with, in its `JobSpec`. After that only the protocol
/// changes it, and only from `Standby` to `Connected`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// The job gets no server. Its nodes are bystanders, which only inspect it.
    Off,
    /// The server starts if a rank connects. Until then only the watch for hangs may end the job, or print.
    Standby,
    /// The job was in `Standby`, and this node has learned that a rank has connected.
    Connected,
    /// Nobody has asked for PMIx, but a program of the job links Open MPI 5.
    Linked,
    /// PMIx was asked for: by an option, by mpiexec, or by a spawn.
    Asked,
}

impl Activation {
    /// Whether the job is known to use PMIx.
    pub fn is_on(self) -> bool {
        matches!(self, Self::Connected | Self::Linked | Self::Asked)
    }
}

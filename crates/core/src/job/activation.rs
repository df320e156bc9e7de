//! How far PMIx is on in a job.

/// The host chooses the value that a job starts with, in its `JobSpec`. From then on the protocol owns
/// it, and makes the only change there is: from `Standby` to `Connected`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// The job gets no server, and has no `JobSpec`.
    Off,
    /// A rank is served if it connects. Until then nothing of ours may end the job, or print in it.
    Standby,
    /// The job has stood by, and this node has learned that a rank has connected.
    Connected,
    /// Nobody has asked, but a program of the job links Open MPI 5.
    Linked,
    /// By an option, by mpiexec, or by a spawn.
    Asked,
}

impl Activation {
    /// Whether the job is known to use PMIx.
    pub fn is_on(self) -> bool {
        matches!(self, Self::Connected | Self::Linked | Self::Asked)
    }
}

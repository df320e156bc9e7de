//! What the shells of a job ask of the mpiexec that has started it, through a Flux service of its own.

use anyhow::Result;
use flux_pmix_core::job::Rank;
use serde::{Deserialize, Serialize};

use crate::api::SpareBroker;
use crate::api::broker::{Broker, Future};
use crate::transfer::output::Frame;

/// The note of the exception that ends a job whose mpiexec is no more.
pub const MPIEXEC_IS_GONE: &str = "mpiexec was killed";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Forwarding {
    /// The service, and the broker that mpiexec is connected to.
    pub service: String,
    pub broker: u32,
    /// The rank that reads mpiexec's input.
    pub stdin: Option<Rank>,
    /// Whether the start of a line is sent without waiting for its end.
    pub is_raw: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answered once mpiexec has written the frames. A shell sends no more until then.
    Output(Vec<Frame>),
    /// Answered with the next bytes, or with none at the end.
    Input,
    /// Answered with the bytes at `offset` of one of the files to preload, or with none at its end.
    File { index: usize, offset: u64 },
    /// Answered with nothing. Once mpiexec has gone, its broker refuses it.
    Ping,
}

impl Forwarding {
    /// Input has a service of its own, as reading it may block.
    pub fn input_service(&self) -> String {
        format!("{}-input", self.service)
    }

    pub fn ask(&self, broker: Broker, request: &Request) -> Result<Future> {
        broker.call_raw(&self.topic_of(request), self.broker, &postcard::to_stdvec(request)?)
    }

    /// Like [`Self::ask`], for a request that is to have no answer.
    pub fn post(&self, broker: Broker, request: &Request) -> Result<()> {
        broker.post(&self.topic_of(request), self.broker, &postcard::to_stdvec(request)?)
    }

    /// Like [`Self::ask`], for a shell's thread.
    pub fn send(&self, spare: &SpareBroker, request: &Request) -> Result<()> {
        spare.send(&self.topic_of(request), self.broker, &postcard::to_stdvec(request)?)
    }

    fn topic_of(&self, request: &Request) -> String {
        match request {
            Request::Input => format!("{}.ask", self.input_service()),
            Request::Output(_) | Request::File { .. } | Request::Ping => {
                format!("{}.ask", self.service)
            }
        }
    }
}

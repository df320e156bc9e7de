//! The launcher's end of the ranks' output: a thread for each node, which reads no faster than it writes.

use std::io::BufReader;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::{Error, Result};
use flux_pmix_inspect::framing;

use crate::launch::output_writer::OutputWriter;

/// The writer that all nodes' threads share. `None` once a write has failed, after which output is dropped.
#[derive(Clone)]
pub struct SharedWriter(Arc<Mutex<Option<OutputWriter>>>);

pub enum Outcome {
    Failed(Error),
    /// All that the node has sent has been dealt with.
    Drained,
}

impl SharedWriter {
    pub fn new(writer: OutputWriter) -> Self {
        Self(Arc::new(Mutex::new(Some(writer))))
    }

    pub fn copy_from(
        &self,
        node: UnixStream,
        report: impl Fn(Outcome) + Send + 'static,
    ) -> Result<()> {
        let (Self(shared), mut node) = (self.clone(), BufReader::new(node));
        thread::Builder::new().spawn(move || {
            while let Ok(frame) = framing::read(&mut node) {
                let mut writer = shared.lock().unwrap_or_else(PoisonError::into_inner);
                if let Some(Err(error)) = writer.as_mut().map(|writer| writer.write(&frame)) {
                    *writer = None;
                    report(Outcome::Failed(error));
                }
            }
            report(Outcome::Drained);
        })?;
        Ok(())
    }
}

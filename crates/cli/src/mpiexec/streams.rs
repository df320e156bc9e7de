//! mpiexec's end of the ranks' streams under Flux: two services, each with a thread that may block.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::thread;

use anyhow::{Context, Error, Result};
use flux_pmix_flux::api::{Broker, SpareBroker};
use flux_pmix_flux::formats::forwarding::{Forwarding, Request};
use flux_pmix_flux::transfer::preload::Preload;

use crate::launch::inherited::Input;
use crate::launch::output_writer::OutputWriter;

/// The most that one answer holds of the input or of a file. Above 128 KiB, malloc maps new pages for
/// each copy that the brokers make.
const PIECE: usize = 120 << 10;

pub struct Streams(Forwarding);

/// Starts the services. `on_failure` is called when a write or a request fails. After a failed write,
/// output is dropped.
pub fn serve(
    forwarding: &Forwarding,
    writer: OutputWriter,
    files: Vec<Preload>,
    on_failure: impl Fn(Broker, Error) + Clone + Send + 'static,
) -> Result<Streams> {
    let (mut writer, on_failed_write) = (Some(writer), on_failure.clone());
    answer_all(&forwarding.service, on_failure.clone(), move |broker, request| match request {
        Request::Output(frames) => {
            if let Some(Err(error)) = writer
                .as_mut()
                .map(|writer| frames.iter().try_for_each(|frame| writer.write(frame)))
            {
                writer = None;
                on_failed_write(broker, error);
            }
            Ok(Vec::new())
        }
        Request::File { index, offset } => {
            let source = &files
                .get(index)
                .context("a shell asks for a file that is not to be preloaded")?
                .source;
            read_piece(|piece| Ok(File::open(source)?.read_at(piece, offset)?))
                .with_context(|| format!("cannot read {}", source.display()))
        }
        Request::Input | Request::Ping => Ok(Vec::new()),
    })?;
    if forwarding.stdin.is_some() {
        let mut input = Input::default();
        answer_all(&forwarding.input_service(), on_failure, move |_, _| {
            read_piece(|piece| input.read(piece))
        })?;
    }
    Ok(Streams(forwarding.clone()))
}

fn read_piece(read: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let mut piece = vec![0; PIECE];
    let length = read(&mut piece)?;
    piece.truncate(length);
    Ok(piece)
}

fn answer_all(
    service: &str,
    on_failure: impl Fn(Broker, Error) + Send + 'static,
    mut answer: impl FnMut(Broker, Request) -> Result<Vec<u8>> + Send + 'static,
) -> Result<()> {
    let spare = SpareBroker::open(Some(service))?;
    thread::Builder::new().spawn(move || {
        let broker = spare.into_broker();
        while let Ok(request) = broker.next_request() {
            // Flux also tells a service of each client that has gone, in a request without a payload.
            let Ok(payload) = request.request().payload() else { continue };
            let answered = postcard::from_bytes(payload)
                .context("a shell has another version of flux-pmix")
                .and_then(|asked| answer(broker, asked));
            let bytes = answered.unwrap_or_else(|error| {
                on_failure(broker, error);
                Vec::new()
            });
            // A shell that has gone needs no answer.
            let _ = request.respond_raw(&bytes);
        }
    })?;
    Ok(())
}

impl Streams {
    /// Waits until all output that has arrived has been written.
    pub fn flush(&self, broker: Broker) -> Result<()> {
        self.0.ask(broker, &Request::Ping)?.bytes().map(drop)
    }
}

//! Carries the ranks' streams to and from the mpiexec that has started the job, and not through the KVS.
//!
//! A thread for each stream puts what it reads in the outbox, and waits while that is full. One more
//! sends the outbox to mpiexec, and waits until that has written it. So a slow reader holds the ranks
//! up, and never the shell's reactor.

use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use flux_pmix_core::job::{Rank, Stream};
use flux_pmix_flux::api::{Broker, SpareBroker};
use flux_pmix_flux::formats::forwarding::{Forwarding, Request};
use flux_pmix_flux::transfer::output::{self, Frame};
use flux_pmix_flux::transfer::preload::Preload;
use flux_pmix_server::rank::limits::without_file_size_limit;
use flux_pmix_server::rank::redirection::{Ends, OutputEnds, Redirection, Taken, spawn_copier};

/// About how many bytes of output may be in flight from all of a job's nodes together, and the cap on
/// one node's share.
const IN_FLIGHT: usize = 32 << 20;
const LARGEST_BATCH: usize = 512 << 10;

/// How many bytes the outbox may hold while writers do not wait for room, as in a job that is being
/// ended. Further output is dropped.
const MAX_BUFFERED: usize = 16 << 20;

/// How many pieces of input are on their way while the rank reads.
const INPUT_AHEAD: usize = 4;

/// How long an exiting shell waits for mpiexec to write the output. It then sends the rest without
/// waiting for an answer.
const FINAL_FLUSH_LIMIT: Duration = Duration::from_secs(1);

pub struct Forwarder {
    forwarding: Forwarding,
    outbox: Arc<Outbox>,
}

struct Outbox {
    contents: Mutex<Contents>,
    /// `filled` wakes the sending thread, and `sent` wakes the threads that wait for it.
    filled: Condvar,
    sent: Condvar,
    capacity: usize,
}

#[derive(Default)]
struct Contents {
    frames: Vec<Frame>,
    size: usize,
    /// How many frames have ever been added, and how many of those mpiexec has written.
    added: u64,
    written: u64,
    /// The job is being ended. Nothing may then wait for mpiexec, which may be gone.
    is_ending: bool,
}

impl Outbox {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_when(&self, is_ready: impl Fn(&Contents) -> bool) -> MutexGuard<'_, Contents> {
        let waits = |contents: &mut Contents| !(contents.is_ending || is_ready(contents));
        self.sent.wait_while(self.lock(), waits).unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, mut contents: MutexGuard<Contents>, frame: Frame) {
        if contents.size < MAX_BUFFERED {
            (contents.size, contents.added) =
                (contents.size + frame.bytes.len(), contents.added + 1);
            contents.frames.push(frame);
            self.filled.notify_one();
        }
    }

    fn keep_sending(&self, spare: &SpareBroker, forwarding: &Forwarding) {
        loop {
            let filled = self.filled.wait_while(self.lock(), |contents| contents.frames.is_empty());
            let mut contents = filled.unwrap_or_else(PoisonError::into_inner);
            let (batch, added) =
                (Request::Output(std::mem::take(&mut contents.frames)), contents.added);
            contents.size = 0;
            drop(contents);
            self.sent.notify_all();
            // This fails only if mpiexec is gone, and then the job is being cancelled.
            let _ = forwarding.send(spare, &batch).and_then(|()| spare.next_response());
            self.lock().written = added;
            self.sent.notify_all();
        }
    }
}

impl Forwarder {
    pub fn start(forwarding: Forwarding, nodes: u32) -> Result<Self> {
        let capacity = (IN_FLIGHT / nodes.max(1) as usize).clamp(1, LARGEST_BATCH);
        let (filled, sent) = (Condvar::new(), Condvar::new());
        let outbox = Arc::new(Outbox { contents: Mutex::default(), filled, sent, capacity });
        let (spare, shared, address) =
            (SpareBroker::open(None)?, outbox.clone(), forwarding.clone());
        spawn_copier(move || shared.keep_sending(&spare, &address))?;
        Ok(Self { forwarding, outbox })
    }

    /// Which streams of a rank of the host's job go through mpiexec, and not through Flux.
    pub fn streams_of(&self, rank: Rank) -> Taken {
        if self.forwarding.stdin == Some(rank) { Taken::OutputAndInput } else { Taken::Output }
    }

    /// Starts the threads that copy a process's streams, with its output labelled as that of `rank`.
    /// Flux learns of the process's end only once that output has been written.
    fn attach(&self, rank: Rank, Ends { stdout, stderr, stdin }: Ends) -> Result<()> {
        for (OutputEnds { reader, of_flux }, stream) in
            [(stdout, Stream::Stdout), (stderr, Stream::Stderr)]
        {
            let (outbox, is_raw) = (self.outbox.clone(), self.forwarding.is_raw);
            spawn_copier(move || {
                let mut last = 0;
                output::pump(reader, is_raw, |bytes| {
                    let contents = outbox.lock_when(|contents| contents.size < outbox.capacity);
                    last = contents.added + 1;
                    outbox.add(contents, Frame { rank, stream, bytes });
                });
                drop(outbox.lock_when(|contents| contents.written >= last.min(contents.added)));
                drop(of_flux);
            })?;
        }
        let Some(stdin) = stdin else { return Ok(()) };
        let (spare, forwarding) = (SpareBroker::open(None)?, self.forwarding.clone());
        // The copy fails if the rank closes its input, and mpiexec's input is then read no further.
        spawn_copier(move || _ = copy_input(&spare, &forwarding, stdin))
    }

    /// Queues output that a rank has sent through PMIx. It never blocks.
    pub fn write(&self, rank: Rank, stream: Stream, bytes: &[u8]) {
        self.outbox
            .add(self.outbox.lock(), Frame { rank, stream, bytes: Bytes::copy_from_slice(bytes) });
    }

    /// Call this when the job is being ended, so that a stalled reader of mpiexec's output cannot delay that.
    pub fn stop_blocking(&self) {
        self.outbox.lock().is_ending = true;
        self.outbox.sent.notify_all();
    }

    pub fn finish(&self, broker: Broker) -> Result<()> {
        let is_unsent = |contents: &mut Contents| contents.written < contents.added;
        let waited =
            self.outbox.sent.wait_timeout_while(self.outbox.lock(), FINAL_FLUSH_LIMIT, is_unsent);
        let rest = std::mem::take(&mut waited.unwrap_or_else(PoisonError::into_inner).0.frames);
        if rest.is_empty() {
            return Ok(());
        }
        self.forwarding.post(broker, &Request::Output(rest))
    }
}

/// Serves the streams of a rank that has been started, through Flux if the job has no `forwarder`.
pub fn connect(
    forwarder: Option<&Forwarder>,
    rank: Rank,
    redirection: Option<Redirection>,
) -> Result<()> {
    match (redirection.map(Redirection::receive).transpose()?.flatten(), forwarder) {
        (Some(ends), Some(forwarder)) => forwarder.attach(rank, ends),
        (Some(ends), None) => ends.copy_to_flux(),
        (None, _) => Ok(()),
    }
}

fn copy_input(spare: &SpareBroker, forwarding: &Forwarding, mut stdin: File) -> Result<()> {
    let ask = || forwarding.send(spare, &Request::Input);
    (0..INPUT_AHEAD).try_for_each(|_| ask())?;
    loop {
        let piece = spare.next_response()?;
        if piece.answer()?.is_empty() {
            return Ok(());
        }
        ask()?;
        stdin.write_all(piece.answer()?)?;
    }
}

/// Fetches the files of `--preload-files` from mpiexec. It blocks, so call it before the tasks run.
pub fn install_files(broker: Broker, forwarding: &Forwarding, files: &[Preload]) -> Result<()> {
    let remote =
        |index| RemoteFile { broker, forwarding, index, offset: 0, piece: io::Cursor::default() };
    without_file_size_limit(|| {
        files.iter().enumerate().try_for_each(|(index, file)| file.install(remote(index)))
    })
}

struct RemoteFile<'a> {
    broker: Broker,
    forwarding: &'a Forwarding,
    index: usize,
    offset: u64,
    piece: io::Cursor<Vec<u8>>,
}

impl Read for RemoteFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            let request = Request::File { index: self.index, offset: self.offset };
            let answer = self.forwarding.ask(self.broker, &request);
            let piece =
                answer.and_then(|answer| Ok(answer.bytes()?.to_vec())).map_err(io::Error::other)?;
            self.offset += piece.len() as u64;
            self.piece = io::Cursor::new(piece);
        }
        self.piece.read(buffer)
    }
}

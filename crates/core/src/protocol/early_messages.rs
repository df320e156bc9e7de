//! The messages that come for a job before its local ranks have been started.
//!
//! A child's other nodes may start it before this node hears of it. So a message may also be for a job
//! that this node does not know yet, or will never know. The memory for such messages is limited.

use std::collections::BTreeMap;

use super::engine::wire::Envelope;
use crate::notation::IdSet;

/// The limit on the messages kept for all the jobs that this node has not been told to start.
const MAX_BYTES_OF_UNKNOWN_JOBS: usize = 64 << 20;

/// Jobs are told apart by the indexes of their namespaces.
#[derive(Default)]
pub struct EarlyMessages {
    jobs: BTreeMap<u16, Kept>,
    /// The jobs whose messages have been dropped, and which therefore cannot run here.
    dropped: IdSet,
}

#[derive(Default)]
struct Kept {
    envelopes: Vec<Envelope>,
    bytes: usize,
}

impl EarlyMessages {
    /// Keeps a message. If that exceeds the limit, drops all messages of the unknown job that holds the
    /// most bytes, and returns that job.
    pub fn keep(
        &mut self,
        envelope: Envelope,
        job: u16,
        is_known: impl Fn(u16) -> bool,
    ) -> Option<u16> {
        if self.dropped.contains(job.into()) {
            return None;
        }
        let kept = self.jobs.entry(job).or_default();
        kept.bytes += size_of::<Envelope>() + envelope.whole.len();
        kept.envelopes.push(envelope);

        let unknown = self.jobs.iter().filter(|&(&job, _)| !is_known(job));
        if unknown.clone().map(|(_, kept)| kept.bytes).sum::<usize>() <= MAX_BYTES_OF_UNKNOWN_JOBS {
            return None;
        }
        let (&largest, _) = unknown.max_by_key(|(_, kept)| kept.bytes)?;
        self.jobs.remove(&largest);
        self.dropped.insert(largest.into());
        Some(largest)
    }

    /// Takes a job's messages in the order of their arrival. `None` if they have been dropped.
    pub fn take(&mut self, job: u16) -> Option<Vec<Envelope>> {
        let envelopes = self.jobs.remove(&job).unwrap_or_default().envelopes;
        let is_whole = !self.dropped.contains(job.into());
        self.dropped.remove(job.into());
        is_whole.then_some(envelopes)
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::job::Address;
    use crate::protocol::engine::wire::{Feature, VERSION};

    fn of_one_mib() -> Envelope {
        let sender = Address { job: 1, node: 0 };
        let header = (VERSION, (sender, 0_u16), 0_u16, 0_u8, false, Feature::Modex as u8);
        let mut bytes = postcard::to_stdvec(&header).unwrap();
        bytes.resize(1 << 20, 0);
        Envelope::open(&Bytes::from(bytes)).unwrap()
    }

    #[test]
    fn only_a_job_that_is_unknown_and_has_most_loses_its_messages() {
        let (mut early, is_known) = (EarlyMessages::default(), |job| job == 0);
        let jobs = [[0; 100], [7; 100]].concat().into_iter().chain([8]);
        let dropped: Vec<_> =
            jobs.filter_map(|job| early.keep(of_one_mib(), job, is_known)).collect();
        assert_eq!(dropped, [7]);
        assert_eq!(
            [0, 7, 8].map(|job| early.take(job).map(|all| all.len())),
            [Some(100), None, Some(1)]
        );
        assert!(early.is_empty());
    }
}

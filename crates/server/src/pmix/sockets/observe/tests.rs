//! The observer against what real clients have sent, as recorded by scripts/capture-requests.

use flux_pmix_core::exchange::Stage;
use flux_pmix_core::job::Rank;

use super::*;
use requests::HEADER_BYTES;

const CAPTURES: [(Version, &str); 4] = [
    ((4, 2, 2), include_str!("requests-4.2.2.hex")),
    ((5, 0, 8), include_str!("requests-5.0.8.hex")),
    ((5, 0, 8), include_str!("requests-5.0.8-debug.hex")),
    ((6, 1, 0), include_str!("requests-6.1.0.hex")),
];

/// A rank that replays a capture on the descriptor of its own number.
struct Client {
    descriptor: RawFd,
    proc: Proc,
    requests: std::vec::IntoIter<Vec<u8>>,
    last: Vec<u8>,
}

impl Client {
    fn connect(observer: &mut Observer, capture: &str, rank: Rank) -> Self {
        let byte = |line: &str, at| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
        let lines = capture
            .lines()
            .map(|line| (0..line.len()).step_by(2).map(|at| byte(line, at)).collect());
        let mut requests = lines.collect::<Vec<Vec<u8>>>().into_iter();
        let mut greeting = requests.next().unwrap().split_off(HEADER_BYTES);
        let job = requests::greeting(&greeting).unwrap().proc.job;
        let name = format!("{job}\0");
        let at = memchr::memmem::find(&greeting, name.as_bytes()).unwrap() + name.len();
        greeting[at..at + 4].copy_from_slice(&rank.to_be_bytes());
        let (descriptor, proc) = (rank as RawFd, Proc { job, rank });
        observer.accepted(descriptor);
        observer.greeted(descriptor, &mut greeting);
        observer.can_park(descriptor);
        observer.check(Reported::Connect(proc));
        Self { descriptor, proc, requests, last: Vec::new() }
    }

    /// Sends requests up to the next that makes it wait, each body in pieces of `piece` bytes.
    fn next_wait(&mut self, observer: &mut Observer, piece: usize) -> Option<Awaited> {
        for request in self.requests.by_ref() {
            let (header, body) = request.split_at(HEADER_BYTES);
            for bytes in [header].into_iter().chain(body.chunks(piece)) {
                observer.received(self.descriptor, bytes);
            }
            self.last = request;
            if let Some(wait) =
                observer.waits(self.proc.job).into_iter().find(|wait| wait.rank == self.proc.rank)
            {
                return Some(wait.what);
            }
        }
        None
    }

    fn get_answer(&self, observer: &mut Observer) {
        observer.answered(self.descriptor, &self.last[..HEADER_BYTES], &mut []);
    }

    fn run_to_finalize(&mut self, observer: &mut Observer) {
        while self.next_wait(observer, usize::MAX).is_some() {
            self.get_answer(observer);
        }
    }
}

fn described(awaited: &Awaited, own: Proc) -> String {
    let members = |what: &Collective| what.members.ranks_of(own.job, 9);
    match awaited {
        Awaited::Stage(stage, what) => format!("{stage:?} of {}", members(what)),
        Awaited::Collective(what) => format!("{:?} of {}", what.kind, members(what)),
        Awaited::Get(target) => format!("Get from {}", target.rank),
    }
}

#[test]
fn every_wait_is_read_from_every_series_however_its_bytes_arrive() {
    for ((version, capture), piece) in
        CAPTURES.into_iter().flat_map(|each| [(each, 1), (each, 4096)])
    {
        let mut observer = Observer::new(true, false);
        let mut client = Client::connect(&mut observer, capture, 0);
        assert_eq!(observer.client_versions(), [version]);
        let mut seen = Vec::new();
        while let Some(awaited) = client.next_wait(&mut observer, piece) {
            seen.push(described(&awaited, client.proc));
            client.get_answer(&mut observer);
            assert!(observer.waits(client.proc.job).is_empty());
        }
        let expected = [
            "StartUp of 0-8",
            "Get from 1",
            "Fence of 0-1",
            "Connect of 0-1",
            "Disconnect of 0-1",
            "Group(\"pair\") of 0-1",
            "Finalize of 0-8",
        ];
        assert_eq!(seen, expected, "{version:?}");
        observer.check(Reported::Finalize(client.proc));
        assert!(observer.is_observing() && !observer.closed_by_client(0));
        assert!(
            observer.take_actions().iter().all(|action| matches!(action, Action::ReportWaiting(_)))
        );
    }
}

#[test]
fn a_rank_that_dies_in_a_fence_is_hidden_from_libpmix_unless_the_job_goes_on() {
    for ((_, capture), tolerant) in
        CAPTURES.into_iter().flat_map(|each| [(each, false), (each, true)])
    {
        let mut observer = Observer::new(true, tolerant);
        let mut client = Client::connect(&mut observer, capture, 0);
        let awaited = client.next_wait(&mut observer, 4096);
        assert!(matches!(awaited, Some(Awaited::Stage(Stage::StartUp, _))));
        assert_eq!(observer.take_actions(), [Action::ReportWaiting(client.proc.job)]);
        assert_eq!(observer.closed_by_client(0), !tolerant);
        let last = if tolerant { Action::Deregister(client.proc) } else { Action::Park(0) };
        assert_eq!(
            observer.take_actions(),
            [Action::ReportDropped(client.proc, Some(Kind::Fence)), last]
        );
    }
}

#[test]
fn a_finalized_rank_is_hidden_only_while_another_waits_for_it() {
    for (_, capture) in CAPTURES {
        let mut observer = Observer::new(true, false);
        Client::connect(&mut observer, capture, 0).run_to_finalize(&mut observer);
        let mut other = Client::connect(&mut observer, capture, 1);
        other.next_wait(&mut observer, 4096);
        observer.take_actions();
        assert!(observer.closed_by_client(0));
        other.get_answer(&mut observer);
        assert_eq!(observer.take_actions(), [Action::Park(0), Action::Unpark(0)]);
        assert!(!observer.closed_by_client(0));
    }
}

#[test]
fn the_first_upcall_that_went_unseen_ends_the_observing_with_one_warning() {
    let (_, capture) = CAPTURES[1];
    for kind in 0..3 {
        let mut observer = Observer::new(true, false);
        let Client { proc, .. } = Client::connect(&mut observer, capture, 0);
        let all = whole(proc.job);
        let unseen =
            [Reported::Fence(&all), Reported::Connect(proc), Reported::Finalize(proc)][kind];
        observer.check(unseen);
        observer.check(unseen);
        assert!(matches!(observer.take_actions()[..], [Action::WarnOfMismatch(_)]));
        assert!(!observer.is_observing() && !observer.closed_by_client(0));
    }
}

#[test]
fn the_dead_ranks_of_a_spawned_job_are_hidden_only_until_that_has_ended() {
    let mut observer = Observer::new(true, false);
    let client = Client::connect(&mut observer, CAPTURES[1].1, 0);
    assert!(observer.closed_by_client(0));
    observer.take_actions();
    observer.job_ended(client.proc.job);
    assert_eq!(observer.take_actions(), [Action::Unpark(0)]);
    assert!(!observer.closed_by_client(0));
}

fn whole(job: Namespace) -> Members {
    let mut members = Members::default();
    members.add(job, None);
    members
}

#[test]
fn the_upcall_of_a_fence_needs_a_new_request_from_each_member() {
    for (requests, upcalls, is_sound) in [(3, 1, true), (2, 1, false), (3, 2, false)] {
        let mut observer = Observer::new(true, false);
        let mut clients = [0, 1, 2].map(|rank| Client::connect(&mut observer, CAPTURES[1].1, rank));
        for client in &mut clients[..requests] {
            client.next_wait(&mut observer, 4096);
        }
        (0..upcalls).for_each(|_| observer.check(Reported::Fence(&whole(clients[0].proc.job))));
        assert_eq!(observer.is_observing(), is_sound, "{requests} requests, {upcalls} upcalls");
    }
}

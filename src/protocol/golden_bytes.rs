//! The bytes of every message. If this test fails after a release, raise `wire::VERSION` too.

use std::fmt::{Debug, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::collective::CollectiveMessage;
use super::engine::context::JobState;
use super::engine::gather::{Ask, Partial, Round};
use super::engine::wire::{Envelope, Header, Message};
use super::events::EventMessage;
use super::health::samples as health_samples;
use super::jobs::JobsMessage;
use super::modex::ModexMessage;
use super::publish::{PublishMessage, sample_stored};
use super::query::QueryMessage;
use crate::job::publish::{Lookup, NameRequest, Scope};
use crate::job::query::ProcInfo;
use crate::job::{
    Address, BrokerRank, Ending, Event, Failure, IdSet, JobMap, Layout, Namespace, Proc, Refusal,
};

const NODE: Address = Address { job: 7, node: 3 };
const JOB: Namespace = Namespace { home: NODE, index: 1 };
const PROC: Proc = Proc { job: JOB, rank: 9 };

/// A line for each message: its name and its bytes. Each must also read back as it was.
fn lines<M: Message + Clone + Debug + PartialEq>(messages: impl IntoIterator<Item = M>) -> String {
    let mut text = String::new();
    for message in messages {
        let bytes = Header { from: NODE, series: 5, relay: false }.encode(message.clone()).unwrap();
        assert_eq!(Envelope::open(&bytes).unwrap().read::<M>().unwrap(), message);
        let name = format!("{message:?}");
        writeln!(text, "{:?}.{} {bytes:x}", M::FEATURE, name.split(' ').next().unwrap()).unwrap();
    }
    text
}

fn collective_and_modex() -> String {
    use CollectiveMessage::*;
    let (key, data) = (300, Bytes::from("data"));
    lines([
        Up { key, round: 1, view: 2, data: data.clone() },
        Down { key, round: 1, next_round: 2, context: 3, data: data.clone() },
        Retract { key },
        Retracted { key, view: 2 },
        WasItCompleted { key, round: 1 },
    ]) + &lines([
        ModexMessage::Get {
            ticket: 1,
            rank: 2,
            key: Some("k".into()),
            timeout: Some(Duration::from_secs(3)),
        },
        ModexMessage::Data { ticket: 1, data },
        ModexMessage::NotFound { ticket: 1 },
    ])
}

fn publish() -> String {
    use PublishMessage::*;
    let lookup = Lookup {
        asker: PROC,
        keys: vec!["k".into()],
        scope: Scope::User,
        wait_for: 1,
        timeout: None,
    };
    let stored = sample_stored(PROC);
    lines([
        Request { ticket: 1, request: NameRequest::Publish(vec![stored.name.clone()]) },
        Request {
            ticket: 1,
            request: NameRequest::Unpublish { publisher: PROC, keys: Vec::new() },
        },
        Answer { ticket: 1, found: Err(Refusal::Unreachable) },
        RankExited { proc: PROC },
        RemoteLookup { search: 1, lookup, broker: BrokerRank(2), publisher: Some(PROC) },
        RemoteNames { search: 1, found: vec![stored] },
        Unread { names: Vec::new() },
    ])
}

fn jobs() -> String {
    use JobsMessage::*;
    let (layout, hosts) = (Layout::even(1, 2).unwrap(), vec!["h".into()]);
    let map = Arc::new(JobMap {
        id: 8,
        name: JOB,
        layout,
        nodes: IdSet::one(4),
        hosts,
        fault_tolerant: true,
    });
    let state = JobState {
        map,
        series: 5,
        dead: IdSet::one(1),
        over: false,
        failure: Some(Failure { status: 2, note: "n".into() }),
    };
    lines([
        Subscribe { job: JOB },
        Locate { job: JOB },
        State { job: JOB, state: None },
        ReserveName { ticket: 1, port: Some("p".into()) },
        NameReserved { ticket: 1, name: Some(JOB) },
        ChildLaunched { state, spawner: NODE },
        ChildStarted { name: JOB, size: 2 },
        ChildEnded { name: JOB },
    ])
}

fn events_health_and_query() -> String {
    let round = Round { asker: NODE, number: 1, round: 2 };
    let ask = Ask {
        round,
        brokers: IdSet::below(4),
        limit: Duration::from_secs(5),
        margin: Duration::from_secs(1),
    };
    let row = ProcInfo {
        proc: PROC,
        host: "h".into(),
        program: "p".into(),
        pid: 1,
        connected: true,
        ending: Some(Ending::Code(2)),
    };
    let partial =
        Partial { round, answered: IdSet::one(1), silent: IdSet::one(2), answer: vec![row] };
    lines([EventMessage::Event {
        event: Event { code: -1, source: PROC, range: 3, attributes: "a".into() },
    }]) + &lines(health_samples(ask.clone()))
        + &lines([QueryMessage::AskProcTable { ask }, QueryMessage::ProcTable { partial }])
}

#[test]
fn every_message_keeps_its_bytes() {
    let actual = [collective_and_modex(), events_health_and_query(), publish(), jobs()].concat();
    assert!(actual == include_str!("golden_bytes.txt"), "the bytes are now:\n{actual}");
}

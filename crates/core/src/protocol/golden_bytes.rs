//! The bytes of every message. If this test fails after a release, raise `wire::VERSION` too.

use std::fmt::{Debug, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::allocation::inspect::InspectMessage;
use super::allocation::names::{NameAnswer, NamesMessage, sample_stored};
use super::engine::wire::{Envelope, Header, Message};
use super::engine::{Ask, JobState, Partial, Round};
use super::job::collective::{Ahead, CollectiveMessage};
use super::job::events::EventMessage;
use super::job::health::samples as health_samples;
use super::job::modex::ModexMessage;
use super::job::query::QueryMessage;
use super::job::signals::SignalMessage;
use super::messages::*;
use crate::inspection::*;
use crate::job::*;
use crate::notation::*;
use crate::requests::*;

const NODE: Endpoint = Endpoint { job: JobKey { id: 7, index: 2 }, node: 3 };
const JOB: Namespace = Namespace { home: Address { job: 7, node: 3 }, index: 1 };
const PROC: Proc = Proc { job: JOB, rank: 9 };

/// A line for each message: its name and its bytes. Each must also read back as it was.
fn lines<M: Message + Clone + Debug + PartialEq>(messages: impl IntoIterator<Item = M>) -> String {
    let mut text = String::new();
    for message in messages {
        let bytes =
            Header { from: NODE, to: 4, series: 5, relay: false }.encode(message.clone()).unwrap();
        assert_eq!(Envelope::open(&bytes).unwrap().read::<M>().unwrap(), message);
        let name = format!("{message:?}");
        writeln!(text, "{:?}.{} {bytes:x}", M::FEATURE, name.split(' ').next().unwrap()).unwrap();
    }
    text
}

fn collective_and_modex() -> String {
    use CollectiveMessage::*;
    let (key, data) = (300, Bytes::from("data"));
    let ahead = Ahead { source: Endpoint::home(PROC.job.home), length: 4 };
    lines([
        Up { key, stamp: 1, after: 0, view: 2, all_store: true, ahead: None, data: data.clone() },
        Down {
            key,
            stamp: 1,
            context: 3,
            all_store: false,
            ahead: Some(ahead),
            data: data.clone(),
        },
        Completed { key, stamp: 1 },
        Forget { key, stamp: 1 },
        Retract { key },
        Retracted { key, view: 2 },
        WasItCompleted { key, stamp: 1 },
        PieceOfUp { key, stamp: 1, offset: 2, data: data.clone() },
        PieceOfDown { key, stamp: 1, offset: 2, data: data.clone() },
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
    use NamesMessage::*;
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
        RankExited { proc: PROC },
        RemoteLookup { search: 1, lookup, broker: BrokerRank(2), publisher: Some(PROC) },
        RemoteNames { search: 1, found: vec![stored] },
        Unread { names: Vec::new() },
        NamesChanged {},
    ]) + &lines([NameAnswer::Answer { ticket: 1, found: Err(Refusal::Unreachable) }])
}

fn jobs(ask: Ask) -> String {
    let (layout, hosts) = (Layout::even(1, 2).unwrap(), vec!["h".into()]);
    let map = Arc::new(JobMap {
        id: 8,
        name: JOB,
        layout,
        nodes: IdSet::one(4),
        hosts,
        fault_tolerant: true,
    });
    let mut mapping = Mapping {
        hosts: crate::placement::hostfile::read_list("h:2", None).unwrap(),
        ..Mapping::default()
    };
    mapping
        .read_map_by("ppr:2:numa:PE=3")
        .and(mapping.read_rank_by("node"))
        .and(mapping.read_bind_to("core"))
        .unwrap();
    let (failure, spawner) = (Failure { status: 2, note: "n".into() }, NODE.address());
    let (ranks, argv, pset) = (IdSet::below(2), vec!["a".into()], Some("s".into()));
    let app =
        App { ranks, argv, cwd: "/".into(), mapping: mapping.clone(), pset, ..App::default() };
    let output = OutputOwner { node: spawner, rank: 1 };
    let origin = Origin { name: JOB, parent: PROC, spawner, output, library: Some("l".into()) };
    let child = Box::new(Child { origin, apps: vec![app] });
    let (answered, answer) = (IdSet::one(1), StartReport { failed: true });
    let partial = Partial { round: ask.round, answered, silent: IdSet::default(), answer };
    let state = JobState {
        map: map.clone(),
        endings: [(Ending::Signal(9), IdSet::one(1))].into(),
        series: 5,
        dead: IdSet::one(1),
        over: false,
        failure: Some(failure.clone()),
    };
    lines([
        AllocationMessage::ReserveName { ticket: 1, port: Some("p".into()) },
        AllocationMessage::ChildLaunched { state },
        AllocationMessage::ChildEnded { name: JOB, has_run: true, failure: None },
        AllocationMessage::JobEnd { name: JOB, failure: None },
        AllocationMessage::Locate { job: JOB },
        AllocationMessage::AskFamily { ticket: 1 },
        AllocationMessage::FindCores { name: JOB, programs: vec![(2, mapping)] },
        AllocationMessage::ReturnCores { name: JOB, ranks: Some(IdSet::one(1)) },
        AllocationMessage::StartChild { child, map: map.clone(), signature: "s".into() },
        AllocationMessage::Release {},
    ]) + &lines([
        ChildrenMessage::NameReserved { ticket: 1, name: Some(JOB) },
        ChildrenMessage::CoresReserved { map: map.clone() },
        ChildrenMessage::NoCores { name: JOB, cause: "c".into(), blocker: Blocker::Ranks },
        ChildrenMessage::Started { map: map.clone() },
        ChildrenMessage::Ended { name: JOB, failure: None },
    ]) + &lines([
        LifecycleMessage::AskStarted { ask },
        LifecycleMessage::Started { partial },
        LifecycleMessage::Kill { failure, abandoned: true },
        LifecycleMessage::NodeLost { broker: BrokerRank(2) },
        LifecycleMessage::Ended { failure: None },
    ]) + &lines([
        RemoteJobsMessage::Subscribe { job: JOB },
        RemoteJobsMessage::State { job: JOB, state: None },
        RemoteJobsMessage::Gone { job: JOB },
        RemoteJobsMessage::Unsubscribe {},
        RemoteJobsMessage::Family { ticket: 1, maps: vec![map] },
    ])
}

fn events_health_and_query(ask: Ask) -> String {
    let round = ask.round;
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
        id: 6,
        event: Event { code: -1, source: PROC, range: 3, attributes: "a".into() },
    }]) + &lines(health_samples(ask.clone()))
        + &lines([QueryMessage::AskProcTable { ask }, QueryMessage::ProcTable { partial }])
}

fn commands(ask: Ask) -> String {
    let (mut answer, ranks) = (Findings::default(), IdSet::one(1));
    let group = RankGroup { ranks, pids: [(1, 2)].into(), ..RankGroup::default() };
    answer.add(JOB, Finding::Stack(vec![Frame::named("f")]), group);
    let partial =
        Partial { round: ask.round, answered: IdSet::one(1), silent: IdSet::one(2), answer };
    let command = Command::Stacks(StackOptions::default());
    let (answered, silent) = (IdSet::one(1), IdSet::default());
    let signalled = Partial { round: ask.round, answered, silent, answer: () };
    lines([
        SignalMessage::Signal { ask: ask.clone(), ranks: IdSet::one(1), signal: 9 },
        SignalMessage::Signalled { partial: signalled },
    ]) + &lines([
        InspectMessage::AskCommand { ask, command },
        InspectMessage::Findings { partial },
        InspectMessage::Left {},
    ])
}

#[test]
fn every_message_keeps_its_bytes() {
    let ask = Ask {
        round: Round { asker: NODE, number: 1, round: 2 },
        brokers: IdSet::below(4),
        limit: Duration::from_secs(5),
        margin: Duration::from_secs(1),
    };
    let actual = [
        collective_and_modex(),
        events_health_and_query(ask.clone()),
        publish(),
        jobs(ask.clone()),
        commands(ask),
    ]
    .concat();
    assert!(actual == include_str!("golden_bytes.txt"), "the bytes are now:\n{actual}");
}

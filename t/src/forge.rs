//! Prints a message that asks a job's second node to start a program, as a broker could forge it.
//!
//!     forge JOB_ID FIRST_BROKER SECOND_BROKER CHILD_NUMBER SIGNATURE PROGRAM [ARG...]

use std::env;
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use flux_pmix_core::input::*;
use flux_pmix_core::job::*;
use flux_pmix_core::notation::*;
use flux_pmix_core::protocol::{Effect, Protocol};

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [id, first, second, index, signature, argv @ ..] = &arguments[..] else {
        bail!("see the top of t/src/forge.rs")
    };
    let home = Address { job: id.parse()?, node: first.parse()? };
    let parent = JobMap {
        id: home.job,
        name: Namespace::of_leader(home),
        layout: Layout::even(2, 2)?,
        nodes: [home.node, second.parse()?].into_iter().collect(),
        hosts: vec!["a".into(), "b".into()],
        fault_tolerant: false,
    };
    let origin = Origin {
        name: Namespace { home, index: index.parse()? },
        parent: Proc { job: parent.name, rank: 0 },
        spawner: home,
        output: OutputOwner { node: home, rank: 0 },
        library: None,
    };
    let map = parent.for_child(origin.name, Layout::even(1, 1)?, [NodeIndex(1)].into_iter());
    let app = App { ranks: IdSet::one(0), argv: argv.to_vec(), cwd: "/".into(), ..App::default() };
    let job = JobSpec::new(Arc::new(parent), NodeIndex(0));
    let mut protocol = Protocol::new(&NodeSpec::new(Arc::new(job), Overlay::flat(64)));
    let child = Box::new(Child { origin, apps: vec![app] });
    protocol.handle(Time::ZERO, Input::Signed(child, Arc::new(map), Ok(signature.clone())));
    let Effect::Send { message, .. } = protocol.poll_effect().context("nothing was sent")? else {
        bail!("the protocol has done something else first")
    };
    Ok(io::stdout().write_all(&message)?)
}

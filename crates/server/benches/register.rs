//! Starts the first node of a large job, which has two of its ranks, and connects one of them.
//!
//!   register RANKS REMOTE_KEYS CLIENT [ARG...]
//!
//! Prints the milliseconds that the node took to start and the kilobytes that its process has used
//! at the peak, followed by what the client prints.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use flux_pmix_core::input::*;
use flux_pmix_core::inspection::Record;
use flux_pmix_core::inspection::report::Report;
use flux_pmix_core::job::spawn::{Child, OutputOwner};
use flux_pmix_core::job::*;
use flux_pmix_core::notation::*;
use flux_pmix_server::node::{Host, Node, RankLaunch};
use flux_pmix_server::rank::cpus::own_cpus;
use serde_json::json;

const PER_NODE: u32 = 100;

/// The other nodes do not exist.
struct Alone;

impl Host for Alone {
    fn now(&self) -> Time {
        Time::ZERO
    }
    fn send(&mut self, _: Address, _: &[u8]) -> Result<()> {
        Ok(())
    }
    fn log(&mut self, _: Level, _: &str) {}
    fn output(&mut self, _: OutputOwner, _: Stream, _: &[u8]) {}
    fn report(&mut self, _: Ticket, _: &Report) {}
    fn record(&mut self, _: Record, _: &str) {}
    fn fail(&mut self, failure: Failure) {
        eprintln!("{}", failure.note);
    }
    fn engage(&mut self, _: &JobSpec) -> Result<()> {
        Ok(())
    }
    fn release(&mut self) {}
    fn sign(&self, _: &[u8]) -> Result<String> {
        bail!("no spawn here")
    }
    fn verify(&self, _: &[u8], _: &str) -> Result<()> {
        bail!("no spawn here")
    }
    fn start_rank(&mut self, _: RankLaunch) -> Result<i32> {
        bail!("no spawn here")
    }
    fn submit(&mut self, _: &JobSpec, _: Child) -> Result<bool> {
        bail!("no spawn here")
    }
    fn withdraw(&mut self, _: Namespace) -> Result<()> {
        Ok(())
    }
    fn probe(&mut self, _: Address) -> Result<()> {
        Ok(())
    }
    fn command_path(&self) -> Result<PathBuf> {
        bail!("no stacks here")
    }
    fn cancel(&mut self, _: Namespace) -> Result<()> {
        Ok(())
    }
    fn watch(&mut self, _: JobId) -> Result<()> {
        Ok(())
    }
    fn list_jobs(&mut self) -> Result<()> {
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [ranks, keys, client, rest @ ..] = &arguments[..] else { bail!("scripts/bench runs this") };
    let dir = tempfile::tempdir()?;
    let spec =
        describe(ranks.parse()?, Options::parse(&json!({ "remote-keys": keys }))?, dir.path())?;
    let began = Instant::now();
    let mut node = Node::new(spec, Box::new(|| ()), &mut Alone)?;
    // The job is registered when its last local rank has started, and no process has this id.
    node.handle(Input::Forked(Proc { job: node.job().map.name, rank: 1 }, i32::MAX), &mut Alone);
    let took = began.elapsed();

    let output =
        Command::new(client).args(rest).envs(node.launch_of(0)?.environment.set).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let status = fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let peak = peak.context("the kernel reports no peak")?;
    print!("{:.1} {peak} {}", took.as_secs_f64() * 1e3, String::from_utf8_lossy(&output.stdout));
    node.stop(&mut Alone);
    Ok(())
}

fn describe(size: u32, options: Options, dir: &Path) -> Result<NodeSpec> {
    let (full, rest) = ((size - 2) / PER_NODE, (size - 2) % PER_NODE);
    let mut blocks = vec![[0, 1, 2, 1], [1, full, PER_NODE, 1], [1 + full, 1, rest, 1]];
    blocks.retain(|block| !block.contains(&0) || block[0] == 0);
    let nodes = IdSet::below(1 + full + u32::from(rest > 0));
    let map = JobMap {
        id: 1,
        name: Namespace::of_leader(Address { job: 1, node: 0 }),
        layout: blocks.try_into()?,
        hosts: nodes.iter().map(|node| format!("node{node}")).collect(),
        nodes,
        fault_tolerant: false,
    };
    let job = JobSpec {
        apps: vec![App { ranks: map.all_ranks(), ..App::default() }],
        options,
        variables: env::var("PATH").map(|path| ("PATH".to_owned(), path)).into_iter().collect(),
        tmpdir: dir.into(),
        shm_dir: dir.into(),
        ..JobSpec::new(Arc::new(map), NodeIndex(0))
    };
    Ok(NodeSpec {
        cpus: own_cpus()?,
        // Flux has this ready. Without it, most of the time would go to looking at the machine.
        topology: env::var("TOPOLOGY").ok().map(fs::read_to_string).transpose()?,
        serves_at_once: true,
        ..NodeSpec::new(Arc::new(job), Overlay::flat(1))
    })
}

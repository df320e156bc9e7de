//! Starts the first node of a large job, which has two of its ranks, and connects one of them.
//!
//!   register RANKS REMOTE_KEYS CLIENT [ARG...]
//!
//! Prints the milliseconds that the node took to start and the kilobytes that its process has used
//! at the peak, followed by what the client prints.

use std::process::Command;
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use flux_pmix::job::binding::Binding;
use flux_pmix::job::spawn::Origin;
use flux_pmix::job::{
    Address, App, IdSet, Job, JobId, JobMap, Level, Namespace, Options, Rank, Stream,
};
use flux_pmix::node::{Host, Node, own_cpus};
use flux_pmix::protocol::Overlay;
use serde_json::json;

const PER_NODE: u32 = 100;

/// The other nodes do not exist.
struct Alone;

impl Host for Alone {
    fn send(&mut self, _: Address, _: &[u8]) -> Result<()> {
        Ok(())
    }
    fn log(&mut self, _: Level, _: &str) {}
    fn output(&mut self, _: Rank, _: Stream, _: &str) {}
    fn fail(&mut self, _: u8, note: &str) {
        eprintln!("{note}");
    }
    fn release(&mut self) {}
    fn spawn(&mut self, _: &Job, _: Origin, _: &[String]) -> Result<()> {
        bail!("no spawn here")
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
    let job = job(ranks.parse()?, Options::parse(&json!({ "remote-keys": keys }))?, dir.path())?;
    let began = Instant::now();
    let node = Node::start(job, Overlay::flat(1), Box::new(|| ()), &mut Alone)?;
    let took = began.elapsed();

    let output = Command::new(client).args(rest).envs(node.environment(0)?.set).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let status = fs::read_to_string("/proc/self/status")?;
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let peak = peak.context("the kernel reports no peak")?;
    print!("{:.1} {peak} {}", took.as_secs_f64() * 1e3, String::from_utf8_lossy(&output.stdout));
    node.stop(&mut Alone);
    Ok(())
}

fn job(size: u32, options: Options, dir: &std::path::Path) -> Result<Job> {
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
    Ok(Job {
        apps: vec![App { ranks: map.all_ranks(), ..App::default() }],
        map: Arc::new(map),
        index: 0,
        label: "1".into(),
        parent: None,
        universe_size: size,
        options,
        variables: env::var("PATH").map(|path| ("PATH".to_owned(), path)).into_iter().collect(),
        tmpdir: dir.into(),
        shm_dir: dir.into(),
        // Flux has this ready. Without it, most of the time would go to looking at the machine.
        topology: env::var("TOPOLOGY").ok().map(fs::read_to_string).transpose()?,
        binding: Binding { cpus: own_cpus()?, option: String::new() },
        oversubscribed: false,
        host_defaults: Vec::new(),
        host_keys: Vec::new(),
    })
}

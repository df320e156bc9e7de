//! Keeps two launches in one instance from choosing the same cores.
//!
//! Flux has no lock that is given up when its holder dies, so the instance's lock is the `NodeLock` of
//! broker 0's node. A launch on another node has that broker run a process that holds it. The broker
//! kills that process if the launch goes away.

use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use flux_pmix_flux::api::Broker;
use flux_pmix_flux::formats::bypass;
use flux_pmix_flux::node_lock::{self, NodeLock};
use serde_json::json;

use crate::launch::inherited::print;

/// For `rexec.exec` (RFC 42).
const FORWARD_STDOUT: u32 = 1;

/// After this time, those who wait for a lock go on without it anyway.
const LONGEST_HOLD: Duration = node_lock::PAUSE.saturating_mul(node_lock::ATTEMPTS);

pub struct PlacementLock {
    broker: Broker,
    /// Jobs that are spawned on this node take just this one.
    _of_this_node: Option<NodeLock>,
    /// The process id of the holder on broker 0.
    holder: Option<u64>,
}

impl PlacementLock {
    /// Blocks. Sharing cores is better than not running, so the launch goes on if a holder seems stuck, or
    /// if broker 0 cannot run this command.
    pub fn take(broker: Broker) -> Result<Self> {
        let _of_this_node = NodeLock::take(&bypass::lock_name(broker))?;
        let holder = if broker.rank()? == 0 { None } else { start_holder(broker).ok() };
        Ok(Self { broker, _of_this_node, holder })
    }
}

impl Drop for PlacementLock {
    fn drop(&mut self) {
        if let Some(pid) = self.holder {
            // This fails only if the holder has given up by itself.
            let _ =
                self.broker.ask("rexec.kill", 0, &json!({ "pid": pid, "signum": libc::SIGKILL }));
        }
    }
}

/// Returns the holder's process id once it has the lock.
fn start_holder(broker: Broker) -> Result<u64> {
    let argv = [env::current_exe()?, "hold-placement-lock".into()];
    let command =
        json!({ "cmdline": serde_json::to_value(argv)?, "env": {}, "opts": {}, "channels": [] });
    let request = json!({ "cmd": command, "flags": FORWARD_STDOUT, "local_flags": 0 });
    let mut answers = broker.call_for_stream("rexec.exec", 0, &request)?;
    loop {
        ensure!(answers.is_answered_within(2 * LONGEST_HOLD), "the holder does not start");
        let answer = answers.next_answer()?;
        if answer["type"] == "output" {
            return answer["pid"].as_u64().context("the holder has no process id");
        }
    }
}

/// The holder. Its broker gives it `FLUX_URI`, which is the name of that broker's lock.
pub fn hold() -> Result<()> {
    let _lock = NodeLock::take(&env::var("FLUX_URI")?)?;
    print("held\n")?;
    thread::sleep(LONGEST_HOLD);
    Ok(())
}

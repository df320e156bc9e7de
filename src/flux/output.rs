//! Log lines and ranks' output, which take another way once this shell's tasks have ended.
//!
//! From then on, writing to the job's output crashes any shell but the leader's.

use std::cell::Cell;
use std::io::Write;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::api::broker::Broker;
use super::api::log::{self, LogLevel};
use super::api::shell::Shell;
use super::service::{OUTPUT, topic};
use crate::job::spawn::OutputOwner;
use crate::job::{Address, Level, Rank, Stream};

#[derive(Clone, Copy)]
enum Way {
    Direct,
    ViaLeader(Broker, Address),
    /// The leader may have gone. Flux keeps what a shell writes to its own stderr.
    Stderr,
}

thread_local! {
    static WAY: Cell<Way> = const { Cell::new(Way::Direct) };
}

#[derive(Serialize, Deserialize)]
enum Entry {
    Log(Level, String),
    Output(Stream, String),
    OutputOf(Rank, Stream, String),
}

pub fn divert_to_leader(broker: Broker, leader: Address) {
    WAY.set(Way::ViaLeader(broker, leader));
}

pub fn do_without_leader() {
    if let Way::ViaLeader(..) = WAY.get() {
        WAY.set(Way::Stderr);
    }
}

pub fn log(level: Level, text: &str) {
    match WAY.get() {
        Way::Direct => log::log(
            match level {
                Level::Debug => LogLevel::Debug,
                Level::Notice => LogLevel::Notice,
                Level::Warning => LogLevel::Warn,
                Level::Error => LogLevel::Error,
            },
            text,
        ),
        Way::ViaLeader(broker, leader)
            if relay(broker, leader, &Entry::Log(level, text.into())).is_ok() => {}
        _ if level == Level::Debug => {}
        _ => _ = writeln!(std::io::stderr(), "pmix: {text}"),
    }
}

pub fn write(shell: Shell, rank: Rank, stream: Stream, text: &str) {
    let written = match WAY.get() {
        Way::Direct => shell
            .output(rank, if stream == Stream::Stdout { "stdout" } else { "stderr" }, text)
            .is_ok(),
        Way::ViaLeader(broker, leader) => {
            relay(broker, leader, &Entry::Output(stream, text.into())).is_ok()
        }
        Way::Stderr => false,
    };
    if !written {
        log(Level::Notice, text.trim_end());
    }
}

/// For a rank on another node.
pub fn write_as(broker: Broker, owner: OutputOwner, stream: Stream, text: &str) {
    if relay(broker, owner.node, &Entry::OutputOf(owner.rank, stream, text.into())).is_err() {
        log(Level::Notice, text.trim_end());
    }
}

fn relay(broker: Broker, to: Address, entry: &Entry) -> Result<()> {
    broker.post(&topic(to.job, OUTPUT), to.node, &serde_json::to_vec(entry)?)
}

/// Output that belongs to no local rank is written as that of `rank`.
pub fn take_relayed(shell: Shell, rank: Rank, message: &[u8]) -> Result<()> {
    match serde_json::from_slice(message)? {
        Entry::Log(level, text) => log(level, &text),
        Entry::Output(stream, text) => write(shell, rank, stream, &text),
        Entry::OutputOf(rank, stream, text) => write(shell, rank, stream, &text),
    }
    Ok(())
}

//! Writes log lines and ranks' output to the job's output.
//!
//! Once a shell's tasks have ended, writing there directly crashes any shell but the leader's. From
//! then on the other shells send their lines to the leader.

use std::cell::Cell;
use std::io::Write;

use anyhow::{Result, anyhow};
use flux_pmix_core::job::{Address, Level, OutputOwner, Rank, Stream};
use flux_pmix_flux::api::log::{self, LogLevel};
use flux_pmix_flux::api::{Broker, Shell};
use flux_pmix_flux::formats::service::{OUTPUT, topic};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy)]
enum Route {
    Direct,
    ViaLeader(Broker, Address),
    /// The leader may have gone. Flux keeps what a shell writes to its own stderr.
    Stderr,
}

thread_local! {
    static ROUTE: Cell<Route> = const { Cell::new(Route::Direct) };
}

#[derive(Serialize, Deserialize)]
enum Entry {
    Log(Level, String),
    /// Without a rank, it is written as the output of the receiving shell's first rank.
    Output(Option<Rank>, Stream, Vec<u8>),
}

pub fn divert_to_leader(broker: Broker, leader: Address) {
    ROUTE.set(Route::ViaLeader(broker, leader));
}

pub fn do_without_leader() {
    if let Route::ViaLeader(..) = ROUTE.get() {
        ROUTE.set(Route::Stderr);
    }
}

pub fn log(level: Level, text: &str) {
    match ROUTE.get() {
        Route::Direct => log::log(
            match level {
                Level::Debug => LogLevel::Debug,
                Level::Notice => LogLevel::Notice,
                Level::Warning => LogLevel::Warn,
                Level::Error => LogLevel::Error,
            },
            text,
        ),
        Route::ViaLeader(broker, leader)
            if relay(broker, leader, &Entry::Log(level, text.into())).is_ok() => {}
        _ if level == Level::Debug => {}
        _ => _ = writeln!(std::io::stderr(), "pmix: {text}"),
    }
}

/// Adds to the output of a local rank.
pub fn write(shell: Shell, rank: Rank, stream: Stream, bytes: &[u8]) {
    let written = match ROUTE.get() {
        Route::Direct => {
            shell.output(rank, if stream == Stream::Stdout { c"stdout" } else { c"stderr" }, bytes)
        }
        Route::ViaLeader(broker, leader) => {
            relay(broker, leader, &Entry::Output(None, stream, bytes.into()))
        }
        Route::Stderr => Err(anyhow!("the job's output has been closed")),
    };
    written.unwrap_or_else(|_| log_instead(bytes));
}

/// Adds to the output of a rank on another node, through that node's shell.
pub fn write_as(broker: Broker, owner: OutputOwner, stream: Stream, bytes: &[u8]) {
    let entry = Entry::Output(Some(owner.rank), stream, bytes.into());
    relay(broker, owner.node, &entry).unwrap_or_else(|_| log_instead(bytes));
}

fn log_instead(bytes: &[u8]) {
    log(Level::Notice, String::from_utf8_lossy(bytes).trim_end());
}

fn relay(broker: Broker, to: Address, entry: &Entry) -> Result<()> {
    broker.post(&topic(to.job, OUTPUT), to.node, &postcard::to_stdvec(entry)?)
}

pub fn take_relayed(shell: Shell, first_rank: Rank, message: &[u8]) -> Result<()> {
    match postcard::from_bytes(message)? {
        Entry::Log(level, text) => log(level, &text),
        Entry::Output(rank, stream, bytes) => {
            write(shell, rank.unwrap_or(first_rank), stream, &bytes)
        }
    }
    Ok(())
}

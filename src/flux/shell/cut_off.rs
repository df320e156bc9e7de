//! Notices that this node's broker has lost its parent in the overlay.
//!
//! Flux then takes the node for lost and ends the job elsewhere, but no signal can reach the ranks
//! here, and the broker itself waits for 5 minutes. Silence proves nothing, as a parent may only be
//! slow. A TCP connection that has ended and stays down does: a parent never takes a broker back.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs};

use anyhow::Result;
use serde_json::json;

use crate::flux::api::broker::{ANY_BROKER, Broker, PARENT_BROKER, errno_of};
use crate::flux::mailbox::{self, Mail};

/// Between questions to the parent, and between looks at the connection while one is unanswered.
const PERIOD: Duration = Duration::from_secs(5);

/// Leads to [`Mail::CutOff`] if the parent is lost. The broker must have one.
pub fn watch(broker: Broker) {
    later(move || ask_parent(broker));
}

fn later(work: impl FnOnce() -> Result<()> + 'static) {
    mailbox::post(Mail::After(PERIOD, Box::new(work)));
}

/// Reading the kernel's tables is slow on a busy node, so that is left until a question goes unanswered.
fn ask_parent(broker: Broker) -> Result<()> {
    let answered = Rc::new(Cell::new(false));
    later({
        let answered = answered.clone();
        move || check(broker, answered, false)
    });
    broker.call("attr.get", PARENT_BROKER, &json!({ "name": "rank" }))?.then(None, move |answer| {
        answered.set(true);
        if answer.get().is_err_and(|error| errno_of(&error) == Some(libc::EHOSTUNREACH)) {
            mailbox::post(Mail::CutOff);
        }
    })
}

fn check(broker: Broker, answered: Rc<Cell<bool>>, was_down: bool) -> Result<()> {
    if answered.get() {
        return ask_parent(broker);
    }
    let question = json!({ "name": "tbon.parent-endpoint" });
    broker.call("attr.get", ANY_BROKER, &question)?.then(None, move |answer| {
        let answer = answer.get().unwrap_or_default();
        let is_down = answer["value"].as_str().and_then(is_connected_to) == Some(false);
        if is_down && was_down {
            mailbox::post(Mail::CutOff);
        } else {
            later(move || check(broker, answered, is_down));
        }
    })
}

/// Whether anything on this node has a connection to the endpoint's port, if that can be known.
fn is_connected_to(endpoint: &str) -> Option<bool> {
    let port = endpoint.strip_prefix("tcp://")?.rsplit_once(':')?.1.parse().ok()?;
    // The tables are of our network namespace, which is the broker's if its own socket shows there.
    let socket = env::var("FLUX_URI").ok()?.strip_prefix("local://")?.to_owned();
    memchr::memmem::find(&fs::read("/proc/net/unix").ok()?, socket.as_bytes())?;
    let ipv6 = match fs::read_to_string("/proc/net/tcp6") {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        table => table.ok()?,
    };
    Some(has_connection(&(fs::read_to_string("/proc/net/tcp").ok()? + &ipv6), port))
}

fn has_connection(table: &str, remote_port: u16) -> bool {
    const ESTABLISHED: &str = "01";
    let port = format!(":{remote_port:04X}");
    table.lines().any(|row| {
        let mut fields = row.split_whitespace().skip(2);
        fields.next().is_some_and(|remote| remote.ends_with(&port))
            && fields.next() == Some(ESTABLISHED)
    })
}

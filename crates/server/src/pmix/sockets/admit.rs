//! Which connections libpmix gets to see, and when.
//!
//! Only the job's owner may connect. libpmix serves nobody else while it waits for a new client's
//! first message, its greeting (`Quirk::BlocksOnGreeting`), so it gets the client once that is there.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::Result;
use flux_pmix_core::input::Input;
use flux_pmix_core::job::{Level, Namespace, Proc};
use flux_pmix_libpmix::without_signals;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, recv};

use super::owner::Owners;
use super::requests::{self, HEADER_BYTES};
use super::second_process::{self, ClientSocket, RankClients};
use crate::pmix::guard::catch_panic;
use crate::pmix::inbox::{Upcall, post};

/// Most greetings follow their connection within this many milliseconds, and need no thread.
const PROMPT_MILLISECONDS: u8 = 1;

/// A socket's buffer surely holds this much of a greeting. A rank's has under 400 bytes.
const MAX_AWAITED_BYTES: usize = 16 << 10;

struct Admission {
    owners: Owners,
    warned_of_stranger: bool,
    is_holding: bool,
    /// Connections whose greeting came late, and has come.
    greeted: VecDeque<TcpStream>,
    ranks: RankClients,
}

static ADMISSION: Mutex<Option<Admission>> = Mutex::new(None);

static HOLD_ENDED: Condvar = Condvar::new();

pub fn hold_connections(hold: bool) {
    admission().iter_mut().for_each(|admission| admission.is_holding = hold);
    HOLD_ENDED.notify_all();
}

fn admission() -> MutexGuard<'static, Option<Admission>> {
    ADMISSION.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn open() -> Result<()> {
    if let admission @ None = &mut *admission() {
        let (owners, greeted) = (Owners::open()?, VecDeque::new());
        *admission = Some(Admission {
            owners,
            warned_of_stranger: false,
            is_holding: true,
            greeted,
            ranks: RankClients::default(),
        });
    }
    Ok(())
}

/// The inode of the client's socket, if that is the job's owner's.
pub fn owners_socket(client: &TcpStream) -> Result<Option<u64>> {
    open()?;
    Ok(admission().as_mut().and_then(|admission| admission.owners_socket(client)))
}

/// Gives libpmix a connection of the job's owner, once its greeting has arrived and connections are not
/// held.
pub fn hand_over(client: TcpStream) {
    spawn_waiter(move || await_greeting(client));
}

/// Runs `work` on a thread of its own, as a client may take as long as it likes and must hold up no other.
fn spawn_waiter(work: impl FnOnce() + Send + 'static) {
    let waiter = thread::Builder::new().stack_size(128 << 10);
    let spawn = || Ok(waiter.spawn(move || catch_panic((), work))?);
    if let Err(error) = without_signals(spawn).flatten() {
        post(Upcall::Broken(format!("cannot wait for a rank's greeting: {error}")));
    }
}

/// The connection that libpmix is to get now that `client` has been accepted, if any.
pub fn admit(client: TcpStream) -> Option<TcpStream> {
    let mut admission = admission();
    let admission = admission.as_mut()?;
    let greeted = admission.next_greeted(client)?;
    admission.unless_second_process(greeted)
}

/// The inode of the socket through which a rank's process has connected.
pub fn socket_of(rank: Proc) -> Option<u64> {
    admission().as_ref()?.ranks.socket_of(rank)
}

pub fn forget_job(job: Namespace) {
    admission().iter_mut().for_each(|admission| admission.ranks.forget(job));
}

impl Admission {
    fn next_greeted(&mut self, client: TcpStream) -> Option<TcpStream> {
        if self.owners_socket(&client).is_some() {
            let _ =
                poll(&mut [PollFd::new(client.as_fd(), PollFlags::POLLIN)], PROMPT_MILLISECONDS);
            if peek_greeting(&client, MsgFlags::MSG_DONTWAIT).is_some() && !self.is_holding {
                return Some(client);
            }
            hand_over(client);
        }
        self.greeted.pop_front()
    }

    fn unless_second_process(&mut self, client: TcpStream) -> Option<TcpStream> {
        let identify = || {
            let greeting = peek_greeting(&client, MsgFlags::MSG_DONTWAIT)?;
            let rank = requests::greeting(&greeting)?.proc;
            let (address, server) = (client.peer_addr().ok()?, client.local_addr().ok()?);
            let inode = self.owners.socket(address, server).ok()??.inode;
            Some((rank, ClientSocket { address, server, inode }, HEADER_BYTES + greeting.len()))
        };
        match identify() {
            Some((rank, socket, greeting_bytes))
                if !self.ranks.admit(&self.owners, rank, socket) =>
            {
                post(Upcall::Input(Input::SecondProcess(rank)));
                // This fails only if the client has gone.
                spawn_waiter(move || _ = second_process::refuse(client, greeting_bytes));
                None
            }
            _ => Some(client),
        }
    }

    fn owners_socket(&mut self, client: &TcpStream) -> Option<u64> {
        match self.owners.socket(client.peer_addr().ok()?, client.local_addr().ok()?) {
            Ok(Some(socket)) if socket.is_ours() => {
                // Without TCP_NODELAY, a reply that follows an event would wait for the client's ACK of
                // that event.
                let _ = client.set_nodelay(true);
                return Some(socket.inode);
            }
            Ok(Some(socket)) if !std::mem::replace(&mut self.warned_of_stranger, true) => {
                let owner = socket.uid;
                let text = format!(
                    "closed a connection to the PMIx server from user {owner}, who does not own this job; any more go unreported"
                );
                post(Upcall::Log(Level::Warning, text));
            }
            Ok(_) => {}
            Err(error) => post(Upcall::Broken(format!("cannot check a client: {error:#}"))),
        }
        None
    }
}

/// Waits for as long as the client likes, as a debugger may be holding it.
fn await_greeting(client: TcpStream) {
    let (Ok(listener), Some(_)) =
        (client.local_addr(), peek_greeting(&client, MsgFlags::MSG_WAITALL))
    else {
        return;
    };
    let is_holding = |state: &mut Option<Admission>| state.as_ref().is_some_and(|it| it.is_holding);
    let waited = HOLD_ENDED.wait_while(admission(), is_holding);
    if let Some(admission) = waited.unwrap_or_else(PoisonError::into_inner).as_mut() {
        admission.greeted.push_back(client);
    }
    // An empty connection makes libpmix call accept, which then gives it the client instead.
    if let Err(error) = TcpStream::connect(listener) {
        post(Upcall::Broken(format!("cannot hand a rank's connection to libpmix: {error}")));
    }
}

/// The body of a client's greeting. It stays in the socket for libpmix to read.
fn peek_greeting(client: &TcpStream, flags: MsgFlags) -> Option<Vec<u8>> {
    let holds = |buffer: &mut [u8]| loop {
        match recv(client.as_raw_fd(), buffer, flags | MsgFlags::MSG_PEEK) {
            Err(Errno::EINTR) => {}
            peeked => break peeked == Ok(buffer.len()),
        }
    };
    let mut header = [0; HEADER_BYTES];
    holds(&mut header).then_some(())?;
    let mut whole =
        vec![0; HEADER_BYTES + requests::greeting_length(&header).min(MAX_AWAITED_BYTES)];
    holds(&mut whole).then(|| whole.split_off(HEADER_BYTES))
}

//! The hook on libpmix's own sockets. It does what libpmix offers its host no way to do:
//!
//! - close another user's connection before libpmix reads from it;
//! - acknowledge at once a request that gets no reply, which saves `MPI_Finalize` 40 ms;
//! - see what each rank waits for, which libpmix tells only once all local members have arrived;
//! - keep a rank's death from libpmix, which would let the survivors' fences succeed without it,
//!   unless the job is fault-tolerant and wants just that.

mod connections;
mod got;
mod owner;
mod requests;

use std::ffi::{c_int, c_void};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, RawFd};
use std::ptr;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use libc::{iovec, sockaddr, socklen_t};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::unistd::geteuid;

use super::completion::ignore;
use super::upcalls::{Upcall, fenced, post};
use super::{Library, view};
use crate::job::{Level, Proc, Rank, Wait};
use connections::{Connection, Connections, State};
use flux_pmix_libpmix::Version;
use owner::Owners;

/// libpmix serves nobody else while it waits for a new client's first message.
const GREETING_SECONDS: u16 = 10;

struct Hook {
    connections: Connections,
    owners: Owners,
    warned_of_stranger: bool,
    fault_tolerant: bool,
    /// Never readable and always writable: what a parked connection's descriptor becomes.
    silence: EventFd,
}

static HOOK: Mutex<Option<Hook>> = Mutex::new(None);

fn with_hook<T: Default>(body: impl FnOnce(&mut Hook) -> T) -> T {
    let mut result = T::default();
    fenced(|| {
        if let Some(hook) = HOOK.lock().unwrap_or_else(PoisonError::into_inner).as_mut() {
            result = body(hook);
        }
    });
    result
}

fn with_connection<T>(descriptor: RawFd, body: impl FnOnce(&mut Connection) -> T) -> Option<T> {
    with_hook(|hook| hook.connections.by_descriptor.get_mut(&descriptor).map(body))
}

/// Must come before the server starts.
pub fn install(library: &Library, fault_tolerant: bool) -> Result<()> {
    let hook = Hook {
        connections: Connections::default(),
        owners: Owners::open()?,
        warned_of_stranger: false,
        fault_tolerant,
        silence: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .context("eventfd")?,
    };
    let redirects = [
        (c"accept", accept as *const c_void),
        (c"recv", recv as _),
        (c"send", send as _),
        (c"read", read as _),
        (c"writev", writev as _),
        (c"close", close as _),
    ];
    // SAFETY: the library stays loaded and has no thread yet. The signatures are libc's.
    unsafe { got::redirect(library.api.PMIx_server_setup_fork as _, &redirects) }?;
    *HOOK.lock().unwrap_or_else(PoisonError::into_inner) = Some(hook);
    Ok(())
}

/// Once there are any, an [`Upcall::Waiting`] has been posted since this last found none.
pub fn waits() -> Vec<Wait> {
    with_hook(|hook| hook.connections.waits())
}

/// The libpmix of each rank that is connected. `None` without the hook.
pub fn client_versions() -> Option<Vec<Version>> {
    with_hook(|hook| {
        let open = hook.connections.by_descriptor.values().filter(|c| c.state == State::Open);
        Some(open.filter_map(|connection| connection.version).collect())
    })
}

/// Posts the [`Upcall::Dropped`] that may be due, without waiting for libpmix to read the socket.
pub fn rank_ended(rank: Rank) {
    with_hook(|hook| hook.connections.rank_ended(rank));
}

impl Hook {
    fn admit(&mut self, client: TcpStream) -> Option<RawFd> {
        let (peer, us) = (client.peer_addr().ok()?, client.local_addr().ok()?);
        let owner = self.owners.owner(peer, us);
        let owner = owner
            .map_err(|error| post(Upcall::Broken(format!("cannot check a client: {error:#}"))));
        let owner = owner.ok()??;
        if owner == geteuid() {
            // An event just before a reply would otherwise hold that back for the client's ACK.
            let _ = client.set_nodelay(true);
            self.connections.by_descriptor.insert(client.as_raw_fd(), Connection::default());
            return Some(client.into_raw_fd());
        }
        if !std::mem::replace(&mut self.warned_of_stranger, true) {
            let text = format!(
                "closed a connection to the PMIx server from user {owner}, who does not own this job; any more go unreported"
            );
            post(Upcall::Log(Level::Warning, text));
        }
        None
    }

    /// A client has closed its end. Returns whether libpmix is not to learn of that.
    fn closed_by_client(&mut self, descriptor: RawFd) -> bool {
        // libpmix takes even a finalized rank out of collectives that it will join on reconnecting.
        let in_collective = self.connections.in_collective();
        let Some(connection) = self.connections.by_descriptor.get_mut(&descriptor) else {
            return false;
        };
        connection.end();
        let (Some(proc), dropped) = (connection.proc, connection.state == State::Dropped) else {
            return false;
        };
        if dropped && self.fault_tolerant {
            forget(proc);
        } else if dropped || in_collective {
            // SAFETY: both descriptors are open, and libpmix goes on owning the second.
            let replaced =
                unsafe { libc::dup3(self.silence.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
            connection.parked = replaced >= 0;
        }
        connection.parked
    }
}

/// Has later collectives that list a dead rank go on without it. This runs just after libpmix has
/// seen the connection end, as it must, or collectives of the whole job would wait for the rank.
fn forget(proc: Proc) {
    if let Some(library) = Library::loaded() {
        // SAFETY: libpmix copies the process, and with a callback the call does not block.
        unsafe {
            (library.api.PMIx_server_deregister_client)(&proc.into(), Some(ignore), ptr::null_mut())
        };
    }
}

fn fail<T: From<i8>>(error: Errno) -> T {
    error.set();
    T::from(-1)
}

/// Any error but EAGAIN makes libpmix stop listening for good.
unsafe extern "C" fn accept(
    listener: c_int,
    address: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    // SAFETY: these are the arguments that libpmix meant for accept.
    let accepted =
        Errno::result(unsafe { libc::accept4(listener, address, length, libc::SOCK_CLOEXEC) });
    match accepted {
        Ok(descriptor) => {
            // SAFETY: the descriptor is new, and nothing else owns it.
            let client = unsafe { TcpStream::from_raw_fd(descriptor) };
            with_hook(|hook| hook.admit(client)).unwrap_or_else(|| fail(Errno::EAGAIN))
        }
        Err(error @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM)) => {
            fenced(|| {
                post(Upcall::Broken(format!(
                    "cannot accept a rank's connection: {}",
                    super::shortage(error)
                )))
            });
            // The listener stays readable until the job has been ended.
            std::thread::sleep(Duration::from_millis(20));
            fail(Errno::EAGAIN)
        }
        Err(Errno::ECONNABORTED) => fail(Errno::EAGAIN),
        Err(error) => fail(error),
    }
}

/// libpmix uses this for greetings alone, and blocks in it.
unsafe extern "C" fn recv(
    descriptor: c_int,
    buffer: *mut c_void,
    size: usize,
    flags: c_int,
) -> isize {
    if with_connection(descriptor, |_| ()).is_none() {
        // SAFETY: these are the arguments that libpmix meant for recv.
        return unsafe { libc::recv(descriptor, buffer, size, flags) };
    }
    // SAFETY: libpmix keeps the descriptor open, and lends `size` zeroed bytes for this call.
    let (socket, bytes) = unsafe {
        (BorrowedFd::borrow_raw(descriptor), std::slice::from_raw_parts_mut(buffer.cast(), size))
    };
    let mut filled = 0;
    while filled < size {
        if poll(&mut [PollFd::new(socket, PollFlags::POLLIN)], GREETING_SECONDS * 1000) == Ok(0) {
            let text = format!(
                "closed a connection to the PMIx server that was silent for {GREETING_SECONDS} s"
            );
            fenced(|| post(Upcall::Log(Level::Warning, text)));
            return 0;
        }
        match nix::unistd::read(socket, &mut bytes[filled..]) {
            Ok(count @ 1..) => filled += count,
            Err(Errno::EINTR | Errno::EAGAIN) => {}
            _ => return 0,
        }
    }
    with_hook(|hook| hook.connections.greeted(descriptor, bytes));
    size as isize
}

/// libpmix corrupts its heap when it cannot answer a greeting, so a rank that has just been killed
/// seems to take the answer. The next read finds that it is gone.
unsafe extern "C" fn send(
    descriptor: c_int,
    buffer: *const c_void,
    size: usize,
    flags: c_int,
) -> isize {
    // SAFETY: these are the arguments that libpmix meant for send.
    let sent = unsafe { libc::send(descriptor, buffer, size, flags | libc::MSG_NOSIGNAL) };
    ignore_departure(descriptor, Errno::result(sent), size)
}

unsafe extern "C" fn writev(descriptor: c_int, parts: *const iovec, count: c_int) -> isize {
    // SAFETY: libpmix lends the parts and their bytes for this call.
    let (size, first) = unsafe {
        let parts = view::slice(parts, count as usize);
        let first = parts.first().map(|part| view::slice(part.iov_base.cast::<u8>(), part.iov_len));
        (parts.iter().map(|part| part.iov_len).sum(), first.unwrap_or_default())
    };
    let parked = with_connection(descriptor, |connection| {
        // A reply starts with its header as a part of its own.
        if first.len() == requests::HEADER_BYTES {
            connection.answered(first);
        }
        connection.parked
    });
    if parked == Some(true) {
        return size as isize;
    }
    // SAFETY: these are the arguments that libpmix meant for writev.
    ignore_departure(
        descriptor,
        Errno::result(unsafe { libc::writev(descriptor, parts, count) }),
        size,
    )
}

fn ignore_departure(descriptor: RawFd, written: nix::Result<isize>, size: usize) -> isize {
    match written {
        Err(Errno::EPIPE | Errno::ECONNRESET) if with_connection(descriptor, |_| ()).is_some() => {
            size as isize
        }
        written => written.unwrap_or_else(fail),
    }
}

unsafe extern "C" fn read(descriptor: c_int, buffer: *mut c_void, size: usize) -> isize {
    // SAFETY: these are the arguments that libpmix meant for read.
    let result = Errno::result(unsafe { libc::read(descriptor, buffer, size) });
    match result {
        Ok(count @ 1..) => {
            // SAFETY: the kernel has just filled this much of the buffer.
            let bytes = unsafe { view::slice(buffer.cast::<u8>(), count as usize) };
            if with_hook(|hook| hook.connections.received(descriptor, bytes)) {
                acknowledge_now(descriptor);
            }
        }
        Err(Errno::EINTR | Errno::EAGAIN) => {}
        _ if with_hook(|hook| hook.closed_by_client(descriptor)) => return fail(Errno::EAGAIN),
        _ => {}
    }
    result.unwrap_or_else(fail)
}

/// Some requests get no answer that could carry the ACK, and the client holds its next one back
/// until that comes, 40 ms later.
fn acknowledge_now(descriptor: RawFd) {
    let on: c_int = 1;
    // SAFETY: the option takes one int. If it fails, the client is only slower.
    unsafe {
        libc::setsockopt(
            descriptor,
            libc::IPPROTO_TCP,
            libc::TCP_QUICKACK,
            (&raw const on).cast(),
            size_of_val(&on) as socklen_t,
        )
    };
}

unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    with_hook(|hook| hook.connections.by_descriptor.remove(&descriptor).is_some());
    // SAFETY: this is the descriptor that libpmix meant to close.
    unsafe { libc::close(descriptor) }
}

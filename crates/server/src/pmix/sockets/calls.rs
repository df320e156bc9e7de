//! What libpmix calls in place of libc's and libevent's functions on sockets.

use std::ffi::{CStr, c_int, c_short, c_void};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, RawFd};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use libc::{iovec, sockaddr, socklen_t};
use nix::errno::Errno;

use super::got::{self, Redirect};
use super::hook::{self, with_observer};
use super::libevent::{Callback, EV_READ, Event, Function, Libevent};
use super::requests::HEADER_BYTES;
use super::{admit, trace};
use crate::pmix::descriptors::failure_to_accept;
use crate::pmix::guard::catch_panic;
use crate::pmix::inbox::{Upcall, post};
use crate::pmix::library::Library;
use crate::pmix::values::view;

/// The socket that ranks were told of, until libpmix has it.
static LISTENER: Mutex<Option<TcpListener>> = Mutex::new(None);

/// Redirects the calls by which libpmix takes a new client.
pub fn redirect_for_gate(library: &Library, listener: TcpListener) -> Result<()> {
    *LISTENER.lock().unwrap_or_else(PoisonError::into_inner) = Some(listener);
    let replacements = [
        (c"bind", bind as _),
        (c"accept", accept as _),
        (c"recv", recv as _),
        (c"send", send as _),
    ];
    redirect_libc(library, &replacements)
}

/// Redirects the calls by which libpmix serves a client. After an error, the earlier redirects stay and are
/// still of use: seeing requests is enough to keep libpmix's timers safe.
pub fn redirect_for_observer(library: &Library) -> Result<()> {
    redirect_libc(library, &[(c"read", read as _), (c"close", close as _)])?;
    redirect_libevent(library)?;
    redirect_libc(library, &[(c"writev", writev as _)])
}

fn redirect_libc(library: &Library, replacements: &[(&'static CStr, *const c_void)]) -> Result<()> {
    let redirects = replacements.iter().map(|&(name, replacement)| {
        // SAFETY: dlsym takes any name.
        let original = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
        Redirect { name, original, replacement }
    });
    // SAFETY: the library stays loaded and has no thread yet. The signatures are libc's.
    unsafe { got::redirect(library.api.PMIx_server_setup_fork as _, &Vec::from_iter(redirects)) }
}

fn redirect_libevent(library: &Library) -> Result<()> {
    let Libevent { event_assign: assign, event_del: delete, .. } = *Libevent::of(library)?;
    let redirects = [
        Redirect { name: c"event_assign", original: assign as _, replacement: event_assign as _ },
        Redirect { name: c"event_del", original: delete as _, replacement: event_del as _ },
    ];
    // SAFETY: the library stays loaded and has no thread yet. The signatures are libevent's.
    unsafe { got::redirect(library.api.PMIx_server_setup_fork as _, &redirects) }
}

fn fail<T: From<i8>>(error: Errno) -> T {
    error.set();
    T::from(-1)
}

fn is_client(descriptor: RawFd) -> bool {
    with_observer(|observer| observer.knows(descriptor))
}

/// Replaces libpmix's listening socket with ours. libpmix then asks the socket for its address.
unsafe extern "C" fn bind(descriptor: c_int, address: *const sockaddr, length: socklen_t) -> c_int {
    catch_panic(-1, || match LISTENER.lock().unwrap_or_else(PoisonError::into_inner).take() {
        // SAFETY: the descriptor is libpmix's new socket, which this replaces with another.
        Some(ours) => unsafe { libc::dup3(ours.as_raw_fd(), descriptor, libc::O_CLOEXEC) }.min(0),
        // SAFETY: these are the arguments that libpmix meant for bind.
        None => unsafe { libc::bind(descriptor, address, length) },
    })
}

/// Any error but EAGAIN makes libpmix stop listening for good.
unsafe extern "C" fn accept(
    listener: c_int,
    address: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    catch_panic(-1, || {
        // SAFETY: these are the arguments that libpmix meant for accept.
        match Errno::result(unsafe { libc::accept4(listener, address, length, libc::SOCK_CLOEXEC) })
        {
            Ok(descriptor) => {
                // SAFETY: the descriptor is new, and nothing else owns it.
                let client = unsafe { TcpStream::from_raw_fd(descriptor) };
                let Some(descriptor) = admit::admit(client).map(TcpStream::into_raw_fd) else {
                    return fail(Errno::EAGAIN);
                };
                with_observer(|observer| observer.accepted(descriptor));
                descriptor
            }
            Err(error @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM)) => {
                post(Upcall::Broken(failure_to_accept(error)));
                // The listener stays readable until the job has been ended.
                std::thread::sleep(Duration::from_millis(20));
                fail(Errno::EAGAIN)
            }
            Err(Errno::ECONNABORTED) => fail(Errno::EAGAIN),
            Err(error) => fail(error),
        }
    })
}

/// libpmix uses this for greetings alone: once for the header, and once for the body.
unsafe extern "C" fn recv(
    descriptor: c_int,
    buffer: *mut c_void,
    size: usize,
    flags: c_int,
) -> isize {
    catch_panic(-1, || {
        // SAFETY: these are the arguments that libpmix meant for recv.
        let received = Errno::result(unsafe { libc::recv(descriptor, buffer, size, flags) });
        if received == Ok(size as isize) && size > HEADER_BYTES {
            // SAFETY: the kernel has just filled the buffer, which libpmix lends for this call.
            let bytes = unsafe { std::slice::from_raw_parts_mut(buffer.cast(), size) };
            with_observer(|observer| observer.greeted(descriptor, bytes));
        }
        received.unwrap_or_else(fail)
    })
}

/// Reports success even if the rank has just been killed and cannot get the answer to its greeting.
/// libpmix's next read finds that the rank is gone; see `Quirk::FailsOnUnansweredGreeting`.
unsafe extern "C" fn send(
    descriptor: c_int,
    buffer: *const c_void,
    size: usize,
    flags: c_int,
) -> isize {
    catch_panic(-1, || {
        // SAFETY: these are the arguments that libpmix meant for send.
        let sent = unsafe { libc::send(descriptor, buffer, size, flags | libc::MSG_NOSIGNAL) };
        ignore_departure(descriptor, Errno::result(sent), size)
    })
}

unsafe extern "C" fn writev(descriptor: c_int, parts: *const iovec, count: c_int) -> isize {
    catch_panic(-1, || {
        // SAFETY: libpmix lends the parts for this call.
        let all = unsafe { view::slice(parts, count as usize) };
        // A reply starts with its header as a part of its own.
        if let [header, rest @ ..] = all
            && header.iov_len == HEADER_BYTES
        {
            // SAFETY: the parts are two buffers on libpmix's heap, which only this thread uses.
            let (header, body) = unsafe {
                let body = rest.first().filter(|body| !body.iov_base.is_null());
                let body = body
                    .map(|body| std::slice::from_raw_parts_mut(body.iov_base.cast(), body.iov_len));
                (view::slice(header.iov_base.cast(), HEADER_BYTES), body.unwrap_or_default())
            };
            with_observer(|observer| observer.answered(descriptor, header, body));
        }
        let size = all.iter().map(|part| part.iov_len).sum();
        // SAFETY: these are the arguments that libpmix meant for writev.
        let written = unsafe { libc::writev(descriptor, parts, count) };
        ignore_departure(descriptor, Errno::result(written), size)
    })
}

fn ignore_departure(descriptor: RawFd, written: nix::Result<isize>, size: usize) -> isize {
    match written {
        Err(Errno::EPIPE | Errno::ECONNRESET) if is_client(descriptor) => size as isize,
        written => written.unwrap_or_else(fail),
    }
}

unsafe extern "C" fn read(descriptor: c_int, buffer: *mut c_void, size: usize) -> isize {
    catch_panic(-1, || {
        // SAFETY: these are the arguments that libpmix meant for read.
        let result = Errno::result(unsafe { libc::read(descriptor, buffer, size) });
        match result {
            Ok(count @ 1..) => {
                // SAFETY: the kernel has just filled this much of the buffer.
                let bytes = unsafe { view::slice(buffer.cast::<u8>(), count as usize) };
                let received = with_observer(|observer| observer.received(descriptor, bytes));
                trace::note_read(received.traced);
                if received.may_get_no_reply {
                    acknowledge_now(descriptor);
                }
            }
            Err(Errno::EINTR | Errno::EAGAIN) => {}
            _ if with_observer(|observer| observer.closed_by_client(descriptor)) => {
                return fail(Errno::EAGAIN);
            }
            _ => {}
        }
        result.unwrap_or_else(fail)
    })
}

/// Some requests get no answer that could carry the ACK, and the client holds its next one back
/// until that comes, 40 ms later; see `Quirk::DelaysAcknowledgement`.
fn acknowledge_now(descriptor: RawFd) {
    let on: c_int = 1;
    let (option, size) = ((&raw const on).cast(), size_of_val(&on) as socklen_t);
    // SAFETY: the option takes one int. If it fails, the client is only slower.
    unsafe { libc::setsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_QUICKACK, option, size) };
}

unsafe extern "C" fn close(descriptor: c_int) -> c_int {
    catch_panic(-1, || {
        hook::note_close(descriptor);
        // SAFETY: this is the descriptor that libpmix meant to close.
        unsafe { libc::close(descriptor) }
    })
}

unsafe extern "C" fn event_assign(
    event: *mut c_void,
    base: *mut c_void,
    descriptor: c_int,
    kinds: c_short,
    function: Function,
    argument: *mut c_void,
) -> c_int {
    catch_panic(-1, || {
        let Some(libevent) = Libevent::found() else { return -1 };
        // SAFETY: the hook keeps the event only until its descriptor's close, or its deletion.
        let (own, mut callback) = (unsafe { Event::new(event) }, Callback { function, argument });
        match (descriptor, kinds) {
            (0.., _) => hook::note_event(descriptor, own, kinds & EV_READ != 0),
            (_, 0) => callback = trace::wrap_timer(own, callback),
            _ => callback = trace::wrap_queued(callback),
        }
        let Callback { function, argument } = callback;
        // SAFETY: these are the arguments that libpmix meant for event_assign, or their wrappers.
        unsafe { (libevent.event_assign)(event, base, descriptor, kinds, function, argument) }
    })
}

unsafe extern "C" fn event_del(event: *mut c_void) -> c_int {
    catch_panic(-1, || {
        // SAFETY: this is the event that libpmix meant to delete, and it is not kept.
        unsafe {
            trace::note_deleted(&Event::new(event));
            Libevent::found().map_or(-1, |libevent| (libevent.event_del)(event))
        }
    })
}

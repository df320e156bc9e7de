//! Child processes of the shell that are not Flux tasks. The shell reaps all of its children, so they
//! are started through Flux, which alone can tell how one has ended.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use anyhow::{Context, Result};

use super::broker::Broker;
use super::call::{NAME, c_text, checked};
use super::log::catch_panic;
use super::sys::*;

pub struct Subprocess<'a> {
    pub argv: &'a [String],
    /// As `NAME=VALUE`.
    pub environment: &'a [String],
    pub cwd: &'a str,
    /// Runs in the new process, where it must take no lock of ours.
    pub before_exec: &'a dyn Fn(),
}

pub enum Event<'a> {
    /// A stream's name, `stdout` or `stderr`, and a line. Only the last line, or a very long one,
    /// lacks its newline.
    Line(&'a CStr, &'a [u8]),
    /// The process's wait status. It comes once all of the output has been read.
    Ended(i32),
}

type Handler = Box<dyn FnMut(Event)>;

impl Subprocess<'_> {
    /// Starts the process in a group of its own, with empty input, and returns its process id.
    pub fn start(self, broker: Broker, on_event: impl FnMut(Event) + 'static) -> Result<i32> {
        let [argv, environment] = [self.argv, self.environment]
            .map(|list| list.iter().map(|text| c_text(text)).collect::<Vec<_>>());
        let [mut argv_list, mut environment_list] = [&argv, &environment].map(|list| {
            let pointers = list.iter().map(|text| text.as_ptr().cast_mut());
            pointers.chain([ptr::null_mut()]).collect::<Vec<_>>()
        });
        let ops = flux_subprocess_ops_t {
            on_completion: Some(on_completion),
            on_state_change: ptr::null_mut(),
            on_channel_out: ptr::null_mut(),
            on_stdout: Some(on_output),
            on_stderr: Some(on_output),
            later: [ptr::null_mut(); 8],
        };
        let pre_exec_arg = (&raw const self.before_exec).cast_mut().cast();
        let hooks = flux_subprocess_hooks_t {
            pre_exec: Some(before_exec),
            pre_exec_arg,
            later: [ptr::null_mut(); 8],
        };
        // SAFETY: the lists end in null, and Flux copies them and the callbacks. The hook runs within
        // the call. The handler belongs to the subprocess, which frees it.
        unsafe {
            let (count, words) = (argv.len().try_into()?, argv_list.as_mut_ptr());
            let command = checked!(flux_cmd_create(count, words, environment_list.as_mut_ptr()))?;
            let started =
                checked!(flux_cmd_setcwd(command, c_text(self.cwd).as_ptr())).and_then(|_| {
                    let (reactor, none) = (broker.reactor(), ptr::null_mut());
                    let started = flux_local_exec_ex(reactor, 0, command, &ops, &hooks, None, none);
                    ptr::NonNull::new(started).ok_or_else(|| std::io::Error::last_os_error().into())
                });
            flux_cmd_destroy(command);
            let started = started?.as_ptr();
            let handler: *mut Handler = Box::into_raw(Box::new(Box::new(on_event)));
            let (key, free) = (NAME.as_ptr(), Some(free_handler as _));
            checked!(flux_subprocess_aux_set(started, key, handler.cast(), free))
                .and(checked!(flux_subprocess_close(started, c"stdin".as_ptr())))
                .context("cannot monitor the spawned process")?;
            Ok(flux_subprocess_pid(started))
        }
    }
}

unsafe extern "C" fn before_exec(_: *mut flux_subprocess_t, work: *mut c_void) {
    // SAFETY: the argument points to the reference in the `Subprocess` that is being started.
    catch_panic((), || unsafe { (*work.cast::<&dyn Fn()>())() })
}

unsafe extern "C" fn free_handler(handler: *mut c_void) {
    // SAFETY: `start` made the pointer from this box, and Flux frees it once.
    catch_panic((), || drop(unsafe { Box::from_raw(handler.cast::<Handler>()) }))
}

/// # Safety
/// `subprocess` is from [`Subprocess::start`], and one of its callbacks is running.
unsafe fn tell(subprocess: *mut flux_subprocess_t, event: Event) {
    // SAFETY: the caller's promise. Flux runs one callback at a time.
    let handler =
        unsafe { flux_subprocess_aux_get(subprocess, NAME.as_ptr()).cast::<Handler>().as_mut() };
    if let Some(handler) = handler {
        handler(event);
    }
}

/// Flux calls when there is a line, a full buffer or the end of the stream.
unsafe extern "C" fn on_output(subprocess: *mut flux_subprocess_t, stream: *const c_char) {
    // SAFETY: Flux passes our subprocess and a C string, and lends the bytes until the next read.
    catch_panic((), || unsafe {
        let mut bytes = ptr::null();
        let mut length = flux_subprocess_read_line(subprocess, stream, &mut bytes);
        if length == 0 {
            length = flux_subprocess_read(subprocess, stream, &mut bytes);
        }
        if length > 0 {
            let line = std::slice::from_raw_parts(bytes.cast(), length as usize);
            tell(subprocess, Event::Line(CStr::from_ptr(stream), line));
        }
    })
}

unsafe extern "C" fn on_completion(subprocess: *mut flux_subprocess_t) {
    // SAFETY: Flux passes our subprocess, which may be destroyed in this, its last callback.
    catch_panic((), || unsafe {
        tell(subprocess, Event::Ended(flux_subprocess_status(subprocess)));
        flux_subprocess_destroy(subprocess);
    })
}

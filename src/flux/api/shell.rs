//! flux-shell's plugin API made safe. Text always goes through a `%s` format.

use std::ffi::{CStr, CString, c_char, c_int};
use std::{io, ptr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::broker::Broker;
use super::sys::*;
use crate::job::environment::Changes;
use crate::job::{App, Level, Rank, Stream};

pub const NAME: &CStr = c"pmix";

/// The shell that loaded us. It outlives our callbacks, and the pointer keeps this on its thread.
#[derive(Clone, Copy)]
pub struct Shell(*mut flux_shell_t);

/// The task that a `task.*` callback is about.
pub struct Task(*mut flux_shell_task_t);

/// Turns the -1 and errno of a failed `call` into an error.
pub fn check(call: &'static str, status: c_int) -> Result<c_int> {
    if status < 0 { Err(io::Error::last_os_error()).context(call) } else { Ok(status) }
}

pub fn non_null<T>(call: &'static str, pointer: *mut T) -> Result<*mut T> {
    check(call, if pointer.is_null() { -1 } else { 0 }).map(|_| pointer)
}

/// A NUL would cut the text short, so it is replaced.
pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{fffd}")).unwrap_or_default()
}

/// # Safety
/// `get` must store null or a C string from malloc, which is then freed here.
unsafe fn take_json(
    call: &'static str,
    get: impl FnOnce(*mut *mut c_char) -> c_int,
) -> Result<Value> {
    let mut text = ptr::null_mut();
    check(call, get(&mut text))?;
    if text.is_null() {
        return Ok(Value::Null);
    }
    // SAFETY: the caller's promise.
    unsafe {
        let value = serde_json::from_slice(CStr::from_ptr(text).to_bytes()).context(call);
        libc::free(text.cast());
        value
    }
}

/// # Safety
/// `arguments` are those of the callback that is running.
pub unsafe fn arguments(arguments: *mut flux_plugin_arg_t) -> Result<Value> {
    // SAFETY: the caller's promise. The getter allocates its result.
    unsafe {
        take_json("flux_plugin_arg_get", |out| {
            flux_plugin_arg_get(arguments, ABI_PLUGIN_ARG_IN as c_int, out)
        })
    }
}

pub fn log(level: Level, text: &str) {
    let level = match level {
        Level::Debug => ABI_SHELL_DEBUG,
        Level::Notice => ABI_SHELL_NOTICE,
        Level::Warning => ABI_SHELL_WARN,
        Level::Error => ABI_SHELL_ERROR,
    };
    let (file, text) = (c"flux-pmix".as_ptr(), c_text(text));
    // SAFETY: all are C strings, and the format takes exactly one.
    unsafe { flux_shell_log(NAME.as_ptr(), level as c_int, file, 0, c"%s".as_ptr(), text.as_ptr()) }
}

/// Fails the job with this message and exits the shell, by way of the exit handlers.
pub fn die(text: &str) {
    let (file, text) = (c"flux-pmix".as_ptr(), c_text(text));
    // SAFETY: all are C strings, and the format takes exactly one.
    unsafe { flux_shell_fatal(NAME.as_ptr(), file, 0, 0, 1, c"%s".as_ptr(), text.as_ptr()) }
}

impl Shell {
    /// # Safety
    /// `plugin` is one that the shell has passed to us.
    pub unsafe fn of(plugin: *mut flux_plugin_t) -> Result<Self> {
        // SAFETY: the caller's promise.
        non_null("flux_plugin_get_shell", unsafe { flux_plugin_get_shell(plugin) }).map(Self)
    }

    pub fn broker(self) -> Result<Broker> {
        // SAFETY: the shell is valid, and keeps its handle open for as long as it lives.
        unsafe { Ok(Broker::new(non_null("flux_shell_get_flux", flux_shell_get_flux(self.0))?)) }
    }

    /// Null if the option is not set.
    pub fn option(self, name: &CStr) -> Result<Value> {
        // SAFETY: the shell is valid, and the getter allocates its result.
        unsafe {
            take_json("flux_shell_getopt", |out| flux_shell_getopt(self.0, name.as_ptr(), out))
        }
    }

    pub fn set_option(self, name: &CStr, value: &Value) -> Result<()> {
        let value = c_text(&value.to_string());
        // SAFETY: the shell is valid, and copies both C strings.
        check("flux_shell_setopt", unsafe {
            flux_shell_setopt(self.0, name.as_ptr(), value.as_ptr())
        })
        .map(drop)
    }

    pub fn info(self) -> Result<Value> {
        // SAFETY: the shell is valid, and the getter allocates its result.
        unsafe { take_json("flux_shell_get_info", |out| flux_shell_get_info(self.0, out)) }
    }

    /// Not before `shell.init`: the shell keeps its first answer, which the taskmap may outdate.
    pub fn own_rank_info(self) -> Result<Value> {
        // SAFETY: the shell is valid, and the getter allocates its result.
        unsafe {
            take_json("flux_shell_get_rank_info", |out| flux_shell_get_rank_info(self.0, -1, out))
        }
    }

    pub fn environment(self) -> Result<Value> {
        // SAFETY: the shell is valid, and the getter allocates its result.
        unsafe { take_json("flux_shell_get_environ", |out| flux_shell_get_environ(self.0, out)) }
    }

    pub fn taskmap(self) -> Result<Value> {
        // SAFETY: the shell is valid and owns the map, and encoding allocates its result.
        unsafe {
            take_json("taskmap_encode", |out| {
                *out = taskmap_encode(flux_shell_get_taskmap(self.0), 0);
                if (*out).is_null() { -1 } else { 0 }
            })
        }
    }

    pub fn topology(self) -> Option<String> {
        let mut xml = ptr::null();
        // SAFETY: the shell is valid, and lends a C string if it succeeds.
        unsafe {
            let found = flux_shell_get_hwloc_xml(self.0, &mut xml) == 0 && !xml.is_null();
            found.then(|| CStr::from_ptr(xml).to_string_lossy().into_owned())
        }
    }

    /// Keeps the shell running after its tasks have ended.
    pub fn hold(self) -> Result<()> {
        // SAFETY: the shell is valid, and the name holds no conversion.
        check("completion_ref", unsafe { flux_shell_add_completion_ref(self.0, NAME.as_ptr()) })
            .map(drop)
    }

    pub fn let_go(self) -> Result<()> {
        // SAFETY: the shell is valid, and the name holds no conversion.
        check("completion_ref", unsafe { flux_shell_remove_completion_ref(self.0, NAME.as_ptr()) })
            .map(drop)
    }

    /// Only the job's user and the instance owner can reach the method.
    pub fn serve(self, method: &CStr, handler: flux_msg_handler_f) -> Result<()> {
        // SAFETY: the shell is valid and copies the name. The handler takes no argument of ours.
        let status = unsafe {
            flux_shell_service_register(self.0, method.as_ptr(), handler, ptr::null_mut())
        };
        check("flux_shell_service_register", status).map(drop)
    }

    /// Adds text to a local task's output, wherever the job sends that.
    pub fn output(self, rank: Rank, stream: Stream, text: &str) -> Result<()> {
        let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
        let data = text.replace('\0', "\u{fffd}");
        let entry = c_text(
            &json!({ "stream": stream, "rank": rank.to_string(), "data": data }).to_string(),
        );
        // SAFETY: the shell is valid, and the arguments live from here to their destruction.
        unsafe {
            let arguments = non_null("flux_plugin_arg_create", flux_plugin_arg_create())?;
            let written =
                flux_plugin_arg_set(arguments, ABI_PLUGIN_ARG_IN as c_int, entry.as_ptr()) >= 0
                    && flux_shell_plugstack_call(self.0, c"shell.output".as_ptr(), arguments) >= 0;
            flux_plugin_arg_destroy(arguments);
            ensure!(written, "the shell takes no output for task {rank}");
        }
        Ok(())
    }

    pub fn current_task(self) -> Result<Task> {
        // SAFETY: the shell is valid.
        non_null("flux_shell_current_task", unsafe { flux_shell_current_task(self.0) }).map(Task)
    }
}

impl Task {
    /// The task's rank, and all that the shell says of it.
    pub fn info(&self) -> Result<(Rank, Value)> {
        // SAFETY: the task is valid during its callback, and the getter allocates its result.
        let info = unsafe {
            take_json("flux_shell_task_get_info", |out| flux_shell_task_get_info(self.0, out))
        }?;
        Ok((info["rank"].as_u64().context("a task has no rank")?.try_into()?, info))
    }

    /// Has the task run this program, whatever the jobspec says.
    pub fn replace_command(&self, app: &App) -> Result<()> {
        // SAFETY: the task and its command are valid during its callback, and the strings are copied.
        unsafe {
            let command = non_null("flux_shell_task_cmd", flux_shell_task_cmd(self.0))?;
            for index in (0..flux_cmd_argc(command)).rev() {
                check("flux_cmd_argv_delete", flux_cmd_argv_delete(command, index))?;
            }
            for argument in &app.argv {
                check(
                    "flux_cmd_argv_append",
                    flux_cmd_argv_append(command, c_text(argument).as_ptr()),
                )?;
            }
            check("flux_cmd_setcwd", flux_cmd_setcwd(command, c_text(&app.cwd).as_ptr())).map(drop)
        }
    }

    pub fn change_environment(&self, changes: &Changes) -> Result<()> {
        // SAFETY: the task and its command are valid during its callback, the names and values are
        // C strings that get copied, and the format takes exactly one.
        unsafe {
            let command = non_null("flux_shell_task_cmd", flux_shell_task_cmd(self.0))?;
            changes.unset.iter().for_each(|name| flux_cmd_unsetenv(command, c_text(name).as_ptr()));
            for (name, value) in &changes.set {
                let (name, value) = (c_text(name), c_text(value));
                let status =
                    flux_cmd_setenvf(command, 1, name.as_ptr(), c"%s".as_ptr(), value.as_ptr());
                check("flux_cmd_setenvf", status)?;
            }
        }
        Ok(())
    }
}

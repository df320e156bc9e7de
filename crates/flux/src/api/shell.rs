//! flux-shell's plugin API.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use anyhow::{Result, ensure};
use flux_pmix_libpmix::owned_text;
use serde_json::Value;

use super::broker::{Broker, Request};
use super::call::{NAME, c_text, checked, take_json};
use super::library;
use super::log::catch_panic;
use super::sys::*;
use super::task::Task;

/// The shell that loaded us. It outlives our callbacks. The raw pointer makes this type not `Send`,
/// which keeps it on the shell's thread.
#[derive(Clone, Copy)]
pub struct Shell(*mut flux_shell_t);

/// One load of the plugin.
pub struct Load {
    pub shell: Shell,
    /// The `conf` that an rc file has given to `plugin.load`, or null.
    pub configuration: Value,
}

/// The arguments of the callback that is running.
pub struct Arguments(*mut flux_plugin_arg_t);

/// Takes a callback's topic, and returns whether it has succeeded.
pub type Handler = fn(Shell, &CStr, &Arguments) -> bool;

impl Arguments {
    pub fn get(&self) -> Result<Value> {
        // SAFETY: the shell lends the arguments for the callback, and the getter allocates its result.
        unsafe {
            take_json("flux_plugin_arg_get", |out| {
                flux_plugin_arg_get(self.0, ABI_PLUGIN_ARG_IN as c_int, out)
            })
        }
    }

    pub fn answer(&self, results: &Value) -> Result<()> {
        let (flags, results) = (ABI_PLUGIN_ARG_OUT as c_int, c_text(&results.to_string()));
        // SAFETY: the shell lends the arguments for the callback, and the text is copied.
        unsafe { checked!(flux_plugin_arg_set(self.0, flags, results.as_ptr())) }.map(drop)
    }
}

unsafe extern "C" fn on_topic(
    plugin: *mut flux_plugin_t,
    topic: *const c_char,
    arguments: *mut flux_plugin_arg_t,
    handler: *mut c_void,
) -> c_int {
    catch_panic(-1, || {
        // SAFETY: the shell passes our plugin, a C string, and the handler that `register` gave it.
        let (shell, topic, handler) = unsafe {
            (
                flux_plugin_get_shell(plugin),
                CStr::from_ptr(topic),
                std::mem::transmute::<*mut c_void, Handler>(handler),
            )
        };
        if !shell.is_null() && handler(Shell(shell), topic, &Arguments(arguments)) { 0 } else { -1 }
    })
}

unsafe extern "C" fn on_unload(work: *mut c_void) {
    catch_panic((), || {
        // SAFETY: `register` made the pointer from this box, and the shell frees it once.
        let (shell, handler) = *unsafe { Box::from_raw(work.cast::<(Shell, fn(Shell))>()) };
        handler(shell)
    })
}

unsafe extern "C" fn on_message(
    handle: *mut flux_t,
    _: *mut flux_msg_handler_t,
    message: *const flux_msg_t,
    handler: *mut c_void,
) {
    // SAFETY: the argument is the function that was registered, and the shell lends its handle and
    // the message for this call.
    catch_panic((), || unsafe {
        std::mem::transmute::<*mut c_void, fn(Request)>(handler)(Request::new(handle, &*message))
    })
}

impl Shell {
    /// Names the plugin, and has the shell call `handler` for each of the topics. The shell calls
    /// `unloaded` when a plugin of the same name replaces this one, and at its own end, when the
    /// `Shell` is no longer valid.
    ///
    /// # Safety
    /// `plugin` is one that the shell is loading.
    pub unsafe fn register(
        plugin: *mut flux_plugin_t,
        topics: &[&'static CStr],
        handler: Handler,
        unloaded: fn(Shell),
    ) -> Result<Load> {
        library::find_in_process()?;
        // SAFETY: the caller's promise. The strings are static, and the argument is only handed back.
        // The plugin lends its configuration as a C string or null.
        unsafe {
            checked!(flux_plugin_set_name(plugin, NAME.as_ptr()))?;
            for topic in topics.iter().map(|topic| topic.as_ptr()) {
                checked!(flux_plugin_add_handler(plugin, topic, Some(on_topic), handler as _))?;
            }
            let shell = Self(checked!(flux_plugin_get_shell(plugin))?);
            let work = Box::into_raw(Box::new((shell, unloaded))).cast();
            checked!(flux_plugin_aux_set(plugin, ptr::null(), work, Some(on_unload)))?;
            let configuration = owned_text(flux_plugin_get_conf(plugin));
            let configuration = serde_json::from_str(configuration.as_deref().unwrap_or("null"))?;
            Ok(Load { shell, configuration })
        }
    }

    pub fn broker(self) -> Result<Broker> {
        // SAFETY: the shell is valid, and keeps its handle open for as long as it lives.
        unsafe { Ok(Broker::new(checked!(flux_shell_get_flux(self.0))?)) }
    }

    /// Null if the option is not set.
    pub fn option(self, name: &CStr) -> Result<Value> {
        // SAFETY: the shell is valid, and the getter allocates its result.
        unsafe {
            take_json("flux_shell_getopt", |out| flux_shell_getopt(self.0, name.as_ptr(), out))
        }
    }

    /// `None` unsets it.
    pub fn set_option(self, name: &CStr, value: Option<&Value>) -> Result<()> {
        let value = value.map(|value| c_text(&value.to_string()));
        let value = value.as_deref().map_or(ptr::null(), CStr::as_ptr);
        // SAFETY: the shell is valid, and copies the C strings.
        unsafe { checked!(flux_shell_setopt(self.0, name.as_ptr(), value)) }.map(drop)
    }

    pub fn info(self) -> Result<Value> {
        // SAFETY: the shell is valid, and the getter allocates its result.
        unsafe { take_json("flux_shell_get_info", |out| flux_shell_get_info(self.0, out)) }
    }

    /// Do not call this before `shell.init`: the shell caches its first answer, and the taskmap may
    /// still change until then.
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
            found.then(|| CStr::from_ptr(xml).to_str().ok())?.map(str::to_owned)
        }
    }

    /// Keeps the shell running after its tasks have ended, until each call has been matched by one of
    /// [`Self::remove_completion_ref`].
    pub fn add_completion_ref(self) -> Result<()> {
        // SAFETY: the shell is valid, and the name holds no conversion.
        unsafe { checked!(flux_shell_add_completion_ref(self.0, NAME.as_ptr())) }.map(drop)
    }

    pub fn remove_completion_ref(self) -> Result<()> {
        // SAFETY: the shell is valid, and the name holds no conversion.
        unsafe { checked!(flux_shell_remove_completion_ref(self.0, NAME.as_ptr())) }.map(drop)
    }

    pub fn signal_tasks(self, signal: i32) {
        // SAFETY: the shell is valid.
        unsafe { flux_shell_killall(self.0, signal) }
    }

    /// Adds a method to the shell's service. Only the job's user and the instance's owner can call it.
    pub fn serve(self, method: &CStr, handler: fn(Request)) -> Result<()> {
        let (name, argument) = (method.as_ptr(), handler as _);
        // SAFETY: the shell is valid and copies the name. It only hands the argument back.
        unsafe { checked!(flux_shell_service_register(self.0, name, Some(on_message), argument)) }
            .map(drop)
    }

    /// Subscribes to one of the events that Flux sends to all of the job's shells.
    pub fn listen(self, event: &CStr, handler: fn(Request)) -> Result<()> {
        let (name, argument) = (event.as_ptr(), handler as _);
        // SAFETY: the shell is valid and copies the name. It only hands the argument back.
        unsafe { checked!(flux_shell_add_event_handler(self.0, name, Some(on_message), argument)) }
            .map(drop)
    }

    /// Adds bytes to a local task's `stdout` or `stderr`, wherever the job sends that.
    pub fn output(self, rank: u32, stream: &CStr, bytes: &[u8]) -> Result<()> {
        let rank = c_text(&rank.to_string());
        // SAFETY: the shell is valid, and the arguments live from here to their destruction. The values
        // are those that the format names, and the arguments take the new JSON string over.
        unsafe {
            let arguments = checked!(flux_plugin_arg_create())?;
            let packed = flux_plugin_arg_pack(
                arguments,
                ABI_PLUGIN_ARG_IN as c_int,
                c"{s:s s:s s:o}".as_ptr(),
                c"stream".as_ptr(),
                stream.as_ptr(),
                c"rank".as_ptr(),
                rank.as_ptr(),
                c"data".as_ptr(),
                json_stringn_nocheck(bytes.as_ptr().cast(), bytes.len()),
            );
            let written = packed >= 0
                && flux_shell_plugstack_call(self.0, c"shell.output".as_ptr(), arguments) >= 0;
            flux_plugin_arg_destroy(arguments);
            ensure!(written, "the shell takes no output for task {rank:?}");
        }
        Ok(())
    }

    pub fn current_task(self) -> Result<Task> {
        // SAFETY: the shell is valid.
        unsafe { checked!(flux_shell_current_task(self.0)) }.map(Task)
    }
}

//! The host for flux-shell: the plugin's callbacks, in the order of the shell's life.

#[path = "api/broker.rs"]
mod broker;
mod describe;
mod discovery;
mod eventlog;
mod exit_timeout;
mod host;
mod jobspec;
mod neighbours;
mod other_jobs;
mod output;
mod plugin;
mod reminder;
mod setxid;
#[path = "api/shell.rs"]
mod shell;
#[path = "api/sys.rs"]
mod sys;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use anyhow::Result;

use crate::job::Level;
use crate::panic_fence;
use plugin::with_plugin;
use shell::{Shell, check};
pub use sys::flux_plugin_t as Plugin;
use sys::*;

const TOPICS: &[&CStr] = &[
    c"shell.init",
    c"task.init",
    c"task.exec",
    c"task.fork",
    c"task.exit",
    c"shell.lost",
    c"shell.exit",
];

/// Keeps no state and starts nothing: rc files may still change the options, or load us again.
///
/// # Safety
/// `plugin` must be a plugin that flux-shell is loading.
pub unsafe fn register(plugin: *mut Plugin) -> c_int {
    // SAFETY: the caller's promise. The strings are static, and the handler takes no data of ours.
    report(|| unsafe {
        check("flux_plugin_set_name", flux_plugin_set_name(plugin, shell::NAME.as_ptr()))?;
        for topic in TOPICS {
            let status =
                flux_plugin_add_handler(plugin, topic.as_ptr(), Some(dispatch), ptr::null_mut());
            check("flux_plugin_add_handler", status)?;
        }
        exit_timeout::lift(Shell::of(plugin)?)
    })
}

unsafe extern "C" fn dispatch(
    plugin: *mut Plugin,
    topic: *const c_char,
    arguments: *mut flux_plugin_arg_t,
    _: *mut c_void,
) -> c_int {
    report(|| {
        // SAFETY: the shell passes our plugin and a C string.
        let (shell, topic) = unsafe { (Shell::of(plugin)?, CStr::from_ptr(topic)) };
        match topic.to_bytes() {
            b"shell.init" if describe::asks_for_pmix(shell)? => {
                setxid::save();
                plugin::start(shell)?;
            }
            b"shell.init" => {
                // A job that has not asked for us must not fail over a piece of advice.
                if let Err(error) =
                    panic_fence(|| reminder::warn_if_pmix_seems_needed(shell)).flatten()
                {
                    output::log(Level::Debug, &format!("cannot tell if PMIx is needed: {error:#}"));
                }
            }
            b"task.init" => {
                // A task that ran without its server would quietly be a job of one rank.
                let mut prepared = Ok(());
                with_plugin(|plugin| {
                    prepared = plugin.prepare_task();
                    Ok(())
                });
                prepared?;
            }
            b"task.exec" => setxid::restore(),
            b"task.fork" => with_plugin(plugin::Plugin::task_forked),
            b"task.exit" => with_plugin(plugin::Plugin::task_exited),
            b"shell.lost" => with_plugin(|plugin| {
                // SAFETY: the shell lends the arguments for this call.
                let arguments = unsafe { shell::arguments(arguments) }?;
                plugin.shell_lost(&arguments)
            }),
            b"shell.exit" => plugin::stop(),
            _ => {}
        }
        Ok(())
    })
}

/// A step that fails ends the shell and the job, with its reason.
fn report(step: impl FnOnce() -> Result<()>) -> c_int {
    match panic_fence(step).flatten() {
        Ok(()) => 0,
        Err(error) => {
            shell::die(&format!("cannot start PMIx: {error:#}"));
            -1
        }
    }
}

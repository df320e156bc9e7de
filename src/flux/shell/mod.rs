//! The host for flux-shell: the plugin's callbacks, in the order of the shell's life.

mod activation;
mod bystander;
mod cut_off;
mod describe;
mod exit_timeout;
mod forwarder;
mod guest;
mod host;
mod installed;
mod launch_plan;
mod neighbours;
mod options;
mod plugin;
mod requests;
mod spawned_ranks;
mod universe;

use std::cell::RefCell;
use std::ffi::{CStr, c_int};

use anyhow::Result;
use serde_json::json;

use super::api::{self, Arguments, Plugin, Shell};
use super::output;
use crate::model::Level;
use crate::process::environment::Changes;
use crate::process::setxid;
use activation::Activation;
use options::ShellOptions;
use plugin::with_plugin;

const TOPICS: &[&CStr] = &[
    c"shell.init",
    c"task.init",
    c"task.exec",
    c"task.fork",
    c"task.exit",
    c"shell.lost",
    c"shell.resource-update",
    c"shell.exit",
    c"mustache.render.pmix-braces",
];

thread_local! {
    static FOR_ALL_TASKS: RefCell<Changes> = RefCell::default();
}

/// Keeps no state and starts nothing: rc files may still change the options, or load us again.
///
/// # Safety
/// `plugin` must be a plugin that flux-shell is loading.
pub unsafe fn register(plugin: *mut Plugin) -> c_int {
    // SAFETY: the caller's promise.
    let shell = unsafe {
        Shell::register(plugin, TOPICS, |shell, topic, arguments| {
            or_die(on_topic(shell, topic, arguments))
        })
    };
    if or_die(shell.and_then(lift_exit_timeout)) { 0 } else { -1 }
}

fn lift_exit_timeout(shell: Shell) -> Result<()> {
    let activation = ShellOptions::read(shell, &shell.info()?)?.activation;
    exit_timeout::lift(shell, activation != Activation::Off)
}

fn init(shell: Shell) -> Result<()> {
    let info = shell.info()?;
    let options = ShellOptions::read(shell, &info)?;
    FOR_ALL_TASKS.set(neighbours::changes_for_all(shell, &options)?);
    // A mistake of the site's fails only the jobs that use PMIx, and one of the user's any job.
    if options.has_pmix_of_user() && options.activation != Activation::Off {
        options.parsed()?;
    }
    if options.activation == Activation::Off {
        if info["rank"] == 0
            && !options.starts_flux
            && let Some(key) = options.users_idle_key()
        {
            let text = format!("pmix.{key} has no effect, as this job gets no PMIx");
            output::log(Level::Warning, &text);
        }
        bystander::start(shell, options.may_trace());
        return Ok(());
    }
    setxid::save();
    let mut must_succeed = options.activation == Activation::Asked;
    let mut plan = launch_plan::follow(shell)?;
    let forwarding = plan.forwarding.take();
    let programs = describe::programs(shell, &info, &options, std::mem::take(&mut plan.apps));
    let started = programs.and_then(|programs| {
        must_succeed = programs.is_known_to_use_pmix;
        let (spec, shm_dir) = describe::node(shell, &info, &options, plan, programs)?;
        requests::serve(shell)?;
        plugin::start(shell, spec, shm_dir, forwarding)
    });
    match started {
        Err(error) if !must_succeed => {
            output::log(Level::Warning, &format!("this job cannot use PMIx: {error:#}"))
        }
        started => started?,
    }
    // Flux has read it by now.
    exit_timeout::lift(shell, false)
}

fn on_topic(shell: Shell, topic: &CStr, arguments: &Arguments) -> Result<()> {
    match topic.to_bytes() {
        b"shell.init" => init(shell)?,
        b"task.init" => {
            FOR_ALL_TASKS.with_borrow(|changes| {
                plugin::change_environment(&shell.current_task()?, changes)
            })?;
            // A task that ran without its server would quietly be a job of one rank.
            let mut prepared = Ok(());
            with_plugin(|plugin| {
                prepared = plugin.prepare_task();
                Ok(())
            });
            prepared?;
        }
        b"task.exec" => {
            setxid::restore();
            plugin::before_exec()?;
        }
        b"shell.resource-update" => with_plugin(plugin::Plugin::follow_time_limit),
        b"task.fork" => {
            bystander::note_task();
            with_plugin(plugin::Plugin::task_forked)
        }
        b"task.exit" => {
            bystander::note_task();
            with_plugin(plugin::Plugin::task_exited)
        }
        b"shell.lost" => with_plugin(|plugin| plugin.shell_lost(&arguments.get()?)),
        b"shell.exit" => {
            with_plugin(plugin::Plugin::kill_abandoned_tasks);
            bystander::stop();
            plugin::stop();
        }
        b"mustache.render.pmix-braces" => arguments.answer(&json!({ "result": "{{" }))?,
        _ => {}
    }
    Ok(())
}

/// A step that fails ends the shell and the job, with its reason.
fn or_die(step: Result<()>) -> bool {
    step.inspect_err(|error| api::log::die(&format!("cannot start PMIx: {error:#}"))).is_ok()
}

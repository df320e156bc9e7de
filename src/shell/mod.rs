//! The host for flux-shell: the plugin's callbacks, in the order of the shell's life.

mod activation;
mod bystander;
mod commands;
mod describe;
mod exception;
mod exit_timeout;
mod exit_timer;
mod forwarder;
mod guest;
mod host;
mod installed;
mod launch_plan;
mod nested_flux;
mod options;
mod orphan_watch;
mod plugin;
mod requests;
mod spawned_ranks;
mod universe;

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_int};

use anyhow::{Context, Result, bail};
use flux_pmix_core::job::{Activation, Level, NodeIndex, Options};
use flux_pmix_flux::api::{self, Arguments, Load, Plugin, Shell};
use flux_pmix_server::rank::environment::Changes;
use flux_pmix_server::rank::limits;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::output;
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
    c"shell.tasks-complete",
    c"shell.exit",
    c"mustache.render.pmix-braces",
];

thread_local! {
    static FOR_ALL_TASKS: RefCell<Changes> = RefCell::default();
    /// How many loads of this plugin the shell holds, until its `shell.init`. A new one replaces the last.
    static LOADS: Cell<u32> = const { Cell::new(0) };
}

/// Registers the callbacks, and starts nothing: rc files may still change the options, or load us again.
///
/// # Safety
/// `plugin` must be a plugin that flux-shell is loading.
pub unsafe fn register(plugin: *mut Plugin) -> c_int {
    let on_topic =
        |shell, topic: &CStr, arguments: &Arguments| or_die(on_topic(shell, topic, arguments));
    // SAFETY: the caller's promise.
    let load = unsafe { Shell::register(plugin, TOPICS, on_topic, on_unload) };
    if or_die(load.and_then(on_load)) { 0 } else { -1 }
}

/// If the plugin is installed in Flux's own prefix, the shell also loads it before any rc file. rc
/// files must find `exit-timeout` as the user left it. So the timer is lifted only when our own rc
/// file loads the plugin, as that file hides the change from the later ones.
fn on_load(Load { shell, configuration }: Load) -> Result<()> {
    LOADS.set(LOADS.get() + 1);
    let activation = ShellOptions::read(shell, &shell.info()?)?.activation;
    if configuration["takes_exit_timer"] == true {
        exit_timeout::lift(shell, activation != Activation::Off)?;
    }
    Ok(())
}

/// If another plugin named pmix has replaced this one, the job needs Flux's exit timer again.
fn on_unload(shell: Shell) {
    if LOADS.replace(LOADS.get().saturating_sub(1)) == 1 {
        or_die(exit_timeout::lift(shell, false));
    }
}

fn init(shell: Shell) -> Result<()> {
    LOADS.set(0);
    installed::hold_command();
    let info = shell.info()?;
    if info["rank"] == 0 && exit_timeout::is_lifted(shell)? {
        exit_timer::start(shell, info["jobid"].as_u64().context("no job id")?)?;
    }
    let options = ShellOptions::read(shell, &info)?;
    FOR_ALL_TASKS.set(nested_flux::changes_for_all(shell, &options)?);
    if options.activation != Activation::Off && serve(shell, &info, &options)? {
        requests::serve(shell)?;
    } else {
        only_inspect(shell, &info, &options);
    }
    if options.activation == Activation::Off
        && info["rank"] == 0
        && !options.starts_flux
        && let Some(key) = options.users_ineffective_key()
    {
        output::log(Level::Warning, &format!("pmix.{key} has no effect, as this job gets no PMIx"));
    }
    // Flux has read `exit-timeout` by now, so the option can be put back.
    exit_timeout::lift(shell, false)
}

/// A job without PMIx runs even if its `pmix.*` options are bad. It is then not traced, as they may have been
/// meant to forbid that.
fn only_inspect(shell: Shell, info: &Value, given: &ShellOptions) {
    let options = given.parsed().unwrap_or_else(|error| {
        if info["rank"] == 0 && given.has_pmix_of_user() {
            output::log(Level::Warning, &format!("this job is not watched for hangs: {error:#}"));
        }
        Options { tracing: false, ..Options::default() }
    });
    let started = describe::bystander(shell, info, options)
        .and_then(|(job, overlay)| bystander::start(shell, job, overlay));
    if let Err(error) = started {
        output::log(Level::Debug, &format!("cannot inspect the tasks: {error:#}"));
    }
}

/// Sets PMIx up for the job. If that fails for a job that is not known to use PMIx, warns and returns false.
fn serve(shell: Shell, info: &Value, options: &ShellOptions) -> Result<bool> {
    // A bad `pmix.*` option from the user fails any job. One from the site fails only the jobs that use PMIx.
    if options.has_pmix_of_user() {
        options.parsed()?;
    }
    limits::make_room_for(0);
    let mut must_succeed = options.activation == Activation::Asked;
    let mut plan = launch_plan::follow(shell, info)?;
    let forwarding = plan.forwarding.take();
    let programs = describe::programs(shell, info, options, std::mem::take(&mut plan.apps));
    let started = programs.and_then(|programs| {
        must_succeed = programs.activation.is_on();
        let (spec, shm_dir) = describe::node(shell, info, options, plan, programs)?;
        plugin::start(shell, spec, shm_dir, forwarding)
    });
    match started {
        Err(error) if !must_succeed => {
            output::log(Level::Warning, &format!("this job cannot use PMIx: {error:#}"));
            Ok(false)
        }
        started => started.map(|()| true),
    }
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
            plugin::before_exec()?;
            limits::restore_for_rank();
        }
        b"shell.resource-update" => {
            bystander::follow_time_limit();
            with_plugin(plugin::Plugin::follow_time_limit)
        }
        b"task.fork" => {
            bystander::note_task();
            with_plugin(plugin::Plugin::task_forked)
        }
        b"task.exit" => {
            bystander::note_task();
            with_plugin(plugin::Plugin::task_exited)
        }
        b"shell.lost" => {
            let shell_rank = u32::deserialize(&arguments.get()?["shell_rank"])?;
            exit_timer::on_shell_lost(shell_rank);
            with_plugin(|plugin| plugin.shell_lost(NodeIndex(shell_rank)))
        }
        b"shell.tasks-complete" => exit_timer::stop(),
        b"shell.exit" => {
            with_plugin(plugin::Plugin::kill_abandoned_tasks);
            bystander::stop();
            exit_timer::stop();
            plugin::stop();
        }
        b"mustache.render.pmix-braces" => arguments.answer(&json!({ "result": "{{" }))?,
        _ => bail!("the shell has called {topic:?}, which we have not registered"),
    }
    Ok(())
}

/// A step that fails ends the shell and the job, with its reason.
fn or_die(step: Result<()>) -> bool {
    step.inspect_err(|error| api::log::die(&format!("cannot start PMIx: {error:#}"))).is_ok()
}

//! The plugin's state in a shell whose job uses PMIx, and its part in the shell's reactor.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use serde_json::{Value, json};

use super::broker::{self, Broker, Watcher};
use super::host::{FluxHost, METHOD, PING};
use super::other_jobs::fatal_exception;
use super::output;
use super::shell::Shell;
use super::sys::*;
use super::{describe, eventlog, exit_timeout};
use crate::job::{Ending, JobId, Level};
use crate::node::{Host, Node, ScratchDir};
use crate::panic_fence;
use crate::protocol::{Input, wire};

/// How long a shell without tasks waits for the leader's word before it also watches for a fatal
/// exception, after which that word may never come. Most jobs thus spare Flux a watch per shell.
const WATCH_DELAY: Duration = Duration::from_millis(500);

thread_local! {
    /// Without a destructor, as glibc would run that before our exit handler.
    static PLUGIN: ManuallyDrop<RefCell<Option<Plugin>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

type Planned = Box<dyn FnOnce() -> Result<()>>;

pub struct Plugin {
    pub node: Node,
    pub host: FluxHost,
    reactor_running: bool,
    tasks_running: u32,
    /// Work that is due at a time.
    planned: Vec<(Instant, Planned)>,
    _watchers: [Watcher; 2],
    wakeups: Arc<EventFd>,
    timer: TimerFd,
    timer_set_for: Option<Instant>,
    _shm_dir: ScratchDir,
}

/// Runs `body` if the plugin is running. An error or a panic fails the job, with its reason.
pub fn with_plugin(body: impl FnOnce(&mut Plugin) -> Result<()>) {
    PLUGIN.with(|slot| {
        let Ok(mut slot) = slot.try_borrow_mut() else { return };
        let Some(plugin) = slot.as_mut() else { return };
        let outcome = panic_fence(|| body(plugin).and_then(|()| plugin.set_timer()));
        if let Err(error) = outcome.flatten() {
            plugin.host.fail(1, &format!("PMIx failed: {error:#}"));
            plugin.host.release();
        }
    });
}

/// For callbacks that only have something to tell the node.
pub fn deliver(input: Input) {
    with_plugin(|plugin| {
        plugin.handle(input);
        Ok(())
    });
}

pub fn start(shell: Shell) -> Result<()> {
    let (job, shm_dir) = describe::job(shell)?;
    let mut host = FluxHost::new(shell, job.map.id)?;
    let wakeups = Arc::new(
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).context("eventfd")?,
    );
    let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
    let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags).context("timerfd")?;
    let watchers =
        [host.broker.watch(&wakeups, Some(on_wakeup))?, host.broker.watch(&timer, Some(on_timer))?];
    shell.serve(METHOD, Some(on_message))?;
    shell.serve(PING, Some(broker::acknowledge))?;
    shell.serve(output::METHOD, Some(on_output))?;
    if job.map.fault_tolerant && job.index == 0 {
        // Flux ends a job when it loses a critical shell, and by default all are.
        let critical = json!({ "id": job.map.id, "ranks": "0" });
        host.broker
            .call(c"job-exec.critical-ranks", 0, &critical)?
            .get()
            .context("job-exec.critical-ranks")?;
    }
    // The reactor starts only when all shells have started their tasks, and this shows when it has.
    wakeups.write(1)?;

    let (tasks_running, bell) = (job.local_ranks().len(), wakeups.clone());
    // Writing fails only if the counter is full, and then the reactor is due to wake anyway.
    let wake = Box::new(move || _ = bell.write(1));
    let overlay = describe::overlay(host.broker, &job)?;
    let mut node = Node::start(job, overlay, wake, &mut host)?;
    if let Some(timeout) = exit_timeout::taken_over(shell)? {
        node.set_exit_timeout(timeout);
    }
    let plugin = Plugin {
        node,
        host,
        reactor_running: false,
        tasks_running,
        planned: Vec::new(),
        _watchers: watchers,
        wakeups,
        timer,
        timer_set_for: None,
        _shm_dir: shm_dir,
    };
    PLUGIN.with(|slot| slot.replace(Some(plugin)));

    // The shell often ends by calling `exit`, without its `shell.exit` callbacks.
    extern "C" fn stop_at_exit() {
        let _ = panic_fence(stop);
    }
    // SAFETY: the handler stays mapped, as this library is never unloaded.
    unsafe { libc::atexit(stop_at_exit) };
    Ok(())
}

pub fn stop() {
    if let Some(mut plugin) = PLUGIN.with(|slot| slot.try_borrow_mut().ok()?.take()) {
        output::do_without_leader();
        plugin.node.stop(&mut plugin.host);
    }
}

impl Plugin {
    pub fn handle(&mut self, input: Input) {
        self.node.handle(input, &mut self.host);
    }

    pub fn prepare_task(&mut self) -> Result<()> {
        let task = self.host.shell.current_task()?;
        let (rank, job) = (task.info()?.0, self.node.job());
        // A jobspec has only one command.
        if let Some((_, app)) = job.app_of(rank).filter(|_| job.parent.is_some()) {
            task.replace_command(app)?;
        }
        task.change_environment(&self.node.environment(rank)?)
    }

    pub fn task_forked(&mut self) -> Result<()> {
        let (rank, info) = self.host.shell.current_task()?.info()?;
        let pid = info["pid"].as_i64().unwrap_or(0) as i32;
        self.handle(Input::Forked { rank, pid });
        Ok(())
    }

    pub fn task_exited(&mut self) -> Result<()> {
        let (rank, info) = self.host.shell.current_task()?.info()?;
        let status = info["wait_status"].as_i64().map(|status| status as i32);
        self.tasks_running = self.tasks_running.saturating_sub(1);
        if self.tasks_running == 0 && self.node.job().index != 0 {
            output::divert_to_leader(self.host.broker, self.node.job().map.leader());
        }
        self.handle(Input::Exited(rank, status.map_or(Ending::Code(1), Ending::from_wait_status)));
        if self.tasks_running == 0 && self.host.holding {
            let (broker, job) = (self.host.broker, self.host.job);
            self.after(WATCH_DELAY, move || release_on_fatal_exception(broker, job));
        }
        Ok(())
    }

    /// Flux tells the leader alone.
    pub fn shell_lost(&mut self, arguments: &Value) -> Result<()> {
        let index = arguments["shell_rank"].as_u64().and_then(|index| index.try_into().ok());
        let node = index.and_then(|index| self.node.job().map.nodes.nth(index));
        self.handle(Input::NodeLost(node.context("Flux lost a shell that the job does not have")?));
        Ok(())
    }

    fn timer_expired(&mut self) -> Result<()> {
        self.timer.unset()?;
        self.timer_set_for = None;
        self.handle(Input::Tick);
        let now = Instant::now();
        self.planned.extract_if(.., |(time, _)| *time <= now).try_for_each(|(_, work)| work())
    }

    pub fn after(&mut self, delay: Duration, work: impl FnOnce() -> Result<()> + 'static) {
        self.planned.push((Instant::now() + delay, Box::new(work)));
    }

    fn set_timer(&mut self) -> Result<()> {
        let next = self.planned.iter().map(|&(time, _)| time).chain(self.node.deadline()).min();
        if let Some(time) = next.filter(|_| next != self.timer_set_for) {
            // A delay of zero would disarm the timer.
            let delay = time.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
            self.timer.set(Expiration::OneShot(delay.into()), TimerSetTimeFlags::empty())?;
            self.timer_set_for = next;
        }
        Ok(())
    }
}

fn release_on_fatal_exception(broker: Broker, job: JobId) -> Result<()> {
    eventlog::follow(broker, job, eventlog::MAIN, |event| {
        if event.as_ref().and_then(fatal_exception).is_some() {
            with_plugin(|plugin| {
                plugin.host.release();
                Ok(())
            });
        }
    })
}

extern "C" fn on_wakeup(_: *mut flux_reactor_t, _: *mut flux_watcher_t, _: c_int, _: *mut c_void) {
    with_plugin(|plugin| {
        // An empty counter only means that the upcalls were collected early.
        let _ = plugin.wakeups.read();
        let running = std::mem::replace(&mut plugin.reactor_running, true);
        plugin.handle(if running { Input::Tick } else { Input::Launched });
        Ok(())
    });
}

extern "C" fn on_timer(_: *mut flux_reactor_t, _: *mut flux_watcher_t, _: c_int, _: *mut c_void) {
    with_plugin(Plugin::timer_expired);
}

unsafe extern "C" fn on_message(
    _: *mut flux_t,
    _: *mut flux_msg_handler_t,
    request: *const flux_msg_t,
    _: *mut c_void,
) {
    with_plugin(|plugin| {
        // SAFETY: the shell lends the message for this call.
        match unsafe { broker::payload(request) }
            .and_then(|bytes| wire::check_size(bytes.len()).map(|()| bytes))
        {
            Ok(bytes) => plugin.handle(Input::Received(Bytes::copy_from_slice(bytes))),
            Err(error) => refuse(error),
        }
        Ok(())
    });
}

unsafe extern "C" fn on_output(
    _: *mut flux_t,
    _: *mut flux_msg_handler_t,
    request: *const flux_msg_t,
    _: *mut c_void,
) {
    with_plugin(|plugin| {
        let (shell, rank) =
            (plugin.host.shell, plugin.node.job().local_ranks().first().unwrap_or(0));
        // SAFETY: the shell lends the message for this call.
        unsafe { broker::payload(request) }
            .and_then(|message| output::take_relayed(shell, rank, message))
            .unwrap_or_else(refuse);
        Ok(())
    });
}

fn refuse(error: anyhow::Error) {
    output::log(Level::Error, &format!("refused a message: {error:#}"));
}

//! The plugin's state in a shell whose job may use PMIx, and its part in the shell's reactor.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use flux_pmix_core::input::{Input, Time};
use flux_pmix_core::job::{Ending, Failure, JobId, Level, NodeIndex, NodeSpec, Origin, Proc, Rank};
use flux_pmix_flux::api::log::catch_panic;
use flux_pmix_flux::api::{Broker, Shell, Task, Timer, Watcher};
use flux_pmix_flux::formats::events::fatal_exception;
use flux_pmix_flux::formats::forwarding::Forwarding;
use flux_pmix_flux::formats::{events, plan, resource_set, service};
use flux_pmix_server::node::{Host, Node};
use flux_pmix_server::rank::binding::Binding;
use flux_pmix_server::rank::environment::Changes;
use flux_pmix_server::rank::job_dir::{DeletionWatch, JobDir};
use flux_pmix_server::rank::redirection::{Redirection, Taken};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use serde_json::{Value, json};

use super::forwarder::{self, Forwarder};
use super::host::FluxHost;
use crate::jobs::eventlog;
use crate::mailbox::{self, Mail, Work};
use crate::output;

/// How long a shell whose tasks have ended waits for the leader to release it, before it also watches for a
/// fatal exception, after which the release may never come. Most jobs thus spare Flux a watch per shell.
const WATCH_DELAY: Duration = Duration::from_millis(500);

thread_local! {
    /// Without a destructor, as glibc would run that before our exit handler.
    static PLUGIN: ManuallyDrop<RefCell<Option<Plugin>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

pub struct Plugin {
    pub node: Node,
    pub host: FluxHost,
    /// Whether the ranks' programs come from `pmix-plan`, and replace the jobspec's command.
    sets_programs: bool,
    reactor_running: bool,
    tasks_running: u32,
    /// Work that is due at a time.
    delayed_work: Vec<(Time, Work)>,
    timer: Timer,
    timer_set_for: Option<Time>,
    /// Kept only because a watcher stops when it is dropped.
    _watchers: Vec<Watcher>,
    /// Watches the port for the first connection, until the server has started.
    port_watcher: Option<Watcher>,
    /// libpmix's thread writes to this when there are upcalls.
    wakeups: Arc<EventFd>,
    /// The CPUs for the task that is being started, if we bind it and Flux does not.
    task_binding: Option<Binding>,
    /// The streams of the task that is being started, if we take them over from Flux.
    redirection: Option<Redirection>,
    /// Notices the deletion of `shm_dir`, once a rank uses it. The `Watcher` comes first, so that
    /// it is dropped before its descriptor is closed.
    shm_watch: Option<(Watcher, DeletionWatch)>,
    shm_dir: JobDir,
}

/// Runs `body` if the plugin is running, and then reads the mailbox. An error or a panic fails the
/// job, with its reason.
pub fn with_plugin(body: impl FnOnce(&mut Plugin) -> Result<()>) {
    PLUGIN.with(|slot| {
        // If the plugin is in use further up the stack, that call will read the mailbox.
        let Ok(mut slot) = slot.try_borrow_mut() else { return };
        let Some(plugin) = slot.as_mut() else { return };
        plugin.attempt(body);
        while let Some(mail) = mailbox::next() {
            plugin.attempt(|plugin| plugin.read(mail));
        }
        if plugin.port_watcher.take_if(|_| plugin.node.unattended_port().is_none()).is_some() {
            plugin.watch_shm_dir_if_used();
        }
        plugin.set_timer();
    });
}

/// Whether the protocol, and not `exit_timer`, ends the job after a task's exit.
pub fn runs_exit_timer() -> bool {
    PLUGIN.with(|slot| {
        slot.try_borrow().is_ok_and(|it| it.as_ref().is_some_and(|it| it.node.runs_exit_timer()))
    })
}

pub fn start(
    shell: Shell,
    spec: NodeSpec,
    shm_dir: JobDir,
    forwarding: Option<Forwarding>,
) -> Result<()> {
    let (job, mut host) = (spec.job.clone(), FluxHost::new(shell, &spec)?);
    if let (Some(Origin { spawner, .. }), true) = (&job.origin, job.is_leader()) {
        let (topic, claim) = (service::topic(spawner.job, service::CLAIM), json!(job.map.name));
        let answer = host.broker.call(&topic, spawner.node, &claim)?.get();
        let is_wanted =
            answer.context("the job that spawned this one does not answer")?["wanted"] == true;
        ensure!(is_wanted, "the job that spawned this one no longer wants it");
    }
    host.forwarder = forwarding
        .map(|forwarding| Forwarder::start(forwarding, job.map.nodes.len()))
        .transpose()?;
    let wakeups = Arc::new(
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).context("eventfd")?,
    );
    let watchers = vec![
        Watcher::while_readable(host.broker, &wakeups, || with_plugin(Plugin::on_wakeup))?,
        Watcher::on_signal(host.broker, libc::SIGINT, on_signal::<{ libc::SIGINT }>)?,
        Watcher::on_signal(host.broker, libc::SIGTERM, on_signal::<{ libc::SIGTERM }>)?,
        Watcher::on_signal(host.broker, libc::SIGALRM, on_signal::<{ libc::SIGALRM }>)?,
    ];
    let timer = Timer::new(host.broker, || with_plugin(Plugin::on_timer))?;
    mailbox::open(|| with_plugin(|_| Ok(())));
    // The reactor starts only when all shells have started their tasks, so this first wake-up tells
    // us that they have.
    wakeups.write(1)?;

    let (tasks_running, threads_wakeups) = (job.local_ranks().len(), wakeups.clone());
    // Writing fails only if the counter is full, and then the reactor is due to wake anyway.
    let wake = Box::new(move || _ = threads_wakeups.write(1));
    let node = Node::new(spec, wake, &mut host)?;
    let on_connection = || with_plugin(Plugin::on_connection);
    let port_watcher = node
        .unattended_port()
        .map(|port| Watcher::while_readable(host.broker, port, on_connection));
    let mut plugin = Plugin {
        node,
        host,
        sets_programs: !shell.option(plan::OPTION)?.is_null(),
        reactor_running: false,
        tasks_running,
        delayed_work: Vec::new(),
        timer,
        timer_set_for: None,
        _watchers: watchers,
        port_watcher: port_watcher.transpose()?,
        wakeups,
        task_binding: None,
        redirection: None,
        shm_watch: None,
        shm_dir,
    };
    let followed = plugin.follow_time_limit();
    PLUGIN.with(|slot| slot.replace(Some(plugin)));

    // The shell often ends by calling `exit`, without its `shell.exit` callbacks.
    extern "C" fn stop_at_exit() {
        catch_panic((), stop)
    }
    // SAFETY: the handler stays mapped, as this library is never unloaded.
    unsafe { libc::atexit(stop_at_exit) };
    followed
}

/// Flux ends a job by signalling its shells, each of which passes the signal on to its tasks.
fn on_signal<const SIGNAL: i32>() {
    mailbox::deliver(Input::Signal { signal: SIGNAL, terminates: true });
}

pub fn stop() {
    if let Some(mut plugin) = PLUGIN.with(|slot| slot.try_borrow_mut().ok()?.take()) {
        if plugin.node.activation().is_on() {
            catch_late_signals();
        }
        (plugin.port_watcher, plugin.shm_watch) = (None, None);
        output::do_without_leader();
        if let Err(error) = plugin.host.children.cancel_all() {
            output::log(Level::Warning, &format!("cannot cancel the spawned jobs: {error:#}"));
        }
        plugin.node.stop(&mut plugin.host);
        if let Some(Err(error)) = plugin.host.forwarder.map(|it| it.finish(plugin.host.broker)) {
            output::log(Level::Warning, &format!("the last output is lost: {error:#}"));
        }
    }
}

/// A signal that comes after the reactor has stopped would kill the shell when that unblocks signals,
/// just before it removes the job's directory. Flux sends such a signal after each exception, while
/// we are stopping.
fn catch_late_signals() {
    // Unlike "ignore", a handler is not passed on to a program that another plugin may still run.
    extern "C" fn do_nothing(_: libc::c_int) {}
    let action =
        SigAction::new(SigHandler::Handler(do_nothing), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGALRM] {
        // SAFETY: the handler does nothing, and stays mapped. This fails only for a bad signal.
        let _ = unsafe { sigaction(signal, &action) };
    }
}

/// Runs in a task's own process, between fork and exec, where nothing else of the plugin may run.
pub fn before_exec() -> Result<()> {
    PLUGIN.with(|slot| {
        let Some(plugin) = &*slot.try_borrow()? else { return Ok(()) };
        if plugin.node.job().options.hold {
            // Under Yama, gdb may attach only where it has been invited. Without Yama this fails.
            // SAFETY: the call takes numbers alone.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0) };
        }
        plugin.redirection.iter().try_for_each(Redirection::replace_streams)?;
        plugin
            .task_binding
            .iter()
            .try_for_each(Binding::apply)
            .context("cannot bind a rank to its CPUs or their memory")
    })
}

pub fn change_environment(task: &Task, changes: &Changes) -> Result<()> {
    changes.unset.iter().try_for_each(|name| task.unset_variable(name))?;
    changes.set.iter().try_for_each(|(name, value)| task.set_variable(name, value))
}

impl Plugin {
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = flux_pmix_libpmix::catch_panic(|| step(self)).flatten() {
            self.node.end_job(Failure::new(format!("PMIx failed: {error:#}")), &mut self.host);
            self.host.release();
        }
    }

    pub fn handle(&mut self, input: Input) {
        if let Input::Signal { terminates: true, .. } = input {
            self.host.forwarder.iter().for_each(Forwarder::stop_blocking);
        }
        self.node.handle(input, &mut self.host);
    }

    fn read(&mut self, mail: Mail) -> Result<()> {
        match mail {
            Mail::Input(input) => self.handle(input),
            Mail::Output(owner, stream, lines) => self.host.output(owner, stream, &lines),
            Mail::JobSignal(signal) => {
                self.handle(Input::Signal { signal, terminates: false });
                self.host.children.signal(signal)?;
            }
            Mail::After(delay, work) => self.delayed_work.push((self.host.now() + delay, work)),
            Mail::Engaged => self.on_engaged(),
            Mail::Release => self.host.release(),
            Mail::Failure(error) => return Err(error),
        }
        Ok(())
    }

    pub fn follow_time_limit(&mut self) -> Result<()> {
        let info = self.host.shell.info()?;
        self.handle(Input::TimeLeft(resource_set::time_left(&info)));
        let expiration = resource_set::expiration(&info);
        expiration.map_or(Ok(()), |time| self.host.children.set_expiration(time))
    }

    /// The task of the running callback, its rank, and all that the shell says of it.
    fn current_task(&self) -> Result<(Task, Proc, Value)> {
        let task = self.host.shell.current_task()?;
        let info = task.info()?;
        let rank = info["rank"].as_u64().context("a task has no rank")?.try_into()?;
        Ok((task, Proc { job: self.node.job().map.name, rank }, info))
    }

    /// A spawn or `mpiexec` may name several programs, and a jobspec only one.
    fn set_program(&self, task: &Task, rank: Rank) -> Result<()> {
        let Some((_, app)) = self.node.job().app_of(rank).filter(|_| self.sets_programs) else {
            return Ok(());
        };
        // Flux expands each argument as a mustache template, once. Our tag `{{pmix-braces}}` expands
        // to `{{`, so the user's braces survive.
        let argv = app.argv.iter().map(|word| word.replace("{{", "{{pmix-braces}}"));
        task.replace_command(&argv.collect::<Vec<_>>(), &app.cwd)
    }

    pub fn prepare_task(&mut self) -> Result<()> {
        let (task, Proc { rank, .. }, _) = self.current_task()?;
        self.set_program(&task, rank)?;
        let launch = self.node.launch_of(rank)?;
        let cpus = launch.cpus.filter(|_| launch.job.is_bound_by_us());
        self.task_binding = cpus.map(|cpus| Binding::new(launch.job, cpus)).transpose()?;
        let taken = self.host.forwarder.as_ref().map_or(Taken::Nothing, |it| it.streams_of(rank));
        self.redirection = Redirection::prepare(launch.job, taken)?;
        change_environment(&task, &launch.environment)
    }

    pub fn task_forked(&mut self) -> Result<()> {
        let (_, proc, info) = self.current_task()?;
        self.handle(Input::Forked(proc, info["pid"].as_i64().unwrap_or(0) as i32));
        // To mpiexec, a spawned job's output is that of the rank that it descends from.
        let rank = self.node.job().origin.as_ref().map_or(proc.rank, |origin| origin.output.rank);
        forwarder::connect(self.host.forwarder.as_ref(), rank, self.redirection.take())
    }

    pub fn task_exited(&mut self) -> Result<()> {
        let (_, proc, info) = self.current_task()?;
        let status = info["wait_status"].as_i64().map(|status| status as i32);
        self.tasks_running = self.tasks_running.saturating_sub(1);
        if self.tasks_running == 0 && !self.node.job().is_leader() {
            output::divert_to_leader(self.host.broker, self.node.job().map.leader());
        }
        self.handle(Input::Exited(proc, status.map_or(Ending::Code(1), Ending::from_wait_status)));
        self.await_release_or_exception();
        Ok(())
    }

    fn await_release_or_exception(&self) {
        if self.tasks_running == 0 && self.host.holds_completion_ref {
            let (broker, job) = (self.host.broker, self.host.job);
            let watch = Box::new(move || release_on_fatal_exception(broker, job));
            mailbox::post(Mail::After(WATCH_DELAY, watch));
        }
    }

    fn on_connection(&mut self) -> Result<()> {
        let restored = self.restore_shm_dir();
        self.node.on_connection(&mut self.host);
        restored
    }

    fn on_engaged(&mut self) {
        self.await_release_or_exception();
        self.watch_shm_dir_if_used();
    }

    /// No rank uses the directory before it connects. A job whose ranks never do is spared the watch, as
    /// the kernel takes about 10 ms to close one.
    fn watch_shm_dir_if_used(&mut self) {
        let is_used = self.node.activation().is_on() && self.node.unattended_port().is_none();
        if is_used
            && self.shm_watch.is_none()
            && let Err(error) = self.watch_shm_dir()
        {
            let text =
                format!("cannot watch /dev/shm, so a logout may break shared windows: {error:#}");
            output::log(Level::Debug, &text);
        }
    }

    fn watch_shm_dir(&mut self) -> Result<()> {
        let (watch, on_deletion) = (self.shm_dir.watch()?, || with_plugin(Plugin::restore_shm_dir));
        let watcher = Watcher::while_readable(self.host.broker, &watch, on_deletion)?;
        self.shm_watch = Some((watcher, watch));
        self.restore_shm_dir()
    }

    fn restore_shm_dir(&mut self) -> Result<()> {
        self.shm_watch.iter().for_each(|(_, watch)| watch.clear());
        if self.shm_dir.restore()? { self.node.restore_shm_dirs() } else { Ok(()) }
    }

    /// A shell whose broker has died exits at once, and would leave its tasks running.
    pub fn kill_abandoned_tasks(&mut self) -> Result<()> {
        if self.tasks_running > 0 && self.node.activation().is_on() {
            self.host.shell.signal_tasks(libc::SIGKILL);
        }
        Ok(())
    }

    /// Called only on the leader, as Flux tells no other shell of a lost one.
    pub fn shell_lost(&mut self, node: NodeIndex) -> Result<()> {
        let broker = self.node.job().map.broker_of(node);
        self.handle(Input::NodeLost(
            broker.context("Flux lost a shell that the job does not have")?,
        ));
        Ok(())
    }

    fn on_wakeup(&mut self) -> Result<()> {
        // An empty counter only means that the upcalls were collected early.
        let _ = self.wakeups.read();
        let running = std::mem::replace(&mut self.reactor_running, true);
        self.handle(if running { Input::Tick } else { Input::Launched(self.node.job().map.name) });
        Ok(())
    }

    fn on_timer(&mut self) -> Result<()> {
        self.timer_set_for = None;
        self.handle(Input::Tick);
        let now = self.host.now();
        self.delayed_work.extract_if(.., |(time, _)| *time <= now).try_for_each(|(_, work)| work())
    }

    fn set_timer(&mut self) {
        let next =
            self.delayed_work.iter().map(|&(time, _)| time).chain(self.node.deadline()).min();
        if let Some(time) = next
            && self.timer_set_for.replace(time) != next
        {
            self.timer.set(time.saturating_sub(self.host.now()));
        }
    }
}

fn release_on_fatal_exception(broker: Broker, job: JobId) -> Result<()> {
    eventlog::follow(broker, job, events::MAIN, |event| {
        if event.as_ref().and_then(fatal_exception).is_some() {
            mailbox::post(Mail::Release);
        }
    })
}

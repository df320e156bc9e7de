//! The embedded server's life: start, the job's registration, and a stop that cannot deadlock.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CString, c_char, c_void};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use flux_pmix_core::exchange::Wait;
use flux_pmix_core::input::Input;
use flux_pmix_core::job::{Address, JobMap, JobSpec, Level, Namespace, NodeSpec, Proc, Rank};
use flux_pmix_core::machine::{LocalPlacement, Machine};
use flux_pmix_core::notation::IdSet;
use flux_pmix_core::requests::{Committed, Notification};
use flux_pmix_libpmix::sys::*;
use flux_pmix_libpmix::without_signals;
use nix::unistd::{getegid, geteuid};

use super::completion::{end_callbacks, on_progress_thread};
use super::descriptors::check_descriptors;
use super::guard::catch_panic;
use super::init::init;
use super::library::Library;
use super::port::{Connection, Port};
use super::topology::Topology;
use super::upcalls::{forget_gets_from, has_gets_from};
use super::values::infos::{Infos, to_pmix_proc};
use super::values::view;
use super::{components, inbox, keys, notify, quirks, sockets, upcalls};
use crate::rank::limits::without_file_size_limit;

/// See `Quirk::FinalizeHangs`.
const STOP_DEADLINE: Duration = Duration::from_millis(1500);

/// libpmix holds 70 kB for a job's keys, so only this many of the jobs that have ended keep theirs.
const RECENTLY_ENDED: usize = 8;

/// The running server. It owns its event handler and namespaces, so only [`Server::stop`] can end
/// them, in the one safe order.
pub struct Server {
    library: &'static Library,
    /// The job that the host has started.
    first_job: Arc<JobSpec>,
    topology: Option<Topology>,
    handler: Option<usize>,
    /// The registered namespaces, as a set of indexes for each home. The sets stay small however many jobs
    /// are spawned.
    namespaces: BTreeMap<Address, IdSet>,
    /// The jobs that have ended and still have their keys, the oldest first.
    recently_ended: VecDeque<Namespace>,
}

impl Server {
    /// No other thread may be using the environment. No rank is served until [`Server::admit_ranks`].
    pub fn start(library: &'static Library, node: &NodeSpec, port: &Port) -> Result<Self> {
        let job = &node.job;
        check_descriptors()?;
        for line in quirks::workarounds_for(library.version) {
            inbox::log(Level::Debug, line);
        }
        sockets::install(library, &port.listener, job.map.fault_tolerant)?;
        let on_unfit = |error| {
            let text = format!("discovering the topology, as the host's is unfit: {error:#}");
            inbox::log(Level::Debug, text);
        };
        let topology = Topology::load(&library.handle, node.topology.as_deref(), on_unfit)
            .inspect_err(|error| {
                inbox::log(Level::Warning, format!("ranks get no topology: {error:#}"))
            })
            .ok();
        let _ = std::fs::remove_file(&port.rendezvous_file);
        without_file_size_limit(|| init(library, job, topology.as_ref()))?;
        if job.is_leader() {
            for (name, value) in components::corrections(&job.variables) {
                let text = format!(
                    "{name} rules out all that the PMIx server offers, so ranks get {name}={value}"
                );
                inbox::log(Level::Warning, text);
            }
        }
        let mut server = Self {
            library,
            first_job: job.clone(),
            topology,
            handler: None,
            namespaces: BTreeMap::new(),
            recently_ended: VecDeque::new(),
        };
        match server.register_event_handler() {
            Ok(()) => Ok(server),
            // The registration's error is the cause, so an error from stopping is dropped.
            Err(error) => server.stop().or(Ok(())).and(Err(error)),
        }
    }

    fn register_event_handler(&mut self) -> Result<()> {
        let register = self.library.api.PMIx_Register_event_handler;
        let (codes, infos, handler) =
            (ptr::null_mut(), ptr::null_mut(), Some(upcalls::on_event as _));
        // SAFETY: no codes make a default handler, and without a callback the call blocks.
        let id = unsafe { register(codes, 0, infos, 0, handler, None, ptr::null_mut()) };
        self.handler = usize::try_from(id).ok();
        self.library.check("PMIx_Register_event_handler", id.min(SUCCESS))
    }

    /// The machine's topology. It is empty if libpmix's hwloc cannot be used.
    pub fn machine(&self) -> Arc<Machine> {
        self.topology.as_ref().map(|topology| topology.machine.clone()).unwrap_or_default()
    }

    /// Registers a job that has ranks here. New connections then wait for [`Server::admit_ranks`], as
    /// libpmix gives all of a job's ranks the keys that it had when the first connected.
    pub fn add_job(
        &mut self,
        job: &JobSpec,
        placement: &LocalPlacement,
        omits_remote_keys: bool,
    ) -> Result<()> {
        let (name, ranks) = (job.map.name, job.local_ranks());
        ensure!(ranks.len() <= 1 << 16, "PMIx cannot number {} ranks on one node", ranks.len());
        sockets::hold_connections(true);
        let topology = self.topology.as_ref();
        let mut keys = keys::of_job(
            self.library,
            job,
            &self.first_job,
            topology,
            placement,
            omits_remote_keys,
        );
        if job.options.hold {
            keys.flag(PMIX_DEBUG_STOP_IN_INIT, true);
        }
        self.register_namespace(name, ranks.len(), keys)?;
        let (uid, gid, none) = (geteuid().as_raw(), getegid().as_raw(), ptr::null_mut());
        for proc in ranks.iter().map(|rank| to_pmix_proc(Proc { job: name, rank })) {
            let register = self.library.api.PMIx_server_register_client;
            // SAFETY: without a callback the call blocks, so the process outlives its use.
            let status = unsafe { register(&proc, uid, gid, none, None, none) };
            self.library.check("PMIx_server_register_client", status)?;
        }
        Ok(())
    }

    /// Gives libpmix a connection that was accepted before the server had started.
    pub fn take_over(&self, connection: Connection) {
        sockets::hand_over(connection.stream);
    }

    pub fn admit_ranks(&self) {
        sockets::hold_connections(false);
    }

    /// Frees all that libpmix holds of a job that has ended, and leaves it known as a remote one.
    /// The caller answers the gets from that job first.
    pub fn remove_job(&mut self, map: &JobMap) -> Result<()> {
        sockets::job_ended(map.name);
        self.deregister_namespace(map.name)?;
        self.register_remote_job(map.name, Some(map))?;
        self.retire(map.name)
    }

    /// Notes that a job has ended. Once `RECENTLY_ENDED` later jobs have ended too, and no get from it is
    /// pending, libpmix keeps only its name.
    pub fn retire(&mut self, name: Namespace) -> Result<()> {
        let indexes = self.namespaces.get(&name.home);
        if indexes.is_some_and(|indexes| indexes.contains(name.index.into()))
            && !self.recently_ended.contains(&name)
        {
            self.recently_ended.push_back(name);
        }
        while self.recently_ended.len() > RECENTLY_ENDED
            && let Some(at) = self.recently_ended.iter().position(|&job| !has_gets_from(job))
            && let Some(oldest) = self.recently_ended.remove(at)
        {
            let mut no_keys = Infos::default();
            no_keys.flag(PMIX_REGISTER_NODATA, true);
            self.deregister_namespace(oldest)?;
            self.register_namespace(oldest, 0, no_keys)?;
        }
        Ok(())
    }

    fn deregister_namespace(&mut self, job: Namespace) -> Result<()> {
        let name = CString::new(job.to_string())?;
        // SAFETY: without a callback the call blocks, so the name outlives its use.
        unsafe {
            (self.library.api.PMIx_server_deregister_nspace)(name.as_ptr(), None, ptr::null_mut())
        };
        if forget_gets_from(job) {
            let text =
                format!("a PMIx_Get for job {job} came as that job ended, and gets no answer");
            inbox::log(Level::Warning, text);
        }
        self.namespaces.entry(job.home).or_default().remove(job.index.into());
        Ok(())
    }

    /// Tells libpmix that another job has no rank here. Collectives that name a job would otherwise wait
    /// for it to register. A job that does not exist has no map.
    pub fn register_remote_job(&mut self, name: Namespace, map: Option<&JobMap>) -> Result<()> {
        let keys = map.map(|map| keys::of_remote_job(self.library, map, &self.first_job));
        self.register_namespace(name, 0, keys.unwrap_or_default())
    }

    /// Gives a rank that has been started its `PMIX_PROC_PID`.
    pub fn rank_forked(&self, proc: Proc, pid: i32) -> Result<()> {
        let data = pmix_value__bindgen_ty_1 { pid };
        let mut value = pmix_value_t { type_: PMIX_PID as u16, data };
        let store = self.library.api.PMIx_Store_internal;
        // SAFETY: the call blocks until libpmix has copied the process, the key and the value.
        let status = unsafe { store(&to_pmix_proc(proc), PMIX_PROC_PID.as_ptr(), &mut value) };
        self.library.check("PMIx_Store_internal", status)
    }

    fn register_namespace(&mut self, name: Namespace, local: u32, mut keys: Infos) -> Result<()> {
        let indexes = self.namespaces.entry(name.home).or_default();
        if indexes.contains(name.index.into()) {
            return Ok(());
        }
        indexes.insert(name.index.into());
        let name = CString::new(name.to_string())?;
        let register = self.library.api.PMIx_server_register_nspace;
        // SAFETY: without a callback the call blocks, so the name and keys outlive their use.
        let status = unsafe {
            register(
                name.as_ptr(),
                local as i32,
                keys.as_mut_ptr(),
                keys.len(),
                None,
                ptr::null_mut(),
            )
        };
        self.library.check("PMIx_server_register_nspace", status)
    }

    /// What a job's local ranks wait for. After this has found nothing, the next wait leads to an
    /// `Input::Waiting`.
    pub fn waits(&self, job: Namespace) -> Vec<Wait> {
        sockets::waits(job)
    }

    /// The inode of the socket through which a rank's process has connected.
    pub fn socket_of(&self, rank: Proc) -> Option<u64> {
        sockets::socket_of(rank)
    }

    /// Call this before collecting upcalls, so that they tell how far the rank had come.
    pub fn rank_exited(&self, proc: Proc) {
        sockets::rank_ended(proc);
    }

    /// Leads to an `Input::Committed`: once the rank has committed, or at once if it has `ended`.
    pub fn read_committed(&self, proc: Proc, ended: bool) -> Result<()> {
        // A read may never be answered, so its callback data must not own memory. It is a number, the tag,
        // which has no room for the namespace's home, so that is kept here.
        static HOME: OnceLock<Address> = OnceLock::new();
        unsafe extern "C" fn on_read(
            status: i32,
            bytes: *mut c_char,
            length: usize,
            tag: *mut c_void,
        ) {
            catch_panic((), || {
                // SAFETY: libpmix lends the bytes for this call.
                let bytes = unsafe { view::slice(bytes.cast::<u8>(), length) };
                let data = (status == SUCCESS && length > 0).then(|| Bytes::copy_from_slice(bytes));
                let tag = tag.addr() as u64;
                let (index, rank, last) = ((tag >> 33) as u16, (tag >> 1) as Rank, tag & 1 == 1);
                let Some(&home) = HOME.get() else { return };
                let proc = Proc { job: Namespace { home, index }, rank };
                inbox::report(Input::Committed(proc, Committed { data, last }));
            })
        }
        HOME.get_or_init(|| proc.job.home);
        let (index, rank) = (proc.job.index, proc.rank);
        let tag = u64::from(index) << 33 | u64::from(rank) << 1 | u64::from(ended);
        let tag = ptr::without_provenance_mut(usize::try_from(tag)?);
        // SAFETY: libpmix copies the process, and only hands the tag back.
        let status = unsafe {
            (self.library.api.PMIx_server_dmodex_request)(&to_pmix_proc(proc), Some(on_read), tag)
        };
        if ended {
            // This is reported after libpmix's own answer, if any, so it counts only if the rank never
            // committed.
            let nothing = Committed { data: None, last: true };
            on_progress_thread(move || inbox::report(Input::Committed(proc, nothing)));
        }
        self.library.check("PMIx_server_dmodex_request", status)
    }

    pub fn notify(&self, notification: Notification) -> Result<()> {
        notify::give(self.library, notification)
    }

    /// Refuses what is pending and ends the server, or gives up on it at the deadline.
    /// The caller answers or drops its completions first.
    pub fn stop(self) -> Result<()> {
        let (sender, receiver) = mpsc::channel();
        without_signals(|| {
            thread::Builder::new().spawn(move || {
                sender.send(flux_pmix_libpmix::catch_panic(|| self.wind_down()).flatten())
            })
        })??;
        let late = || format!("libpmix did not stop within {STOP_DEADLINE:?}; going on without it");
        receiver.recv_timeout(STOP_DEADLINE).ok().with_context(late)?
    }

    /// Handlers, then namespaces, then the server: finalize stops the thread that the others need.
    fn wind_down(self) -> Result<()> {
        inbox::close();
        end_callbacks();
        let names = self.namespaces.iter().flat_map(|(&home, indexes)| {
            indexes.iter().map(move |index| Namespace { home, index: index as u16 })
        });
        let names =
            names.map(|name| CString::new(name.to_string())).collect::<Result<Vec<_>, _>>()?;
        let api = &self.library.api;
        // SAFETY: without callbacks these calls block until done. Consuming `self` ensures that
        // nothing calls the library afterwards.
        let status = unsafe {
            if let Some(id) = self.handler {
                (api.PMIx_Deregister_event_handler)(id, None, ptr::null_mut());
            }
            for name in names {
                (api.PMIx_server_deregister_nspace)(name.as_ptr(), None, ptr::null_mut());
            }
            (api.PMIx_server_finalize)()
        };
        self.library.check("PMIx_server_finalize", status)
    }
}

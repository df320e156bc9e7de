//! The embedded server's life: start, the job's registration, and a stop that cannot deadlock.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CString, c_char, c_void};
use std::sync::mpsc;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use flux_pmix_libpmix::sys::*;
use flux_pmix_libpmix::without_signals;
use nix::unistd::{getegid, geteuid};

use super::completion::{end_callbacks, on_progress_thread};
use super::components::Components;
use super::descriptors::check_descriptors;
use super::guard::{Waker, catch_panic};
use super::inbox::{self, Upcall};
use super::init::init;
use super::keys::Tenancy;
use super::library::Library;
use super::topology::Topology;
use super::values::infos::Infos;
use super::values::view;
use super::{keys, notify, quirks, sockets, upcalls};
use crate::job::{
    Address, Committed, Event, IdSet, Job, JobMap, Level, Namespace, Proc, Rank, Wait,
};

/// See `Quirk::FinalizeHangs`.
const STOP_DEADLINE: Duration = Duration::from_millis(1500);

/// The running server. It owns its event handler and namespaces, so only [`Server::stop`] can end
/// them, in the one safe order.
pub struct Server {
    library: &'static Library,
    job: Namespace,
    /// The server's own namespace and rank.
    identity: (String, Rank),
    topology: Option<Topology>,
    handler: Option<usize>,
    /// The indexes registered under each home, which stay small however many jobs are spawned.
    namespaces: BTreeMap<Address, IdSet>,
    cpus: BTreeMap<Rank, IdSet>,
    /// Variables that replace the user's.
    corrections: Vec<(&'static str, &'static str)>,
    /// Whether the ranks of the host's own job wait in `PMIx_Init` for a debugger's release.
    pub(crate) holds_ranks: bool,
}

impl Server {
    /// Starts the server and registers the job. No other thread may be using the environment.
    pub fn start(library: &'static Library, job: &Job, wake: Waker) -> Result<Self> {
        Self::start_empty(library, job, wake)?.or_stop(|server| server.register(job, 0))
    }

    /// For a step of starting. The first error is the one that explains.
    pub(crate) fn or_stop(mut self, step: impl FnOnce(&mut Self) -> Result<()>) -> Result<Self> {
        match step(&mut self) {
            Ok(()) => Ok(self),
            Err(error) => self.stop().or(Ok(())).and(Err(error)),
        }
    }

    /// Leaves it to the caller to register the job.
    pub(crate) fn start_empty(library: &'static Library, job: &Job, wake: Waker) -> Result<Self> {
        check_descriptors()?;
        inbox::open(wake);
        for line in quirks::workarounds_for(library.version) {
            inbox::log(Level::Debug, line);
        }
        let guarded = sockets::install(library, job.map.fault_tolerant);
        let on_unfit = |error| {
            let text = format!("discovering the topology, as the host's is unfit: {error:#}");
            inbox::log(Level::Debug, text);
        };
        let topology = Topology::load(&library.handle, job.topology.as_deref(), on_unfit)
            .inspect_err(|error| {
                inbox::log(Level::Warning, format!("ranks get no topology: {error:#}"))
            })
            .ok();
        init(library, job, topology.as_ref(), guarded)?;
        let corrections = Components::new(guarded).corrections(&job.variables);
        if job.is_leader() {
            for (name, value) in &corrections {
                let text = format!(
                    "{name} rules out all that the PMIx server offers, so ranks get {name}={value}"
                );
                inbox::log(Level::Warning, text);
            }
        }
        let server = Self {
            library,
            job: job.map.name,
            identity: (keys::server_namespace(job), job.index),
            topology,
            handler: None,
            namespaces: BTreeMap::new(),
            cpus: BTreeMap::new(),
            corrections,
            holds_ranks: false,
        };
        server.or_stop(Self::register_event_handler)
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

    /// The machine as hwloc XML.
    pub(crate) fn topology(&self) -> Option<&str> {
        self.topology.as_ref().map(|topology| topology.xml.as_str())
    }

    /// Registers a job that has ranks here: the host's own, or one spawned inside it.
    pub(crate) fn register(&mut self, job: &Job, first_node_rank: u16) -> Result<()> {
        let (name, ranks) = (job.map.name, job.local_ranks());
        ensure!(ranks.len() <= 1 << 16, "PMIx cannot number {} ranks on one node", ranks.len());
        let cpus = ranks
            .iter()
            .zip(job.binding.per_rank(self.topology(), ranks.len() as usize)?)
            .collect();
        let tenancy = Tenancy { server: self.identity.clone(), first_node_rank };
        let mut keys = keys::of_job(self.library, job, &tenancy, self.topology.as_ref(), &cpus);
        if self.holds_ranks && name == self.job {
            keys.flag(PMIX_DEBUG_STOP_IN_INIT, true);
        }
        self.register_namespace(name, ranks.len(), keys)?;
        if name == self.job {
            self.cpus = cpus;
        }
        let (uid, gid, none) = (geteuid().as_raw(), getegid().as_raw(), ptr::null_mut());
        for proc in ranks.iter().map(|rank| Proc { job: name, rank }.into()) {
            let register = self.library.api.PMIx_server_register_client;
            // SAFETY: without a callback the call blocks, so the process outlives its use.
            let status = unsafe { register(&proc, uid, gid, none, None, none) };
            self.library.check("PMIx_server_register_client", status)?;
        }
        Ok(())
    }

    /// Frees all that libpmix holds of a job spawned inside, and leaves it known as a remote one.
    /// The caller answers the gets from that job first.
    pub(crate) fn retire(&mut self, map: &JobMap) -> Result<()> {
        sockets::job_ended(map.name);
        let name = CString::new(map.name.to_string())?;
        // SAFETY: without a callback the call blocks, so the name outlives its use.
        unsafe {
            (self.library.api.PMIx_server_deregister_nspace)(name.as_ptr(), None, ptr::null_mut())
        };
        if upcalls::forget_gets_from(map.name) {
            let text =
                format!("a get from job {} came just as that ended, and has no answer", map.name);
            inbox::log(Level::Warning, text);
        }
        self.namespaces.entry(map.name.home).or_default().remove(map.name.index.into());
        self.introduce(map.name, map.size())
    }

    /// Like [`Self::introduce`], with more keys. `own` is the host's job.
    pub(crate) fn introduce_mapped(&mut self, map: &JobMap, own: &Job) -> Result<()> {
        self.register_namespace(map.name, 0, keys::of_remote_job(self.library, map, own))
    }

    /// Has libpmix know that another job exists and has no rank here. Collectives that name a job
    /// would otherwise wait for it to register.
    pub fn introduce(&mut self, name: Namespace, size: u32) -> Result<()> {
        let mut keys = Infos::default();
        // A job that does not exist has no size to give.
        if size > 0 {
            keys.u32(PMIX_JOB_SIZE, size);
        }
        self.register_namespace(name, 0, keys)
    }

    /// Gives a rank that has been started its `PMIX_PROC_PID`.
    pub(crate) fn rank_forked(&self, proc: Proc, pid: i32) -> Result<()> {
        let data = pmix_value__bindgen_ty_1 { pid };
        let mut value = pmix_value_t { type_: PMIX_PID as u16, data };
        let store = self.library.api.PMIx_Store_internal;
        // SAFETY: the call blocks until libpmix has copied the process, the key and the value.
        let status = unsafe { store(&proc.into(), PMIX_PROC_PID.as_ptr(), &mut value) };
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

    fn own(&self, rank: Rank) -> Proc {
        Proc { job: self.job, rank }
    }

    /// The variables by which a rank finds this server.
    pub fn contact_variables(&self, rank: Rank) -> Result<Vec<(String, String)>> {
        self.contact_variables_of(self.own(rank))
    }

    pub(crate) fn contact_variables_of(&self, proc: Proc) -> Result<Vec<(String, String)>> {
        let mut list: *mut *mut c_char = ptr::null_mut();
        // SAFETY: libpmix builds a null-terminated array with malloc, all of which is ours to free.
        let (status, entries) = unsafe {
            let status = (self.library.api.PMIx_server_setup_fork)(&proc.into(), &mut list);
            let entries = view::strings(list);
            view::slice(list, entries.len()).iter().for_each(|entry| libc::free(entry.cast()));
            libc::free(list.cast());
            (status, entries)
        };
        self.library.check("PMIx_server_setup_fork", status)?;
        let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
        if let Some((_, uri)) = pairs.clone().find(|(name, _)| name.starts_with("PMIX_SERVER_URI"))
        {
            sockets::note_port(uri);
        }
        let pairs = pairs.chain(self.corrections.iter().copied());
        Ok(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    /// The CPUs that the job's keys promise to a local rank.
    pub fn cpus(&self, rank: Rank) -> Option<&IdSet> {
        self.cpus.get(&rank)
    }

    pub fn upcalls(&self) -> VecDeque<Upcall> {
        let in_released_form = |upcall| match upcall {
            Upcall::OfJob(index, upcall) if index == self.job.index => *upcall,
            upcall => upcall,
        };
        inbox::collect().into_iter().map(in_released_form).collect()
    }

    /// What the local ranks wait for. After this has found nothing, the next wait is announced.
    pub fn waits(&self) -> Vec<Wait> {
        self.waits_in(self.job)
    }

    pub(crate) fn waits_in(&self, job: Namespace) -> Vec<Wait> {
        sockets::waits(job)
    }

    /// Call this before collecting upcalls, so that they tell how far the rank had come.
    pub fn rank_ended(&self, rank: Rank) {
        self.process_ended(self.own(rank));
    }

    pub(crate) fn process_ended(&self, proc: Proc) {
        sockets::rank_ended(proc);
    }

    /// Leads to an [`Upcall::Committed`]: once the rank has committed, or at once if it has `ended`.
    pub fn read_committed(&self, rank: Rank, ended: bool) -> Result<()> {
        self.read_committed_by(self.own(rank), ended)
    }

    pub(crate) fn read_committed_by(&self, proc: Proc, ended: bool) -> Result<()> {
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
                inbox::post(Upcall::Committed(rank, Committed { data, last }).of_job(index));
            })
        }
        // A read may never be answered, so its tag must not own memory.
        let (index, rank) = (proc.job.index, proc.rank);
        let tag = u64::from(index) << 33 | u64::from(rank) << 1 | u64::from(ended);
        let tag = ptr::without_provenance_mut(usize::try_from(tag)?);
        // SAFETY: libpmix copies the process, and only hands the tag back.
        let status = unsafe {
            (self.library.api.PMIx_server_dmodex_request)(&proc.into(), Some(on_read), tag)
        };
        if ended {
            // This comes second, so it counts only if the rank never committed.
            let nothing = Committed { data: None, last: true };
            on_progress_thread(move || inbox::post(Upcall::Committed(rank, nothing).of_job(index)));
        }
        self.library.check("PMIx_server_dmodex_request", status)
    }

    /// Gives an event from another node to the local ranks in its range.
    pub fn deliver(&self, event: &Event) -> Result<()> {
        notify::deliver(self.library, event)
    }

    /// Tells the local ranks of a death, in the form that Open MPI's fault tolerance expects.
    pub fn announce_death(&self, dead: Proc) -> Result<()> {
        notify::death(self.library, dead, None, None)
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

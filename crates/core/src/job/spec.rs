//! All that a host tells a node: of the node itself, and of each job that has ranks on it.

use std::ffi::CStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::activation::Activation;
use super::allocation::Allocation;
use super::app::{App, Variables};
use super::ending::Ending;
use super::ids::{Address, BrokerRank, NodeIndex, Rank};
use super::map::JobMap;
use super::options::{Options, RemoteKeys};
use super::overlay::Overlay;
use super::spawn::{Child, Origin, OutputOwner};
use crate::notation::IdSet;

/// The largest job in which `RemoteKeys::Auto` always gives keys about every rank. The keys of one rank
/// cost about 2 KiB and 10 µs, in the server and again in every local rank.
const LARGEST_WITH_ALL_KEYS: u32 = 1024;

#[derive(Clone)]
pub struct NodeSpec {
    /// The job that the host has started, whose nodes are those of the allocation.
    pub job: Arc<JobSpec>,
    pub overlay: Overlay,
    pub allocation: Allocation,
    /// The CPUs that this node's ranks inherit.
    pub cpus: IdSet,
    /// The logical numbers of the allocation's cores on this node, if `cpus` covers other cores too.
    pub cores: Option<IdSet>,
    /// The machine as hwloc XML, if the host has that already.
    pub topology: Option<String>,
    pub user_commands: UserCommands,
    /// Whether the server starts before the ranks do, and not at the first connection.
    pub serves_at_once: bool,
    /// Why no rank can be served. This is no error until a rank connects, as the job may not use PMIx.
    pub refusal: Option<String>,
    /// Whether another user has started the host, and so has chosen its environment.
    pub is_guest: bool,
}

/// The command lines that messages suggest for inspecting or releasing the job, if the host has such
/// commands.
#[derive(Clone, Default)]
pub struct UserCommands {
    pub ps: Option<String>,
    pub stacks: Option<String>,
    pub why: Option<String>,
    pub release: Option<String>,
}

/// A job as one of its nodes sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct JobSpec {
    pub map: Arc<JobMap>,
    /// This node's index in the job.
    pub node: NodeIndex,
    /// The id that the user knows the job by.
    pub label: String,
    pub apps: Vec<App>,
    /// For a job that a rank of another has spawned.
    pub origin: Option<Origin>,
    pub runner: Runner,
    /// The value at the job's start. The protocol keeps the current one.
    pub activation: Activation,
    /// If not, the user's settings that select Open MPI 4's Flux support are kept, as they may be intended.
    pub is_known_to_use_open_mpi_5: bool,
    /// Whether `-o pmi=off` would make each rank a job of its own, as it does for `flux run`.
    pub may_be_independent_tasks: bool,
    pub universe_size: u32,
    pub options: Options,
    pub rules: Rules,
    /// What the ranks inherit from the user.
    pub variables: Variables,
    /// Private to this node of this job.
    pub tmpdir: PathBuf,
    /// Like `tmpdir`, but in memory.
    pub shm_dir: PathBuf,
    pub affinity: Affinity,
    pub oversubscribed: bool,
    /// Variables that the host gives the ranks, unless the user has set them.
    pub host_defaults: Vec<(&'static str, String)>,
    /// PMIx keys with string values that the host adds to the job's.
    pub host_keys: Vec<(&'static CStr, String)>,
}

/// Who starts a job's ranks, kills them when the job fails, and reports its end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runner {
    Host,
    /// The node itself, for a child on the idle cores of the allocation.
    Node,
}

/// How the host binds the ranks that it starts: the shell option `cpu-affinity`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Affinity {
    /// Each rank gets all of the node's CPUs.
    Inherited,
    PerTask,
    /// The local ranks get these CPU sets in turn.
    Map(Vec<IdSet>),
    /// As `Map`, but mpiexec has chosen the sets. The host does not know of them, so we bind the ranks.
    Planned(Vec<IdSet>),
}

/// Settings from Flux and mpirun for running a job. Most say when to end it, in addition to the failures
/// that leave ranks waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub exit_timeout: Option<ExitTimeout>,
    /// Flux's `exit-on-error`: the first rank to exit ends the job, if it has failed.
    pub exit_on_error: bool,
    /// The user or the site has given `exit-timeout`. When a rank dies, the others then run on until that
    /// expires, or until they wait for the dead one.
    pub spares_survivors: bool,
    /// As under mpirun, any rank that fails ends the job.
    pub ends_on_any_failure: bool,
    /// mpirun's `error-nonzero-status=false`: a nonzero exit code does not count for `ends_on_any_failure`.
    pub ignores_exit_codes: bool,
    /// mpirun's `--oversubscribe`: a child that fits nowhere shares cores.
    pub children_oversubscribe: bool,
    pub time_limit: Option<TimeLimit>,
    /// mpirun's `--report-bindings`.
    pub reports_bindings: bool,
    /// mpirun's `hwloc_default_mem_alloc_policy=local_only`: a bound rank gets only the memory beside its CPUs.
    pub binds_memory: bool,
}

/// How long a job may run on after one of its ranks has exited.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ExitTimeout {
    /// A rank that has finalized and succeeded does not count.
    AfterUnfinishedRank(Duration),
    /// Flux's `exit-timeout`.
    AfterAnyRank(Duration),
}

/// mpirun's `--timeout`, and what to print when it comes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimeLimit {
    pub after: Duration,
    pub prints_states: bool,
    pub prints_stacks: bool,
}

impl NodeSpec {
    /// A node that knows nothing of its machine or of the allocation, and serves at the first connection.
    pub fn new(job: Arc<JobSpec>, overlay: Overlay) -> Self {
        Self {
            job,
            overlay,
            allocation: Allocation::default(),
            cpus: IdSet::default(),
            cores: None,
            topology: None,
            user_commands: UserCommands::default(),
            serves_at_once: false,
            refusal: None,
            is_guest: false,
        }
    }
}

impl JobSpec {
    /// A job of the host's, with no program and every default.
    pub fn new(map: Arc<JobMap>, node: NodeIndex) -> Self {
        Self {
            label: map.id.to_string(),
            universe_size: map.size(),
            map,
            node,
            apps: Vec::new(),
            origin: None,
            runner: Runner::Host,
            activation: Activation::Asked,
            is_known_to_use_open_mpi_5: true,
            may_be_independent_tasks: false,
            options: Options::default(),
            rules: Rules::default(),
            variables: Variables::new(),
            tmpdir: PathBuf::new(),
            shm_dir: PathBuf::new(),
            affinity: Affinity::Inherited,
            oversubscribed: false,
            host_defaults: Vec::new(),
            host_keys: Vec::new(),
        }
    }

    /// The spec of a child that runs on this job's cores. It inherits every field that is not set here.
    pub fn for_child(&self, Child { origin, apps }: Child, map: Arc<JobMap>) -> Self {
        let directory = format!("spawned-{}", map.name.index);
        Self {
            node: map.node_at(self.address().broker()).unwrap_or(NodeIndex(0)),
            label: map.name.to_string(),
            universe_size: self.universe_size.max(map.size()),
            map,
            apps,
            origin: Some(origin),
            runner: Runner::Node,
            activation: Activation::Asked,
            may_be_independent_tasks: false,
            options: self.options.for_child(),
            rules: self.rules.for_child(),
            tmpdir: self.tmpdir.join(&directory),
            shm_dir: self.shm_dir.join(&directory),
            affinity: Affinity::Inherited,
            host_keys: Vec::new(),
            ..self.clone()
        }
    }

    pub fn address(&self) -> Address {
        self.map.address_at(self.map.broker_of(self.node).unwrap_or(BrokerRank(0)))
    }

    pub fn is_leader(&self) -> bool {
        self.node == NodeIndex(0)
    }

    pub fn host(&self) -> &str {
        self.map.host_name(self.node)
    }

    pub fn local_ranks(&self) -> IdSet {
        self.map.ranks_of(self.node)
    }

    /// Whether to leave out the keys about each rank on other nodes. `can_do_without` tells whether the
    /// job's MPI works without them.
    pub fn omits_remote_keys(&self, can_do_without: impl FnOnce() -> bool) -> bool {
        self.map.nodes.len() > 1
            && match self.options.remote_keys {
                RemoteKeys::Auto => self.map.size() > LARGEST_WITH_ALL_KEYS && can_do_without(),
                RemoteKeys::All => false,
                RemoteKeys::Omitted => true,
            }
    }

    /// Whether to warn if the ranks' arguments differ: nobody has asked for one MPI job, so they may be
    /// meant as independent tasks. The programs of `flux multi-prog` differ on purpose.
    pub fn compares_arguments(&self) -> bool {
        self.activation != Activation::Asked && self.apps.len() == 1
    }

    /// Whether the ranks are a Flux instance, whose jobs are watched by their own shells.
    pub fn is_instance(&self) -> bool {
        self.apps.iter().any(App::starts_flux)
    }

    /// Whether the ranks' standard output is to be a terminal.
    pub fn is_line_buffered(&self) -> bool {
        let by_default = self.activation.is_on() && !self.is_instance();
        self.options.line_buffered.unwrap_or(by_default)
    }

    /// Whether the mapping of a program binds its ranks, which the host does not know of.
    pub fn is_bound_by_mapping(&self) -> bool {
        self.apps.iter().any(|app| app.mapping.bound_to().is_some())
    }

    /// Whether we must bind the ranks, because the host does not know which CPUs they are to have.
    pub fn is_bound_by_us(&self) -> bool {
        matches!(self.affinity, Affinity::Planned(_)) || self.is_bound_by_mapping()
    }

    /// Whether each rank is bound on its own, and not just to all of the node's CPUs.
    pub fn is_bound(&self) -> bool {
        self.affinity != Affinity::Inherited || self.is_bound_by_mapping()
    }

    /// The rank of the host's job under which the output of a local `rank` appears.
    pub fn output_owner(&self, rank: Rank) -> OutputOwner {
        match (&self.origin, self.runner) {
            (Some(origin), Runner::Node) => origin.output,
            _ => OutputOwner { node: self.address(), rank },
        }
    }

    /// The rank's program and its number.
    pub fn app_of(&self, rank: Rank) -> Option<(u32, &App)> {
        (0..).zip(&self.apps).find(|(_, app)| app.ranks.contains(rank))
    }

    /// Holds the ranks' own directories.
    pub fn namespace_dir(&self) -> PathBuf {
        self.tmpdir.join("pmix")
    }

    /// The path to which Open MPI writes the backtrace of a rank that crashes, after it has appended the
    /// rank and the process id.
    pub fn crash_file(&self) -> PathBuf {
        self.namespace_dir().join("crash")
    }

    pub fn rank_dir(&self, rank: Rank) -> PathBuf {
        self.namespace_dir().join(rank.to_string())
    }
}

impl Rules {
    /// Whether a rank that fails in this way ends the job for that alone.
    pub fn is_fatal(&self, ending: Ending) -> bool {
        let is_ignored = self.ignores_exit_codes && matches!(ending, Ending::Code(_));
        self.ends_on_any_failure && !is_ignored
    }

    /// A child needs no time limit of its own, as the parent's ends its children too.
    pub fn for_child(self) -> Self {
        Self { time_limit: None, ..self }
    }
}

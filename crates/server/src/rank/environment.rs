//! A rank's environment, apart from what libpmix adds for finding its server.

use flux_pmix_core::job::{JobSpec, Rank, Variables};
use flux_pmix_libpmix::is_outer_contact;
use xxhash_rust::xxh3::xxh3_128;

use super::terminal;

/// The variable that lists the per-job settings that we made for a rank, so that a nested job can tell them
/// from the user's.
const SET_BY_US: &str = "FLUX_PMIX_DEFAULTS";

/// Two names for one setting: Open MPI 5 reads both, and 4 the second.
const BTL_DIRECTORY: [&str; 2] =
    ["OMPI_MCA_btl_sm_backing_directory", "OMPI_MCA_btl_vader_backing_directory"];

const TOPO_COMPONENTS: &str = "OMPI_MCA_topo";

/// Changes to the environment that a rank would have had without us. `unset` applies first.
#[derive(Debug, Default)]
pub struct Changes {
    pub unset: Vec<String>,
    pub set: Vec<(String, String)>,
}

/// The key that Omni-Path's PSM2 wants: the same for a job and those it spawns.
pub fn transport_key(job: &JobSpec) -> String {
    let key = xxh3_128(job.map.name.base().as_bytes());
    format!("{:016x}-{:016x}", (key >> 64) as u64, key as u64)
}

/// The size and first rank of each program, as the space-separated lists that Open MPI reads.
pub fn app_lists(job: &JobSpec) -> (String, String) {
    let apps = job.apps.iter().map(|app| (app.ranks.len(), app.ranks.first().unwrap_or(0)));
    let (sizes, firsts): (Vec<String>, Vec<String>) =
        apps.map(|(size, first)| (size.to_string(), first.to_string())).unzip();
    (sizes.join(" "), firsts.join(" "))
}

/// `node_rank` numbers the rank among those of all jobs on its node.
pub fn for_rank(job: &JobSpec, rank: Rank, node_rank: u32) -> Changes {
    let stops_open_mpi_5 = |name: &str, value: &str| {
        job.is_known_to_use_open_mpi_5 && selects_old_flux_support(name, value)
    };
    let inherited = job.variables.iter();
    let stale =
        inherited.filter(|(name, value)| is_outer_contact(name) || stops_open_mpi_5(name, value));
    let unset = stale.map(|(name, _)| name.clone()).collect();

    // A nested Flux would pass what is true of one rank or node on to all of its own jobs.
    let is_broker = job.app_of(rank).is_some_and(|(_, app)| app.starts_flux());
    let mut per_job = if is_broker { Vec::new() } else { per_job_defaults(job) };
    // Many programs take mpirun's `OMPI_*` variables for proof that they are to use MPI.
    let is_told = job.activation.is_on() && !is_broker;
    let facts = if is_told { mpirun_variables(job, rank, node_rank) } else { Vec::new() };
    let btl_is_users = BTL_DIRECTORY.iter().any(|name| is_users(job, name));
    per_job
        .retain(|(name, _)| !(is_users(job, name) || btl_is_users && BTL_DIRECTORY.contains(name)));
    let entries: Vec<_> = per_job.iter().map(|(name, value)| format!("{name}={value};")).collect();
    let defaults = defaults(job).into_iter().filter(|(name, _)| {
        job.variables.get(*name).is_none_or(|value| stops_open_mpi_5(name, value))
    });
    let owned = |(name, value): (&str, String)| (name.to_owned(), value);
    let pagers = job.is_line_buffered().then(|| terminal::without_pagers(&job.variables));
    let ours = defaults.chain(per_job).map(owned).chain(pagers.into_iter().flatten());
    let of_app = job.app_of(rank).into_iter().flat_map(|(_, app)| app.variables.clone());
    let last = facts.into_iter().chain([(SET_BY_US, entries.concat())]).map(owned);
    Changes { unset, set: ours.chain(of_app).chain(last).collect() }
}

/// The variables that a job which we do not serve has inherited from one that we do. They would mislead its
/// tasks.
pub fn of_outer_job(variables: &Variables) -> Vec<String> {
    let Some(defaults) = variables.get(SET_BY_US) else { return Vec::new() };
    let outer = variables.iter().filter(|&(name, value)| {
        is_outer_contact(name)
            || name == SET_BY_US
            || defaults.contains(&format!("{name}={value};"))
    });
    outer.map(|(name, _)| name.clone()).collect()
}

/// Whether a rank's variable is right for its own job alone.
pub fn is_per_job(job: &JobSpec, name: &str, value: &str) -> bool {
    let ours =
        per_job_defaults(job).iter().any(|(known, set)| (*known, set.as_str()) == (name, value));
    ours || is_outer_contact(name) && name != "OMPI_PARENT_PORT"
}

/// Whether a variable selects Open MPI's old components for Flux. Open MPI 5 has none, and refuses to start
/// when told to use them.
fn selects_old_flux_support(name: &str, value: &str) -> bool {
    matches!((name, value), ("OMPI_MCA_pmix" | "OMPI_MCA_schizo", "flux"))
}

/// Whether the user has set a variable. A default of ours that an enclosing job has passed down does not
/// count.
fn is_users(job: &JobSpec, name: &str) -> bool {
    let outer = job.variables.get(SET_BY_US).map_or("", String::as_str);
    job.variables.get(name).is_some_and(|value| !outer.contains(&format!("{name}={value};")))
}

/// What mpirun tells each rank about itself.
fn mpirun_variables(job: &JobSpec, rank: Rank, node_rank: u32) -> Vec<(&'static str, String)> {
    let local = job.local_ranks();
    let local_rank = local.position(rank).unwrap_or(0).to_string();
    let (sizes, firsts) = app_lists(job);
    let mut facts = vec![
        ("OMPI_COMM_WORLD_RANK", rank.to_string()),
        ("OMPI_COMM_WORLD_SIZE", job.map.size().to_string()),
        ("OMPI_COMM_WORLD_LOCAL_RANK", local_rank),
        ("OMPI_COMM_WORLD_NODE_RANK", node_rank.to_string()),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", local.len().to_string()),
        ("OMPI_WORLD_SIZE", job.map.size().to_string()),
        ("OMPI_WORLD_LOCAL_SIZE", local.len().to_string()),
        ("OMPI_UNIVERSE_SIZE", job.universe_size.to_string()),
        ("OMPI_NUM_APP_CTX", job.apps.len().to_string()),
        ("OMPI_APP_CTX_NUM_PROCS", sizes),
        ("OMPI_FIRST_RANKS", firsts),
        ("OMPI_FILE_LOCATION", job.rank_dir(rank).display().to_string()),
    ];
    if let Some((command, arguments)) = job.app_of(rank).and_then(|(_, app)| app.argv.split_first())
    {
        facts.push(("OMPI_COMMAND", command.rsplit('/').next().unwrap_or(command).to_owned()));
        facts.push(("OMPI_ARGV", joined_within_limit(arguments)));
    }
    facts
}

/// Linux refuses to run a program with a variable of 128 KiB, which a command line may exceed.
fn joined_within_limit(arguments: &[String]) -> String {
    let mut length = 0;
    let fitting = arguments.iter().take_while(|argument| {
        length += argument.len() + 1;
        length <= 32 << 10
    });
    fitting.map(String::as_str).collect::<Vec<_>>().join(" ")
}

/// Settings that give way to the user's.
fn defaults(job: &JobSpec) -> Vec<(&'static str, String)> {
    // PSM and PSM2 would install their own SIGSEGV handlers as soon as they are loaded.
    let mut defaults = vec![("IPATH_NO_BACKTRACE", "1"), ("HFI_NO_BACKTRACE", "1")];
    if job.options.runtime_signals {
        defaults.push(("UCX_ERROR_SIGNALS", "SIGILL,SIGBUS,SIGFPE"));
    }
    if job.map.fault_tolerant {
        defaults.push(("OMPI_MCA_mpi_ft_enable", "1"));
    }
    defaults
        .into_iter()
        .map(|(name, value)| (name, value.to_owned()))
        .chain(job.host_defaults.clone())
        .collect()
}

/// Settings that give way to the user's, and are right for this job alone.
fn per_job_defaults(job: &JobSpec) -> Vec<(&'static str, String)> {
    // Open MPI names shared-memory files by a 16-bit hash of the job, so each job gets a directory.
    let shm_dir = job.shm_dir.display().to_string();
    let mut defaults = vec![
        (BTL_DIRECTORY[0], shm_dir.clone()),
        (BTL_DIRECTORY[1], shm_dir.clone()),
        ("OMPI_MCA_osc_sm_backing_directory", shm_dir.clone()),
        ("OMPI_MCA_osc_rdma_backing_directory", shm_dir.clone()),
        ("OMPI_MCA_osc_ucx_backing_directory", shm_dir),
    ];
    // A job that only stands by might run an mpirun of its own, so it does not get these. Its ranks get the
    // transport key from PMIx.
    if job.activation.is_on() {
        defaults.push(("OMPI_MCA_orte_precondition_transports", transport_key(job)));
        // The node prints the file, and adds the source lines.
        let crash_file = format!("file:{}", job.crash_file().display());
        defaults.push(("OMPI_MCA_opal_stacktrace_output", crash_file));
    }
    // See `Quirk::TreematchNeedsEveryNode`.
    if job.omits_remote_keys(|| true) {
        defaults.push((TOPO_COMPONENTS, "^treematch".into()));
    }
    // See `Quirk::HanCrashesAfterDeath`. Open MPI uses han only on several nodes.
    let named_han =
        |list: &String| list.split(',').any(|name| name == "han") && !list.starts_with('^');
    if job.map.fault_tolerant
        && job.map.nodes.len() > 1
        && !job.variables.get("OMPI_MCA_coll").is_some_and(named_han)
    {
        defaults.push(("OMPI_MCA_coll_han_priority", "-1".into()));
    }
    defaults
}

/// A warning, if the user's own variables keep a default from protecting the job.
pub fn treematch_warning(job: &JobSpec) -> Option<String> {
    let list = job.variables.get(TOPO_COMPONENTS)?;
    (job.omits_remote_keys(|| true) && selects_component(list, "treematch")).then(|| {
        format!(
            "{TOPO_COMPONENTS}={list} lets MPI_Dist_graph_create reorder ranks, which hangs in a \
             job of this size unless you add -o pmix.remote-keys=all"
        )
    })
}

/// Reads an MCA list: the components to use, or after a `^` those not to. An empty one takes all.
pub fn selects_component(list: &str, component: &str) -> bool {
    let named = list.trim_start_matches('^').split(',').any(|name| name == component);
    list.is_empty() || named != list.starts_with('^')
}

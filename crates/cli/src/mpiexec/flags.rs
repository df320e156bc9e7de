//! The flags of Open MPI 5's mpirun, and what becomes of each here.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flag {
    Count,
    Host,
    HostFile,
    Export,
    WorkingDirectory,
    Path,
    Pset,
    AppFile,
    /// Sets an MCA parameter. It holds the prefix of the parameter's environment variable.
    Mca(&'static str),
    /// Holds a `--map-by` policy. The flag's value, if it has one, replaces the `{}`.
    MapBy(&'static str),
    RankBy,
    BindTo(&'static str),
    UseHwThreads,
    RankFile,
    DefaultHostFile,
    Tune,
    Preload,
    ForwardSignals,
    Display(&'static str),
    Stdin,
    Output(&'static str),
    OutputFile,
    OutputDirectory,
    RuntimeOption(&'static str),
    /// Shorthand for the Open MPI parameter of this name.
    Parameter(&'static str),
    WaitForScheduler,
    Queue,
    /// Hydra's `-hosts`. Unlike with `--host`, a host without a count has a slot for each core.
    WholeHosts,
    /// Hydra's `-ppn`. Unlike `-N`, it counts the ranks of all programs together.
    RanksPerHost,
    /// Hydra's `-genv` and `-env`.
    SetVariable {
        for_all: bool,
    },
    ExportList,
    PrependRank,
    WithFaultTolerance,
    Help,
    Version,
    /// Accepted, and has no effect.
    Ignored,
    /// Not supported. It holds what to use instead.
    Refused(&'static str),
}

pub struct Spec {
    pub names: &'static [&'static str],
    /// The names of the flag's arguments, one for each word that follows it.
    pub values: &'static [&'static str],
    pub flag: Flag,
    /// Empty for a flag that the help leaves out.
    pub help: &'static str,
}

const fn spec(
    names: &'static [&'static str],
    values: &'static [&'static str],
    flag: Flag,
    help: &'static str,
) -> Spec {
    Spec { names, values, flag, help }
}

use Flag::*;

const NAME_VALUE: &[&str] = &["NAME", "VALUE"];
const KEY_VALUE: &[&str] = &["KEY", "VALUE"];

#[rustfmt::skip]
pub const SPECS: &[Spec] = &[
    spec(&["np", "n", "c"], &["RANKS"], Count, "Number of ranks [default: one for each slot]"),
    spec(&["npernode", "N"], &["RANKS"], MapBy("ppr:{}:node"), "Ranks on each node"),
    spec(&["host", "H"], &["HOST[:SLOTS],..."], Host, "Hosts to run on, with one slot each by default"),
    spec(&["hostfile", "machinefile", "f", "machine"], &["FILE"], HostFile, "A file of hosts, with slots=N"),
    spec(&["map-by"], &["POLICY"], MapBy("{}"), "slot, core, node, package, numa, ppr:N:OBJECT or pe-list=CPUS, with :PE=N, :SPAN, :HWTCPUS or :OVERSUBSCRIBE"),
    spec(&["rank-by"], &["POLICY"], RankBy, "slot, node, fill or span"),
    spec(&["bind-to"], &["OBJECT"], BindTo("{}"), "none, hwthread, core, a cache, numa or package"),
    spec(&["oversubscribe"], &[], MapBy(":oversubscribe"), "Allow more ranks than slots"),
    spec(&["use-hwthread-cpus"], &[], UseHwThreads, "Count each hardware thread as a slot"),
    spec(&["rankfile", "rf"], &["FILE"], RankFile, "A file with lines such as: rank 0=HOST slot=PACKAGE:CORES"),
    spec(&["cpu-set", "cpu-list"], &["CPUS"], MapBy("pe-list={}"), "Run on these logical CPUs of each node"),
    spec(&["nolocal"], &[], MapBy(":nolocal"), "Run no rank on this node"),
    spec(&["report-bindings"], &[], Display("bind"), "Print the CPUs of each rank"),
    spec(&["display-map", "display-devel-map", "print-rank-map"], &[], Display("map"), "Print where each rank will run"),
    spec(&["display-allocation"], &[], Display("allocation"), "Print the nodes and their slots"),
    spec(&["display"], &["WHAT"], Display("{}"), "Any of allocation, map and bind"),
    spec(&["report-state-on-timeout"], &[], RuntimeOption("report-state-on-timeout"), "Print the ranks' states at the --timeout"),
    spec(&["runtime-options", "rtos"], &["OPTIONS"], RuntimeOption("{}"), "Such as error-nonzero-status=false, donotlaunch or exec-agent=COMMAND"),
    spec(&["tune", "am", "amca"], &["FILES"], Tune, "Files of -x and --mca flags"),
    spec(&["preload-files"], &["FILES"], Preload, "Copy these to the working directory on each node"),
    spec(&["forward-signals"], &["SIGNALS"], ForwardSignals, "Pass just these on to the ranks, or none"),
    spec(&["wait-for-scheduler"], &[], WaitForScheduler, "Queue for free cores, and use just those"),
    spec(&["queue"], &["NAME"], Queue, "The Flux queue to submit to"),
    spec(&["x"], &["NAME[=VALUE]"], Export, "Set a variable"),
    spec(&["mca", "gmca", "omca", "gomca"], KEY_VALUE, Mca("OMPI_MCA_"), "Set a parameter of Open MPI"),
    spec(&["pmixmca", "gpmixmca"], KEY_VALUE, Mca("PMIX_MCA_"), "Set a parameter of PMIx"),
    spec(&["prtemca"], KEY_VALUE, Mca("PRTE_MCA_"), ""),
    spec(&["wdir", "wd", "gwdir"], &["DIR"], WorkingDirectory, "Directory to run in"),
    spec(&["path"], &["DIRS"], Path, "Where to look for the program first"),
    spec(&["pset"], &["NAME"], Pset, "Make the program's ranks a process set"),
    spec(&["app", "configfile"], &["FILE"], AppFile, "A file with a program and its flags on each line"),
    spec(&["stdin"], &["RANK|none"], Stdin, "Who reads standard input [default: 0]"),
    spec(&["tag-output"], &[], Output("tag"), "Start each line with its rank and stream"),
    spec(&["merge-stderr-to-stdout"], &[], Output("merge-stderr-to-stdout"), "Send the ranks' errors to standard output"),
    spec(&["timestamp-output"], &[], Output("timestamp"), "Start each line with the time"),
    spec(&["output-filename"], &["FILE"], OutputFile, "Copy each rank's output to FILE.JOB.RANK.out and .err"),
    spec(&["output-directory"], &["DIR"], OutputDirectory, "Copy it to DIR/JOB/rank.RANK/stdout and stderr"),
    spec(&["output"], &["DIRECTIVES"], Output("{}"), "tag, rank, timestamp, merge, raw, file=FILE or dir=DIR, with :nocopy"),
    spec(&["timeout"], &["SECONDS"], RuntimeOption("timeout={}"), "End the job after this time [default: $MPIEXEC_TIMEOUT]"),
    spec(&["stall-warning"], &["DURATION"], RuntimeOption("stall-warning={}"), "Report a hang after this time, or off [default: 60s]"),
    spec(&["on-deadlock"], &["report|end"], RuntimeOption("on-deadlock={}"), "Whether a deadlock ends the job [default: report]"),
    spec(&["on-stall"], &["report|end"], RuntimeOption("on-stall={}"), "Whether a stall ends the job [default: report]"),
    spec(&["with-ft"], &["ulfm|no"], WithFaultTolerance, "Go on when ranks die"),
    spec(&["help", "h"], &[], Help, "Print this"),
    spec(&["version", "V"], &[], Version, "Print the version"),

    spec(&["pernode"], &[], MapBy("ppr:1:node"), ""),
    spec(&["npersocket"], &["RANKS"], MapBy("ppr:{}:package"), ""),
    spec(&["ppr"], &["N:OBJECT"], MapBy("ppr:{}"), ""),
    spec(&["bynode", "rr"], &[], MapBy("node"), ""),
    spec(&["byslot"], &[], MapBy("slot"), ""),
    spec(&["bycore"], &[], MapBy("core"), ""),
    spec(&["cpus-per-proc", "cpus-per-rank"], &["CORES"], MapBy(":pe={}"), ""),
    spec(&["nooversubscribe"], &[], MapBy(":nooversubscribe"), ""),
    spec(&["bind-to-core"], &[], BindTo("core"), ""),
    spec(&["bind-to-socket"], &[], BindTo("package"), ""),
    spec(&["default-hostfile"], &["FILE"], DefaultHostFile, ""),
    spec(&["get-stack-traces"], &[], RuntimeOption("get-stack-traces"), ""),
    spec(&["do-not-launch"], &[], RuntimeOption("donotlaunch"), ""),
    spec(&["stop-in-init", "stop-in-app"], &[], RuntimeOption("stop-in-init"), ""),
    spec(&["spawn-timeout"], &["SECONDS"], RuntimeOption("spawn-timeout={}"), ""),
    spec(&["enable-recovery", "continuous"], &[], RuntimeOption("recoverable"), ""),
    spec(&["initial-errhandler"], &["NAME"], Parameter("mpi_initial_errhandler"), ""),
    spec(&["memory-alloc-kinds"], &["KINDS"], Parameter("mpi_memory_alloc_kinds"), ""),
    spec(&["stream-buffering"], &["0|1|2"], Parameter("ompi_stream_buffering"), ""),

    // The flags of MPICH's and Intel MPI's mpiexec.
    spec(&["ppn", "perhost", "grr"], &["RANKS"], RanksPerHost, ""),
    spec(&["hosts", "hostlist"], &["HOST[:SLOTS],..."], WholeHosts, ""),
    spec(&["genv"], NAME_VALUE, SetVariable { for_all: true }, ""),
    spec(&["env"], NAME_VALUE, SetVariable { for_all: false }, ""),
    spec(&["genvlist", "envlist"], &["NAMES"], ExportList, ""),
    spec(&["l", "prepend-rank"], &[], PrependRank, ""),
    spec(&["genvall", "envall", "ordered-output"], &[], Ignored, ""),
    spec(&["launcher", "launcher-exec", "bootstrap", "bootstrap-exec", "rmk", "iface"], &["VALUE"], Ignored, ""),
    spec(&["genvnone", "envnone", "genvexcl", "envexcl"], &[], Refused("run mpiexec under env -u NAME"), ""),
    spec(&["outfile-pattern", "errfile-pattern", "prepend-pattern"], &[], Refused("--output-directory DIR, or -l"), ""),

    spec(&["allow-run-as-root", "quiet", "q", "verbose", "v", "noprefix", "no-app-prefix", "hetero-nodes"], &[], Ignored, ""),
    spec(&["leave-session-attached", "show-progress", "no-aggregate-help", "disable-recovery"], &[], Ignored, ""),
    spec(&["prefix", "app-prefix", "launch-agent", "max-vm-size", "personality", "tmpdir"], &["VALUE"], Ignored, ""),

    spec(&["preload-binary", "s"], &[], Refused("--preload-files PROGRAM"), ""),
    spec(&["output-proctable"], &[], Refused("flux pmix ps"), ""),
    spec(&["xterm"], &[], Refused("flux run -o pty.interactive"), ""),
    spec(&["dvm"], &[], Refused("flux alloc"), ""),
];

/// Finds the flag that a word names, and the value attached to it, if any. mpirun takes one dash or
/// two, `--flag=value`, and `-n4`.
pub fn find(word: &str) -> Option<(&'static Spec, Option<&str>)> {
    let bare = word.strip_prefix("--").or(word.strip_prefix('-'))?;
    let named = |name: &str| SPECS.iter().find(|spec| spec.names.contains(&name));
    let (name, value) =
        bare.split_once('=').map_or((bare, None), |(name, value)| (name, Some(value)));
    named(name).map(|spec| (spec, value)).or_else(|| {
        let (name, number) = bare.split_at(bare.find(|c: char| c.is_ascii_digit())?);
        named(name).filter(|spec| spec.values == ["RANKS"]).map(|spec| (spec, Some(number)))
    })
}

/// Adds the flags to a clap command, which serves only for the help and for completion.
pub fn add_to_command(command: clap::Command) -> clap::Command {
    let arguments = SPECS.iter().filter(|spec| !spec.help.is_empty()).map(
        |Spec { names, values, help, .. }| {
            let (short, long): (Vec<&str>, Vec<&str>) =
                names.iter().partition(|name| name.len() == 1);
            let argument = clap::Arg::new(names[0])
                .help(help)
                .short(short.first().and_then(|name| name.chars().next()));
            let argument = match long.first() {
                Some(&name) => argument.long(name).aliases(long[1..].to_vec()),
                None => argument,
            };
            match values {
                [] => argument.action(clap::ArgAction::SetTrue),
                _ => argument.num_args(values.len()).value_names(*values),
            }
        },
    );
    command.disable_help_flag(true).args(arguments)
}

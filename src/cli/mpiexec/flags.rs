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
    /// With the prefix of its variables.
    Mca(&'static str),
    /// Its value, if it has one, stands for the `{}`.
    MapBy(&'static str),
    RankBy,
    BindTo(&'static str),
    UseHwThreads,
    ReportBindings,
    ReportStates,
    ReportStacks,
    Stdin,
    Output(&'static str),
    Timeout,
    WithFaultTolerance,
    Help,
    Version,
    /// It means nothing here.
    Ignored,
    /// With the way to do that under Flux.
    Refused(&'static str),
}

pub struct Spec {
    pub names: &'static [&'static str],
    /// A name for each word that follows it.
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

const KEY_VALUE: &[&str] = &["KEY", "VALUE"];

#[rustfmt::skip]
pub const SPECS: &[Spec] = &[
    spec(&["np", "n", "c"], &["RANKS"], Count, "Number of ranks [default: one for each slot]"),
    spec(&["npernode", "N"], &["RANKS"], MapBy("ppr:{}:node"), "Ranks on each node"),
    spec(&["host", "H"], &["HOST[:SLOTS],..."], Host, "Hosts to run on, with one slot each by default"),
    spec(&["hostfile", "machinefile"], &["FILE"], HostFile, "A file of hosts, with slots=N"),
    spec(&["map-by"], &["POLICY"], MapBy("{}"), "slot, core, node, package, numa or ppr:N:OBJECT, with :PE=N, :SPAN or :OVERSUBSCRIBE"),
    spec(&["rank-by"], &["POLICY"], RankBy, "slot, node or fill"),
    spec(&["bind-to"], &["OBJECT"], BindTo("{}"), "none, hwthread, core, a cache, numa or package"),
    spec(&["oversubscribe"], &[], MapBy(":oversubscribe"), "Allow more ranks than slots"),
    spec(&["use-hwthread-cpus"], &[], UseHwThreads, "Count each hardware thread as a slot"),
    spec(&["report-bindings"], &[], ReportBindings, "Print the CPUs of each rank"),
    spec(&["report-state-on-timeout"], &[], ReportStates, "Print the ranks' states at the --timeout"),
    spec(&["get-stack-traces"], &[], ReportStacks, "Print the ranks' merged stacks at the --timeout"),
    spec(&["x"], &["NAME[=VALUE]"], Export, "Set a variable"),
    spec(&["mca", "gmca", "omca", "gomca"], KEY_VALUE, Mca("OMPI_MCA_"), "Set a parameter of Open MPI"),
    spec(&["pmixmca", "gpmixmca"], KEY_VALUE, Mca("PMIX_MCA_"), "Set a parameter of PMIx"),
    spec(&["prtemca"], KEY_VALUE, Mca("PRTE_MCA_"), ""),
    spec(&["wdir", "wd"], &["DIR"], WorkingDirectory, "Directory to run in"),
    spec(&["path"], &["DIRS"], Path, "Where to look for the program first"),
    spec(&["pset"], &["NAME"], Pset, "Make the program's ranks a process set"),
    spec(&["app"], &["FILE"], AppFile, "A file with a program and its flags on each line"),
    spec(&["stdin"], &["RANK|none"], Stdin, "Who reads standard input [default: 0]"),
    spec(&["tag-output"], &[], Output("tag"), "Start each line with its rank and stream"),
    spec(&["merge-stderr-to-stdout"], &[], Output("merge-stderr-to-stdout"), "Send the ranks' errors to standard output"),
    spec(&["output-filename"], &["FILE"], Output("file={}"), "Copy each rank's output to FILE.JOB.RANK.out and .err"),
    spec(&["output"], &["DIRECTIVES"], Output("{}"), "tag, merge-stderr-to-stdout or file=FILE[:nocopy]"),
    spec(&["timeout"], &["SECONDS"], Timeout, "End the job after this time [default: $MPIEXEC_TIMEOUT]"),
    spec(&["with-ft"], &["ulfm|no"], WithFaultTolerance, "Go on when ranks die"),
    spec(&["help", "h"], &[], Help, "Print this"),
    spec(&["version", "V"], &[], Version, "Print the version"),

    spec(&["pernode"], &[], MapBy("ppr:1:node"), ""),
    spec(&["npersocket"], &["RANKS"], MapBy("ppr:{}:package"), ""),
    spec(&["ppr"], &["N:OBJECT"], MapBy("ppr:{}"), ""),
    spec(&["bynode"], &[], MapBy("node"), ""),
    spec(&["byslot"], &[], MapBy("slot"), ""),
    spec(&["bycore"], &[], MapBy("core"), ""),
    spec(&["cpus-per-proc", "cpus-per-rank"], &["CORES"], MapBy(":pe={}"), ""),
    spec(&["nooversubscribe"], &[], MapBy(":nooversubscribe"), ""),
    spec(&["bind-to-core"], &[], BindTo("core"), ""),
    spec(&["bind-to-socket"], &[], BindTo("package"), ""),

    spec(&["allow-run-as-root", "quiet", "q", "verbose", "v", "noprefix", "no-app-prefix", "hetero-nodes"], &[], Ignored, ""),
    spec(&["leave-session-attached", "show-progress", "no-aggregate-help", "disable-recovery"], &[], Ignored, ""),
    spec(&["prefix", "app-prefix", "launch-agent", "max-vm-size", "personality"], &["VALUE"], Ignored, ""),

    spec(&["rankfile", "cpu-set", "cpu-list"], &[], Refused("flux run --taskmap=manual:MAP -o cpu-affinity=map:LIST"), ""),
    spec(&["preload-files", "preload-binary", "s"], &[], Refused("flux archive, and flux run -o stage-in"), ""),
    spec(&["nolocal"], &[], Refused("flux run --requires=-rank:0"), ""),
    spec(&["xterm"], &[], Refused("flux run -o pty.interactive"), ""),
    spec(&["dvm"], &[], Refused("flux alloc"), ""),
    spec(&["display-map", "display-devel-map"], &[], Refused("flux job taskmap JOBID"), ""),
    spec(&["display-allocation"], &[], Refused("flux resource list"), ""),
    spec(&["timestamp-output"], &[], Refused("flux job eventlog -H -p output JOBID"), ""),
    spec(&["output-directory"], &[], Refused("flux run --output=DIR/{{task.id}}"), ""),
];

/// A word that starts with a dash, and the value that it has attached, if any. mpirun takes one dash
/// or two, `--flag=value`, and `-n4`.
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

/// The flags as clap knows them, for the help and for completion.
pub fn described(command: clap::Command) -> clap::Command {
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
